"""Recognises how a program spells CUDA: as a device, as a tensor type, or in a question."""

from __future__ import annotations

import ast
import re
from typing import Any

from ..findings.clues import last_name
from .program import Program
from .scopes import bound_name, default_of, targets
from .source import Source

_DEVICE_NAME = re.compile(
    r"(.*[_-])?(dev|device(_?(name|str|map))?|map_location|accelerator)", re.I
)
_TAKES_A_DEVICE_FIRST = re.compile(r".*\.to|torch\.(device|Generator|set_default_device)")
_ONLY_FOR_CUDA = re.compile(r"torch\.cuda\..*|.*(autocast|GradScaler|custom_[fb]wd|_group)")
_OPTION = re.compile(r"(\w+\.device\()?(args|opts?|cfg|config|FLAGS)\.device\)?")
_TENSOR_TYPE = re.compile(r"torch\.cuda\.(\w+)Tensor")
_MPS = re.compile(r"(?<![a-z])mps(?![a-z])|\.accelerator\.", re.IGNORECASE)


def text_in(node: Any) -> str:
    """A string's text, with {} for whatever is formatted into it or added to it."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr([ast.Constant(str(text)), _]):
            return text + "{}"
        case ast.BinOp(ast.Constant(str(text)), ast.Add()):
            return text + "{}"
        case ast.BinOp(ast.Constant(str(text)), ast.Mod()):
            return re.sub("%[dis]", "{}", text)
        case ast.Call(ast.Attribute(ast.Constant(str(text)), "format")):
            return re.sub(r"\{.*\}", "{}", text)
    return ""


def says_cuda(node: Any) -> bool:
    return re.fullmatch(r"cuda(:(\d+|\{\}))?", text_in(node)) is not None


def is_device_name(name: str, program: Program) -> bool:
    return _DEVICE_NAME.fullmatch(name) is not None or name in program.device_names


def is_gpu_option(text: str, program: Program) -> bool:
    """Whether that expression is the flag --device, and the GPU unless the user says otherwise."""
    return _OPTION.fullmatch(text) is not None and program.defaults_to_the_gpu


def is_cuda_device(file: Source, node: Any, program: Program) -> bool:
    return says_cuda(node) and is_device(file, node, program)


def is_device(file: Source, node: Any, program: Program) -> bool:
    """Whether that value is used as a device, going by where it is put."""
    return is_given_to_torch(file, node) or any(
        is_device_name(name, program) for name in names_given(file, node, program)
    )


def is_given_to_torch(file: Source, node: Any) -> bool:
    node = whole_value(file, node)
    parent = file.parents[node]
    if isinstance(parent, ast.keyword):
        called = file.called(file.parents[parent])
        is_torchs = called.startswith("torch.") or called.endswith(".to")
        is_named = parent.arg in ("device", "map_location")
        return is_torchs and is_named and not _ONLY_FOR_CUDA.fullmatch(called)
    called = file.called(parent)
    if _TAKES_A_DEVICE_FIRST.fullmatch(called):
        return node in parent.args[:1]
    return called == "torch.load" and node in parent.args[1:2]


def whole_value(file: Source, node: Any) -> Any:
    """The outermost expression whose value may be that node's."""
    parent = file.parents[node]
    match parent:
        case ast.IfExp(test) if node is not test:
            return whole_value(file, parent)
        case ast.BoolOp(ast.Or()):
            return whole_value(file, parent)
    return node


def names_given(file: Source, node: Any, program: Program) -> list[str]:
    """What that value comes to be called: by a variable, a key, a parameter or a flag."""
    node = whole_value(file, node)
    parent = file.parents[node]
    match parent:
        case ast.keyword("default"):
            return _names_of_option(file, file.parents[parent], program)
        case ast.keyword(str(name)):
            return [] if _ONLY_FOR_CUDA.fullmatch(file.called(file.parents[parent])) else [name]
        case ast.Dict(keys, values) if node in values:
            return [text_in(keys[values.index(node)])]
        case ast.arguments():
            return [bound_name(each) for each in ast.walk(parent) if default_of(file, each) is node]
        case ast.Return():
            return [next(getattr(f, "name", "") for f in file.around(node) if hasattr(f, "args"))]
        case ast.Call(_, [*_, key, last]) if last is node and _is_lookup(parent):
            return [text_in(key)]
        case ast.Call():
            return [program.parameter(parent, node)]
    return [last_name(target) for target in targets(file, node)]


def _is_lookup(call: ast.Call) -> bool:
    return last_name(call) in ("get", "getenv", "getattr", "setdefault", "pop")


def _names_of_option(file: Source, call: Any, program: Program) -> list[str]:
    """Of argparse or click, or of a dataclass's field."""
    spelled = [*call.args, *(each.value for each in call.keywords if each.arg == "dest")]
    flags = [text_in(each).lstrip("-").replace("-", "_") for each in spelled]
    return flags or names_given(file, call, program)


def is_method(node: Any, *names: str) -> bool:
    """Whether it is a call of one of those."""
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return is_call and node.func.attr in names


def keyword(call: ast.Call, name: str) -> Any:
    return next((each.value for each in call.keywords if each.arg == name), None)


def tensor_type(file: Source, node: Any) -> str:
    """The "Float" of torch.cuda.FloatTensor, or of that name in a string."""
    is_read = not isinstance(getattr(node, "ctx", None), ast.Store)
    found = _TENSOR_TYPE.fullmatch(file.dotted(node) or text_in(node))
    return found[1] if found and is_read else ""


def mentions_mps(node: Any) -> bool:
    return _MPS.search(ast.unparse(node)) is not None


def answer_with_cuda(file: Source, node: Any) -> bool | None:
    """If that node asks for CUDA, the answer that means it is there, or that a tensor is on it."""
    match node:
        case ast.Call(func, []) if file.dotted(func) == "torch.cuda.is_available":
            return True
        case ast.Attribute(_, "is_cuda", ast.Load()):
            return True
        case ast.Call(ast.Attribute(_, "startswith"), [prefix]) if text_in(prefix) == "cuda":
            return True
        case ast.Compare(left, [sign], [ast.Constant(int(number))]):
            is_count = file.called(left) == "torch.cuda.device_count"
            return _COUNTS.get((type(sign), number)) if is_count else None
        case ast.Compare(left, [ast.In() | ast.NotIn() as sign]) if text_in(left) == "cuda":
            return isinstance(sign, ast.In)
        case ast.Compare(_, [ast.Eq() | ast.NotEq() as sign], [right]) if says_cuda(right):
            return isinstance(sign, ast.Eq)
    return None


_COUNTS: dict[tuple[type, int], bool] = {
    **dict.fromkeys([(ast.Gt, 0), (ast.GtE, 1), (ast.NotEq, 0)], True),
    **dict.fromkeys([(ast.Lt, 1), (ast.LtE, 0), (ast.Eq, 0)], False),
}


def asks_the_machine(file: Source, node: Any) -> bool:
    """Whether that question is about the machine, and not about a tensor or a device."""
    return file.called(getattr(node, "left", node)).startswith("torch.cuda.")
