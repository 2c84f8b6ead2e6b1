"""What a rehearsal saw at one expression of the program. `fix` makes its edits from these."""

from __future__ import annotations

import ast
import re
from enum import Enum
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from .choices import tree_of

Span = tuple[int, int, int, int]  # as ast counts them: line and column, of the start and of the end


class Seen(str, Enum):
    STRAY = "stray"  # a tensor on the CPU met one on the device
    DESTINATION = "destination"  # and the one on the CPU was written to
    WANTED_ON_THE_CPU = "wanted on the CPU"
    UNMOVED_PARALLEL = "unmoved parallel"  # DataParallel would have moved its module
    NUMPY = "numpy"
    ARRAY_WRITTEN = "array written"  # the program wrote to what .numpy() gave it
    FLOAT64 = "float64"
    FLOAT64_BACK = "float64 on the way back"
    MOVE = "move"  # to the device, faulty or not; the detail is the dtype
    TAG = "tag"  # a file was loaded; the detail is where one of its storages was sent
    FLOAT64_FILE = "float64 in a file"
    CUDA = "cuda"
    TYPE_NAME = "type name"
    GENERATOR = "generator"  # one that was made here drew; the detail is for which device


TOO_LARGE = "too large"  # a MOVE's detail, if float32 would destroy ids, times or huge values

_CALLED = {  # what the call's name must be, to tell it from others on its line
    Seen.NUMPY: "numpy",
    Seen.ARRAY_WRITTEN: "numpy",
    Seen.MOVE: "to|cuda|tensor|as_tensor",
    Seen.FLOAT64: "to|cuda|tensor|as_tensor|double|type",
    Seen.TAG: "load",
    Seen.FLOAT64_FILE: "load",
    Seen.CUDA: "cuda",
    Seen.GENERATOR: "Generator",
}
_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript, ast.AugAssign)


class Operand(NamedTuple):
    span: Span
    holder: str  # "tensor", "list", "tuple" or "module"
    devices: tuple[str, ...]  # "cpu", "mps" or both; or none, for a number, which may be anywhere


class Clue(NamedTuple):
    seen: Seen
    file: str
    span: Span
    detail: str = ""
    operands: tuple[Operand, ...] = ()
    devices: tuple[str, ...] = ()  # expressions that gave the device there, such as "x.device"

    @staticmethod
    def from_json(fields: list[Any]) -> Clue:
        seen, file, span, detail, operands, devices = fields
        known = tuple(Operand(tuple(at), holder, tuple(where)) for at, holder, where in operands)
        return Clue(Seen(seen), file, tuple(span), detail, known, tuple(devices))


def span_of(node: Any) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def last_name(node: ast.AST) -> str:
    """The `c` of a.b.c, of a.b.c() and of a["c"]."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(str(name))):
            return name
        case ast.Call(func):
            return last_name(func)
    return ""


def running_node(frame: FrameType, seen: Seen) -> ast.AST | None:
    """The operation that this frame is in the middle of, or None if there is any doubt."""
    found = [
        node
        for node in ast.walk(tree_of(frame.f_code.co_filename))
        if isinstance(node, _OPERATIONS)
        if node.lineno <= (frame.f_lineno or 0) <= (node.end_lineno or 0)
    ]
    if hasattr(frame.f_code, "co_positions"):
        places = islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
        line, end_line, column, end_column = next(places)
        ending = [node for node in found if span_of(node)[2:] == (end_line, end_column)]
        # A method that is called on a later line than its object starts at its own name.
        found = [node for node in ending if span_of(node)[:2] == (line, column)] or [
            node for node in ending if isinstance(node, ast.Call)
        ]
    elif seen in _CALLED:  # Python 3.10 knows only the line
        found = [node for node in found if re.fullmatch(_CALLED[seen], last_name(node))] or found
    return found[0] if len(found) == 1 else None
