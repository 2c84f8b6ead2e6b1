"""Which line of the program is running."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = {"site-packages", "dist-packages"}
_HIDDEN_PACKAGES = ("torch", "ckptconv", "functorch")
_SWALLOWERS = ("suppress", "raises", "assertRaises", "assertRaisesRegex")
_SURRENDERS = ("exit", "print_exc", "format_exc", "print_exception", ".exception")
_own_packages: set[str] = set()


class Owner(Enum):
    TORCH = auto()  # or Python itself, or ckptconv
    LIBRARY = auto()
    PROGRAM = auto()


class Place(NamedTuple):
    file: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def adopt(module: str) -> None:
    """The package that `-m` names is the program, wherever it is installed."""
    _own_packages.add(module.partition(".")[0])
    _owner.cache_clear()


@functools.cache
def _owner(file: str, module: str) -> Owner:
    package, folders = module.partition(".")[0], set(file.split(os.sep))
    is_installed = not _INSTALLED.isdisjoint(folders)
    if package in _HIDDEN_PACKAGES or file.startswith(("<frozen", "<eval_with_key")):
        return Owner.TORCH
    if is_installed:
        return Owner.PROGRAM if module == "__main__" or package in _own_packages else Owner.LIBRARY
    return Owner.TORCH if file.startswith(_STANDARD) else Owner.PROGRAM


def owner_of(frame: FrameType) -> Owner:
    return _owner(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


def frames() -> Iterator[FrameType]:
    """From the innermost out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def outside_torch() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and owner_of(frame) is Owner.TORCH:
        frame = frame.f_back
    return frame


def place_of(frame: FrameType | None) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno or 0) if frame else Place("", 0)


def nearest_own() -> Place:
    return place_of(next((frame for frame in frames() if owner_of(frame) is Owner.PROGRAM), None))


def direct_caller() -> Owner:
    """Of the function of ours that is running."""
    callers = (f for f in frames() if not str(f.f_globals.get("__name__")).startswith("ckptconv."))
    return next(map(owner_of, callers), Owner.TORCH)


def expects(place: Place, error: type[Exception], message: str) -> bool:
    """Whether the line is a probe: the code around it is there to catch this very error.

    A long `try` that catches everything is not one, nor is one that gives up, or that looks for
    another message, such as "out of memory".
    """
    names = {kind.__name__ for kind in error.__mro__}
    for node in _guards(place.file):
        if not node.body[0].lineno <= place.line <= (node.body[-1].end_lineno or 0):
            continue
        inner = (n for statement in node.body for n in ast.walk(statement))
        statements = [n for n in inner if isinstance(n, ast.stmt)]
        if any(isinstance(n, ast.For | ast.While | ast.FunctionDef) for n in statements):
            continue
        caught = names & _caught_by(node, message)
        if caught and len(statements) <= (8 if error.__name__ in caught else 3):
            return True
    return False


@functools.cache
def _guards(file: str) -> list[ast.Try | ast.With]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # a notebook's cell may not be plain Python
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With)]


def _caught_by(node: ast.Try | ast.With, message: str) -> set[str]:
    if isinstance(node, ast.With):
        calls = (item.context_expr for item in node.items)
        kinds: list[ast.expr] = [
            c
            for c in calls
            if isinstance(c, ast.Call) and ast.unparse(c.func).endswith(_SWALLOWERS)
        ]
    else:
        handlers = (h for h in node.handlers if _recovers(h, message))
        kinds = [handler.type or ast.Name("Exception") for handler in handlers]
    return {n.id for kind in kinds for n in ast.walk(kind) if isinstance(n, ast.Name)}


def _recovers(handler: ast.ExceptHandler, message: str) -> bool:
    nodes = list(ast.walk(handler))
    compared = (n.left for n in nodes if isinstance(n, ast.Compare))
    if sought := [str(n.value).lower() for n in compared if isinstance(n, ast.Constant)]:
        return any(text in message.lower() for text in sought)
    called = (ast.unparse(n.func) for n in nodes if isinstance(n, ast.Call))
    gives_up = any(name.endswith(_SURRENDERS) for name in called)
    return not (gives_up or any(isinstance(n, ast.Raise) for n in nodes))
