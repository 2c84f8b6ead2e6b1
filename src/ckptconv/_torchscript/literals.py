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
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeGuard

from .flow import Flow, Spot
from .signatures import arguments, dtype_arguments

_LONGEST_LINE = 1 << 18
_WITHOUT_DTYPES = ("ops.prim.", "ops.torchvision.", "ops.quantized.", "ops.prepacked.")
_CONVERSIONS = ("unchecked_cast", "annotate", "int", "ops.prim.unchecked_cast", "torch.Int")
_CUDA_CALLS = ("torch.cuda", "ops.prim.cuda", "ops.aten.cuda")
_COMPARISONS = ("torch.eq", "torch.ne", "torch.__is__", "torch.__isnot__")
# Methods of lists and dicts. Each number is the depth, in the container, of the result or argument.
_READERS = {f"torch.{n}": 1 for n in ("get", "pop", "setdefault", "__getitem__")}
_READERS |= {f"torch.{n}": 0 for n in ("copy", "list", "slice", "values", "sorted", "format")}
_WRITERS = {f"torch.{n}": 1 for n in ("append", "insert", "setdefault", "_set_item")}
_WRITERS |= {f"torch.{n}": 0 for n in ("extend", "update")}
_ACCELERATORS = "cuda|hip|hpu|ipu|maia|mps|mtia|npu|privateuseone|vulkan|xla|xpu"
_DEVICE_NAME = re.compile(rf"({_ACCELERATORS})(:.{{0,20}})?")


class Literal(NamedTuple):
    """`start` and `end` count the line's UTF-8 bytes."""

    member: str
    line: int
    start: int
    end: int
    value: int | str


_DTYPE: Spot = ("dtype argument",), 0
_DEVICE: Spot = ("device argument",), 0
_TENSOR_DTYPE: Spot = ("dtype of a tensor",), 0


@dataclass
class Literals:
    dtypes: list[Literal] = field(default_factory=list)
    devices: list[Literal] = field(default_factory=list)  # the arguments of torch.device
    cuda_calls: list[Literal] = field(default_factory=list)  # the name; its value is the call's end
    uncertain: list[Literal] = field(default_factory=list)
    # The attributes that reach such an argument: the name, `int` for a dtype or `str` for a
    # device, and whether it is an item inside the attribute that does.
    attributes: set[tuple[str, type, bool]] = field(default_factory=set)


def is_accelerator_name(text: str) -> bool:
    return _DEVICE_NAME.fullmatch(text) is not None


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
            yield number, len(line) - len(text[0]), "\n".join(text)


def _parse(text: str) -> ast.stmt | None:
    if len(text) > _LONGEST_LINE:
        return None
    if "\r" in text:  # a line break to Python alone, which would put edits in the wrong place
        return None
    if text.endswith(":"):  # a block's header, made to stand alone: `elif x:` is `if x: pass`
        text = text.removeprefix("el") + " pass"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text).body[0]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return None


class Scanner:
    def __init__(self, numbers: Mapping[int, int | None]) -> None:
        """`numbers` has each dtype that is to go, with the one that replaces it."""
        self._numbers = numbers
        digits = "|".join(map(str, numbers)) or "(?!)"
        self._suspect = re.compile(rf"(?<![\w.-])({digits})(?![\w.])|torch\.device\(|\.cuda\(")
        self._found = Literals()
        self._graph = Flow()
        self._comparisons: list[list[Spot]] = []
        self._functions: dict[str, str] = {}  # `_0 = __torch__.torch.nn.functional.softmax`
        self._member = self._function = self._scope = self._named_tuple = ""
        self._line = self._indent = self._fields = 0

    def may_matter(self, code: str) -> bool:
        return self._suspect.search(code) is not None

    def scan(self, member: str, code: str) -> None:
        self._member, self._function, self._named_tuple = member, "", ""
        for self._line, self._indent, text in _statements(code):
            if text.startswith("class "):
                name, _, base = text.removeprefix("class ").partition("(")
                self._named_tuple = name if base.startswith("NamedTuple") else ""
                self._function, self._fields = "", 0
                continue
            statement = _parse(text)
            if statement is None:
                if match := self._suspect.search(text):
                    self._found.uncertain.append(Literal(member, self._line, 0, 0, match[0]))
                continue
            if text.startswith("elif "):  # `_parse` took off its first two letters
                self._indent += 2
            self._statement(statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Call):
                    self._call(node)

    def result(self) -> Literals:
        tensor_dtypes = set(self._graph.uses([_TENSOR_DTYPE]))
        for sides in self._comparisons:
            if not tensor_dtypes.isdisjoint(sides):
                self._graph.add(_DTYPE, sides)
        certain = set(self._found.dtypes)
        for argument, kind in (_DTYPE, int), (_DEVICE, str):
            for place, depth in self._graph.sources([argument]):
                if isinstance(place, Literal):
                    if type(place.value) is kind and not depth and place not in certain:
                        self._found.uncertain.append(place)
                elif isinstance(place, tuple) and place[0] == "attribute":
                    self._found.attributes.add((place[1], kind, depth > 0))
        return self._found

    def _literal(self, first: ast.expr, last: ast.expr, value: int | str) -> Literal:
        indent = self._indent if first.lineno == 1 else 0  # later lines keep their own
        start, end = indent + first.col_offset, indent + (last.end_col_offset or 0)
        return Literal(self._member, self._line + first.lineno - 1, start, end, value)

    def _callee(self, call: ast.Call) -> str:
        name = _dotted(call.func)
        return self._functions.get(name, name)

    def _variable(self, name: str) -> Hashable:
        return ("variable", self._scope, name) if self._function else ("attribute", name)

    def _is_suspect(self, value: object) -> TypeGuard[int | str]:
        """Whether a constant may be a dtype that is to go, or an accelerator."""
        if type(value) is int:
            return value in self._numbers
        return type(value) is str and is_accelerator_name(value)

    def _spots(self, root: ast.expr, depth: int = 0) -> Iterator[Spot]:
        """Where an expression's value, or what is `depth` containers inside it, may come from."""
        stack = [(root, depth)]
        while stack:
            node, depth = stack.pop()
            if isinstance(node, ast.Constant):
                if self._is_suspect(node.value):
                    yield self._literal(node, node, node.value), depth
            elif isinstance(node, ast.Name):
                if node.id != "self":
                    yield self._variable(node.id), depth
            elif isinstance(node, ast.Attribute):
                yield ("attribute", node.attr), depth
                stack.append((node.value, depth + 1))  # it may be a field of a named tuple
            elif isinstance(node, ast.Tuple | ast.List):
                stack += ((item, depth - 1) for item in node.elts)
            elif isinstance(node, ast.Dict):
                stack += ((item, depth - 1) for item in node.values)
            elif isinstance(node, ast.Subscript):
                stack.append((node.value, depth + 1))
            elif isinstance(node, ast.Call):
                name = self._callee(node)
                if name in _CONVERSIONS:
                    stack += ((item, depth) for item in node.args[-1:])
                elif name in _READERS:
                    stack += ((item, depth + _READERS[name]) for item in node.args[:1])
                    stack += ((item, depth) for item in node.args[2:] if _READERS[name])
                elif name == "ops.prim.dtype":
                    yield _TENSOR_DTYPE[0], depth
                elif not name.startswith(("torch.", "ops.")):
                    yield ("result", name.rpartition(".")[2]), depth

    def _flow(self, value: ast.expr | None, into: Spot) -> None:
        if value is not None:
            self._graph.add(into, self._spots(value))

    def _assign(self, target: ast.expr, value: ast.expr, depth: int = 0) -> None:
        middle = ("assignment", self._member, self._line, target.col_offset), 0
        self._flow(value, middle)
        if isinstance(target, ast.Attribute):
            self._graph.add((("attribute", target.attr), depth), [middle])
        else:
            for spot in self._spots(target, depth):
                self._graph.add(spot, [middle])

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.FunctionDef):
            self._function, self._scope = node.name, f"{self._member}:{self._line}"
            self._functions.clear()
            names = [argument.arg for argument in node.args.args if argument.arg != "self"]
            for at, name in enumerate(names):
                given = [(("parameter", node.name, key), 0) for key in (str(at), name)]
                self._graph.add((self._variable(name), 0), given)
            for name, default in zip(names[::-1], node.args.defaults[::-1], strict=False):
                self._flow(default, (self._variable(name), 0))
        elif isinstance(node, ast.Return):
            self._flow(node.value, (("result", self._function), 0))
        elif isinstance(node, ast.AnnAssign) and self._named_tuple and not self._function:
            given = [(("parameter", self._named_tuple, str(self._fields)), 0)]
            self._graph.add((("result", self._named_tuple), 1), given)
            self._fields += 1
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and _dotted(node.value).startswith("__torch__."):
                self._functions[target.id] = _dotted(node.value)
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                for left, right in zip(target.elts, node.value.elts, strict=False):
                    self._assign(left, right)
            else:
                self._assign(target, node.value)

    def _device(self, call: ast.Call) -> None:
        constants = [a.value for a in call.args if isinstance(a, ast.Constant)]
        on_one_line = call.lineno == call.end_lineno
        if call.args and len(constants) == len(arguments(call)) and on_one_line:
            # str() refuses a number with thousands of digits.
            device = ":".join(str(c) for c in constants if type(c) is not int or c < 1 << 16)
            self._found.devices.append(self._literal(call.args[0], call.args[-1], device))
        else:
            for value in arguments(call):
                self._flow(value, _DEVICE)

    def _membership(self, choices: ast.expr, value: ast.expr) -> None:
        """`x.dtype in (float32, float64)` has the same answer after the cast as before."""
        items = choices.elts if isinstance(choices, ast.List | ast.Tuple) else []
        listed = {item.value for item in items if isinstance(item, ast.Constant)}
        sides = [
            (place, depth)
            for place, depth in self._spots(choices, 1)
            if not (isinstance(place, Literal) and isinstance(place.value, int))
            or self._numbers[place.value] not in listed
        ]
        self._comparisons.append([*sides, *self._spots(value)])

    def _call(self, call: ast.Call) -> None:
        name = self._callee(call)
        operator = name.rpartition(".")[2]
        if name == "torch.device":
            self._device(call)
        elif name in _CUDA_CALLS:
            end = self._literal(call, call, 0).end
            self._found.cuda_calls.append(self._literal(call.func, call.func, end))
        elif name in _COMPARISONS:
            self._comparisons.append([spot for side in call.args for spot in self._spots(side)])
        elif name == "torch.__contains__" and len(call.args) == 2:
            self._membership(*call.args)
        elif name in _WRITERS and len(call.args) > 1:
            self._assign(call.args[0], call.args[-1], _WRITERS[name])
        elif name.startswith(("torch.", "ops.aten.")):
            for value, certain in dtype_arguments(operator, call):
                self._flow(value, _DTYPE)
                if certain and isinstance(value, ast.Constant) and type(value.value) is int:
                    spots = self._spots(value)
                    self._found.dtypes += [p for p, _ in spots if isinstance(p, Literal)]
        elif not name.startswith("ops."):
            keys = [*map(str, range(len(call.args))), *(k.arg or "" for k in call.keywords)]
            for key, value in zip(keys, arguments(call), strict=True):
                self._flow(value, (("parameter", operator, key), 0))
        elif not name.startswith(_WITHOUT_DTYPES):  # a custom operator: its signature is unknown
            for value in arguments(call):
                if isinstance(value, ast.Constant):
                    self._flow(value, _DTYPE)
