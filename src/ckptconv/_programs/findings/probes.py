"""Recognises a probe: code that is there to catch the very error that a Mac would give."""

from __future__ import annotations

import ast
import functools
import linecache
import re

from . import places
from .faults import Fault
from .places import Owner, Place

_TESTS = ("raises", "assertRaises", "assertRaisesRegex")
_ANOTHER_WAY = re.compile(r"cpu|float32|\.float\(")
_SURRENDERS = ("exit", "print_exc", "format_exc", "print_exception", ".exception")
_REPORTERS = ("print", "warn", "warning", "error", "info", "debug", "write")


def is_expected(fault: Fault) -> bool:
    """By the line that is running, or by one that led there."""
    lines = (places.place_of(f) for f in places.frames() if places.owner_of(f) is not Owner.TORCH)
    return any(_expects(place, fault, depth == 0) for depth, place in enumerate(lines))


def _expects(place: Place, fault: Fault, is_innermost: bool) -> bool:
    """A long `try` that catches everything is no probe."""
    own, family = fault.error.__name__, {kind.__name__ for kind in fault.error.__mro__}
    for node, length in _guards_around(place):
        kinds = _caught_by(node, fault, is_innermost)
        caught = family & {
            n.id for kind in kinds for n in ast.walk(kind) if isinstance(n, ast.Name)
        }
        if (own in caught and length <= 8) or (caught and is_innermost and length <= 3):
            return True
    return False


@functools.cache
def _guards_around(place: Place) -> list[tuple[ast.Try | ast.With, int]]:
    """Those that hold no loop, each with the number of its statements."""
    found = []
    for node in _guards(place.file):
        if node.body[0].lineno <= place.line <= (node.body[-1].end_lineno or 0):
            inner = (n for statement in node.body for n in ast.walk(statement))
            statements = [n for n in inner if isinstance(n, ast.stmt)]
            if not any(isinstance(n, ast.For | ast.While | ast.FunctionDef) for n in statements):
                found.append((node, len(statements)))
    return found


@functools.cache
def _guards(file: str) -> list[ast.Try | ast.With]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # a notebook's cell may not be plain Python
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With)]


def _caught_by(node: ast.Try | ast.With, fault: Fault, is_innermost: bool) -> list[ast.expr]:
    """A caller's guard may be around all of main(), so it must be a test or have another way."""
    if isinstance(node, ast.With):
        names = (*_TESTS, "suppress") if is_innermost else _TESTS
        return [item.context_expr for item in node.items if _is_call_to(item.context_expr, names)]
    handlers = [handler for handler in node.handlers if _recovers(handler, fault.message)]
    if not is_innermost:
        handlers = [h for h in handlers if not _skips(h) and _ANOTHER_WAY.search(ast.unparse(h))]
    elif fault.code == "mixed-devices":  # nobody probes for this; every batch would be skipped
        handlers = [h for h in handlers if not _skips(h)]
    return [handler.type or ast.Name("Exception") for handler in handlers]


def _recovers(handler: ast.ExceptHandler, message: str) -> bool:
    """Not if it gives up, or looks for another message, such as "out of memory"."""
    nodes = list(ast.walk(handler))
    compared = (n.left for n in nodes if isinstance(n, ast.Compare))
    if sought := [str(n.value).lower() for n in compared if isinstance(n, ast.Constant)]:
        return any(text in message.lower() for text in sought)
    return not any(isinstance(n, ast.Raise) or _is_call_to(n, _SURRENDERS) for n in nodes)


def _skips(handler: ast.ExceptHandler) -> bool:
    """Whether it at most reports the error, and tries no other way."""
    return all(
        isinstance(step, ast.Pass | ast.Continue | ast.Break)
        or (isinstance(step, ast.Expr) and _is_call_to(step.value, _REPORTERS))
        for step in handler.body
    )


def _is_call_to(node: ast.AST, names: tuple[str, ...]) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(names)
