"""The few shapes that edits take, with brackets wherever Python needs them."""

from __future__ import annotations

import ast
from typing import Any

from .source import Source, Splice

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant, ast.JoinedStr)
_BINDS_TIGHTLY = (ast.Attribute, ast.BinOp, ast.Compare, ast.Starred, ast.UnaryOp)


def replacing(file: Source, node: Any, text: str) -> list[Splice]:
    return [Splice(file.start(node), file.end(node), text)]


def wrapping(file: Source, node: Any, before: str, after: str) -> list[Splice]:
    start, end = file.start(node), file.end(node)
    return [s for s in (Splice(start, start, before), Splice(end, end, after)) if s.text]


def calling(file: Source, node: Any, method: str) -> list[Splice]:
    """From `x` to `x.method`."""
    if isinstance(node, _ATOMS):
        return wrapping(file, node, "", f".{method}")
    is_operand = isinstance(file.parents[node], ast.BinOp | ast.Compare)
    if is_operand and file.text[file.start(node) - 1] + file.text[file.end(node) :][:1] == "()":
        return [Splice(file.end(node) + 1, file.end(node) + 1, f".{method}")]
    return wrapping(file, node, "(", f").{method}")


def renaming(file: Source, attribute: ast.Attribute, name: str) -> list[Splice]:
    end = file.end(attribute)
    return [Splice(end - len(attribute.attr), end, name)]


def dropping(file: Source, call: ast.Call) -> list[Splice]:
    """From `x.method()` to `x`."""
    return [Splice(file.text.rindex(".", 0, file.end(call.func)), file.end(call), "")]


def adding(file: Source, call: ast.Call, argument: str) -> list[Splice]:
    """After the last argument, and after any brackets of its own."""
    last = max((*call.args, *call.keywords), key=file.end, default=None)
    close = file.end(call) - 1
    if last is None:
        return [Splice(close, close, argument)]
    rest = file.text[file.end(last) : close].partition("#")[0]
    at = file.end(last) + rest.rfind(")") + 1
    return [Splice(at, at, f", {argument}")]


def first_argument(file: Source, call: ast.Call, argument: str) -> list[Splice]:
    at = file.text.index("(", file.end(call.func)) + 1
    return [Splice(at, at, f"{argument}, " if call.args or call.keywords else argument)]


def otherwise(file: Source, node: Any, rest: str, is_kept: bool = True) -> list[Splice]:
    """From `x` to a conditional expression: `x rest`, or without `is_kept`, `rest` alone."""
    parent = file.parents[node]
    is_last = isinstance(parent, ast.IfExp) and node is parent.orelse
    is_tight = isinstance(parent, (*_BINDS_TIGHTLY, ast.BoolOp, ast.IfExp, ast.comprehension))
    is_tight |= isinstance(parent, ast.Subscript) and node is parent.value
    left, right = "()" if is_tight and not is_last else ("", "")
    if is_kept:
        return wrapping(file, node, left, f" {rest}{right}")
    return replacing(file, node, f"{left}{rest}{right}")


def comparison(file: Source, node: Any, text: str) -> list[Splice]:
    """In place of a call or an attribute."""
    parent = file.parents[node]
    is_tight = isinstance(parent, ast.Attribute | ast.BinOp | ast.Compare)
    return replacing(file, node, f"({text})" if is_tight else text)


def indentation(file: Source, statement: Any) -> str | None:
    """None unless it has its lines to itself."""
    before = file.text[file.line_starts[statement.lineno - 1] : file.start(statement)]
    after = file.text[file.end(statement) : file.line_starts[statement.end_lineno]]
    return None if before.strip() or after.partition("#")[0].strip() else before


def one_level(file: Source) -> str:
    """Of the file's indentation."""
    bodies = (getattr(statement, "body", ()) for statement in file.tree.body)
    return next(filter(None, (indentation(file, body[0]) for body in bodies if body)), "    ")
