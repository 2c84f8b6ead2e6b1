"""Finds the dtype and device literals in TorchScript code.

The printer puts one statement on a line, so lines are parsed one by one: memory stays flat, and a
line that is not Python spoils only itself. A number that an operator takes as its dtype is certain.
One that only flows there, through variables, attributes, arguments or results, may have other uses
as well, so it is uncertain.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .signatures import arguments, dtype_arguments

_LONGEST_LINE = 1 << 18
_WITHOUT_DTYPES = ("ops.prim.", "ops.torchvision.", "ops.quantized.", "ops.prepacked.")
_CONVERSIONS = ("unchecked_cast", "annotate", "int", "ops.prim.unchecked_cast", "torch.Int")
_CUDA_CALLS = ("torch.cuda", "ops.prim.cuda", "ops.aten.cuda")


class Literal(NamedTuple):
    """`start` and `end` count the line's UTF-8 bytes."""

    member: str
    line: int
    start: int
    end: int
    value: int | str


_Place: TypeAlias = tuple[str, ...] | Literal  # a variable, attribute, parameter or result
_DTYPE: _Place = ("dtype",)


@dataclass
class Literals:
    dtypes: list[Literal] = field(default_factory=list)
    devices: list[Literal] = field(default_factory=list)  # the arguments of torch.device
    cuda_calls: list[Literal] = field(default_factory=list)  # the name in torch.cuda(x)
    uncertain: list[Literal] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # whose values reach a dtype argument


def _dotted(node: ast.expr) -> str:
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "?", *reversed(names)])


def _statements(code: str) -> Iterator[tuple[int, int, str]]:
    """Each statement's line number, indentation and text. Only signatures span lines."""
    lines = enumerate(code.split("\n"), 1)
    for number, line in lines:
        text = [line.lstrip(" ")]
        while text[0].startswith("def ") and not text[-1].endswith(":"):
            text.append(next(lines, (0, ":"))[1])
        if text[0]:
            yield number, len(line) - len(text[0]), " ".join(text)


def _parse(text: str) -> ast.stmt | None:
    if len(text) > _LONGEST_LINE:
        return None
    text = text.removeprefix("el") + " pass" if text.endswith(":") else text
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text).body[0]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return None


class Scanner:
    def __init__(self, numbers: Collection[int]) -> None:
        self._numbers = numbers
        digits = "|".join(map(str, numbers)) or "(?!)"
        self._suspect = re.compile(rf"(?<![\w.-])({digits})(?![\w.])|torch\.device\(|\.cuda\(")
        self._found = Literals()
        self._sources: dict[_Place, list[_Place]] = {}
        self._functions: dict[str, str] = {}  # `_0 = __torch__.torch.nn.functional.softmax`
        self._member = self._function = self._scope = ""
        self._line = self._indent = 0

    def may_matter(self, code: str) -> bool:
        return self._suspect.search(code) is not None

    def scan(self, member: str, code: str) -> None:
        self._member, self._function = member, ""
        for self._line, self._indent, text in _statements(code):
            if text.startswith("class "):
                self._function = ""
                continue
            statement = _parse(text)
            if statement is None:
                if match := self._suspect.search(text):
                    self._found.uncertain.append(Literal(member, self._line, 0, 0, match[0]))
                continue
            self._indent += 2 * text.startswith("elif ")
            self._statement(statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Call):
                    self._call(node)

    def result(self) -> Literals:
        reached, stack = {_DTYPE: None}, [_DTYPE]
        while stack:
            for place in self._sources.get(stack.pop(), ()):
                if place not in reached:
                    reached[place] = None
                    stack.append(place)
        certain = set(self._found.dtypes)
        for place in reached:
            if isinstance(place, Literal):
                self._found.uncertain += [] if place in certain else [place]
            elif place[0] == "attribute":
                self._found.attributes.add(place[1])
        return self._found

    def _literal(self, first: ast.expr, last: ast.expr, value: int | str) -> Literal:
        start, end = self._indent + first.col_offset, self._indent + (last.end_col_offset or 0)
        return Literal(self._member, self._line, start, end, value)

    def _callee(self, call: ast.Call) -> str:
        name = _dotted(call.func)
        return self._functions.get(name, name)

    def _places(self, root: ast.expr) -> Iterator[_Place]:
        """Where an expression's value may come from."""
        stack = [root]
        while stack:
            node = stack.pop()
            if isinstance(node, ast.Constant):
                if type(node.value) is int and node.value in self._numbers:
                    yield self._literal(node, node, node.value)
            elif isinstance(node, ast.Name):
                yield (
                    ("variable", self._scope, node.id) if self._function else ("attribute", node.id)
                )
            elif isinstance(node, ast.Attribute):
                yield "attribute", node.attr
            elif isinstance(node, ast.Tuple | ast.List):
                stack += node.elts
            elif isinstance(node, ast.Dict):
                stack += node.values
            elif isinstance(node, ast.Subscript):
                stack.append(node.value)
            elif isinstance(node, ast.Call):
                name = self._callee(node)
                if name in _CONVERSIONS:
                    stack += node.args[-1:]
                elif not name.startswith(("torch.", "ops.")):
                    yield "result", name.rpartition(".")[2]

    def _flow(self, value: ast.expr | None, into: _Place) -> None:
        if value is not None:
            self._sources.setdefault(into, []).extend(self._places(value))

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.FunctionDef):
            self._function, self._scope = node.name, f"{self._member}:{self._line}"
            self._functions.clear()
            names = [argument.arg for argument in node.args.args if argument.arg != "self"]
            for at, name in enumerate(names):
                given: list[_Place] = [("parameter", node.name, key) for key in (str(at), name)]
                self._sources["variable", self._scope, name] = given
            for name, default in zip(names[::-1], node.args.defaults[::-1], strict=False):
                self._flow(default, ("variable", self._scope, name))
        elif isinstance(node, ast.Return):
            self._flow(node.value, ("result", self._function))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and _dotted(node.value).startswith("__torch__."):
                self._functions[target.id] = _dotted(node.value)
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(target.elts, node.value.elts, strict=False))
            for left, right in pairs:
                middle = ("assignment", self._member, str(self._line), str(left.col_offset))
                self._flow(right, middle)
                for place in self._places(left):
                    self._sources.setdefault(place, []).append(middle)

    def _call(self, call: ast.Call) -> None:
        name = self._callee(call)
        operator = name.rpartition(".")[2]
        constants = [a.value for a in call.args if isinstance(a, ast.Constant)]
        if name == "torch.device":
            if call.args and len(constants) == len(call.args):
                device = ":".join(map(str, constants))
                self._found.devices.append(self._literal(call.args[0], call.args[-1], device))
        elif name in _CUDA_CALLS:
            self._found.cuda_calls.append(self._literal(call.func, call.func, "cuda"))
        elif name in ("torch.eq", "torch.ne", "torch.__contains__"):
            if any(
                isinstance(a, ast.Call) and _dotted(a.func) == "ops.prim.dtype" for a in call.args
            ):
                for value in call.args:
                    self._flow(value, _DTYPE)
        elif name.startswith(("torch.", "ops.aten.")):
            for value, certain in dtype_arguments(operator, call):
                self._flow(value, _DTYPE)
                if certain and isinstance(value, ast.Constant):
                    self._found.dtypes += [p for p in self._places(value) if isinstance(p, Literal)]
        elif not name.startswith("ops."):
            keys = [*map(str, range(len(call.args))), *(k.arg or "" for k in call.keywords)]
            for key, value in zip(keys, arguments(call), strict=True):
                self._flow(value, ("parameter", operator, key))
        elif not name.startswith(_WITHOUT_DTYPES):  # a custom operator: its signature is unknown
            for value in arguments(call):
                if isinstance(value, ast.Constant):
                    self._flow(value, _DTYPE)
