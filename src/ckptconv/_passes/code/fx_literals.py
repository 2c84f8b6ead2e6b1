"""Finds dtypes and devices in the code that torch.fx generates: one plain call on each line."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from ..._tables.dtypes import BY_NAME, BY_TENSOR_TYPE, COMPLEX128, FLOAT64, DType
from ..._torchscript.literals import is_accelerator_name

_OTHER_NAMES = {"double": FLOAT64, "cdouble": COMPLEX128}
_TENSOR_TYPE = re.compile(r"torch\.(cuda\.)?(\w+Tensor)")
_LOOKS_AT_DTYPE = ("view", "finfo")  # another dtype would give other numbers


class Literal(NamedTuple):
    line: int
    start: int  # in the line's bytes
    end: int
    old: str
    new: str | None  # None where no replacement is certain to be right
    device: str = ""  # empty if the literal is a dtype


def find_literals(code: str, casts: dict[DType, DType], home: str) -> list[Literal]:
    """`home` is Python for the device that the weights are on."""
    finder = _Finder(casts, home)
    try:
        if "\r" in code:
            raise ValueError  # lines would be counted in two ways
        finder.visit(ast.parse(code.encode()), None)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [Literal(1, 0, 0, "lines that are not plain Python", None)]
    if re.search(r"\.view\((dtype ?= ?)?torch\.", code):  # it reads some tensor's bytes another way
        finder.found = [each if each.device else each._replace(new=None) for each in finder.found]
    return sorted(finder.found, key=lambda literal: (literal.line, literal.start))


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _called(node: ast.AST | None) -> str:
    """The function's last name, or for a keyword argument, the keyword."""
    if isinstance(node, ast.keyword):
        return node.arg or ""
    return _dotted(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


class _Finder:
    def __init__(self, casts: dict[DType, DType], home: str) -> None:
        self.found: list[Literal] = []
        self._casts = casts
        self._home = home

    def visit(self, node: ast.AST, parent: ast.AST | None) -> None:
        if isinstance(node, ast.Call) and self._call(node, parent):
            return
        if isinstance(node, ast.Attribute) and _dotted(node).startswith("torch."):
            self._name(node, _dotted(node), parent)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._string(node, node.value, parent)
        else:
            for child in ast.iter_child_nodes(node):
                self.visit(child, node)

    def _add(self, node: ast.expr, new: str | None, device: str = "") -> None:
        new = new if node.lineno == node.end_lineno else None
        span = node.lineno, node.col_offset, node.end_col_offset or 0
        self.found.append(Literal(*span, ast.unparse(node)[:100], new, device))

    def _add_device(self, node: ast.expr, name: str, parent: ast.AST | None) -> None:
        is_certain = _called(parent) in ("to", "device")
        if is_accelerator_name(name) or (name == "cpu" and is_certain):
            self._add(node, self._home if is_certain else None, name)

    def _call(self, node: ast.Call, parent: ast.AST | None) -> bool:
        """Returns whether the call needs no further look at its arguments."""
        owner, _, name = _dotted(node.func).rpartition(".")
        on_a_tensor = owner.isidentifier() and owner not in ("self", "torch")
        if on_a_tensor and _OTHER_NAMES.get(name) in self._casts and not node.args:
            self._add(node, f"{owner}.to(torch.{self._casts[_OTHER_NAMES[name]].name})")
        elif on_a_tensor and name == "cuda":
            self._add(node, f"{owner}.to({self._home})", "cuda")
        elif name == "device" and owner in ("", "torch"):
            first = [*node.args, *(k.value for k in node.keywords if k.arg == "type")][:1]
            if not first or not isinstance(first[0], ast.Constant):
                return False
            self._add_device(node, str(first[0].value), parent)
        else:
            return False
        return True

    def _name(self, node: ast.expr, name: str, parent: ast.AST | None) -> None:
        short = name.removeprefix("torch.")
        dtype = _OTHER_NAMES.get(short) or BY_NAME.get(short)
        if dtype is not None and dtype in self._casts:
            is_certain = _called(parent) not in ("", *_LOOKS_AT_DTYPE)
            self._add(node, f"torch.{self._casts[dtype].name}" if is_certain else None)
        elif (portable := self._tensor_type(name)) is not None:
            if portable != name:
                self._add(node, portable)
        elif short.startswith("cuda."):
            self._add(node, None, "cuda")

    def _string(self, node: ast.expr, text: str, parent: ast.AST | None) -> None:
        if (portable := self._tensor_type(text)) is None:
            self._add_device(node, text, parent)
        elif portable != text:
            self._add(node, repr(portable) if _called(parent) == "type" else None)

    def _tensor_type(self, name: str) -> str | None:
        match = _TENSOR_TYPE.fullmatch(name)
        dtype = BY_TENSOR_TYPE.get(match[2]) if match else None
        return f"torch.{self._casts.get(dtype, dtype).storage}Tensor" if dtype else None
