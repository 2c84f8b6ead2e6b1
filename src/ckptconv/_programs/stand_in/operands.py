"""Matches the parts of a running expression with the tensors that they stand for."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import calls
from ..findings.choices import tree_of
from ..findings.clues import Operand, last_name, span_of
from .marks import on_mps

_CALLS_AN_OBJECT = ("_wrapped_call_impl", "__call__", "__init__")
_USUAL_DEVICES = ("device", "self.device", "args.device", "opt.device", "self.args.device")
_LOOKUPS = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)
_UNKNOWN = object()


def operands_of(node: ast.AST, frame: FrameType, callee: FrameType) -> Iterator[Operand]:
    """`frame` is running that node, and has called `callee`."""
    passed = _passed(node, callee)
    for part in _parts(node, frame):
        value = passed[part] if part in passed else _looked_up(part, frame)
        yield from _described(part, value)


def devices_in_reach(node: ast.AST, frame: FrameType) -> Iterator[str]:
    """Expressions that give the device at that node, the nearest first."""
    names = (name for name in ast.walk(node) if isinstance(name, ast.Name | ast.Attribute))
    for part in (*_parts(node, frame), *names):
        if isinstance(value := _looked_up(part, frame), Tensor) and on_mps(value):
            yield f"{ast.unparse(part)}.device"
    for text in _USUAL_DEVICES:
        value = _looked_up(ast.parse(text, mode="eval").body, frame)
        if isinstance(value, str | torch.device) and calls.device_type(value) in ("mps", "cuda"):
            yield text
    if isinstance(node, ast.Call) and isinstance(module := _looked_up(node.func, frame), Module):
        yield from [f"next({ast.unparse(node.func)}.parameters()).device"] * _is_on_mps(module)


def _is_on_mps(module: Module) -> bool:
    return (first := next(module.parameters(), None)) is not None and on_mps(first)


def _parts(node: ast.AST, frame: FrameType) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return [left, right]
        case ast.Compare(left, _, [right]):
            return [left, right]
        case ast.Subscript(value, index):
            steps = ast.walk(tree_of(frame.f_code.co_filename))
            assigned = (s.value for s in steps if isinstance(s, ast.Assign) and node in s.targets)
            return [value, index, *assigned]
        case ast.Call(func, args, keywords):
            receiver = [func.value] if isinstance(func, ast.Attribute) else []
            return [*receiver, *args, *(keyword.value for keyword in keywords if keyword.arg)]
    return []


def _passed(node: ast.AST, callee: FrameType) -> dict[ast.expr, Any]:
    """Empty where C code lies between them, as from np.array to Tensor.__array__."""
    name, values, keywords, has_self = _arguments(callee)
    if not isinstance(node, ast.Call):
        is_in_order = name != "__array__" and not name.startswith("__r")
        parts = _parts(node, callee.f_back or callee)
        return dict(zip(parts, values, strict=False)) if is_in_order else {}
    if name != last_name(node) and name not in _CALLS_AN_OBJECT:
        return {}
    if any(isinstance(argument, ast.Starred) for argument in node.args):
        return {}
    has_self = len(values) > len(node.args) if has_self is None else has_self
    found = dict(zip(node.args, values[has_self:], strict=False))
    if has_self and isinstance(node.func, ast.Attribute) and name == node.func.attr:
        found[node.func.value] = values[0]
    return found | {
        each.value: keywords[each.arg] for each in node.keywords if each.arg in keywords
    }


def _arguments(callee: FrameType) -> tuple[str, list[Any], dict[str, Any], bool | None]:
    """Its name, its arguments, and whether the first is `self`, which C code does not say."""
    given, rest, keywords, names = inspect.getargvalues(callee)
    if callee.f_code.co_name == "__torch_function__":
        name = getattr(names["func"], "__name__", "")
        return name, list(names["args"]), names["kwargs"] or {}, None
    values = [names.get(name) for name in given[: callee.f_code.co_argcount]]
    values += names.get(rest or "", ())
    return (
        callee.f_code.co_name,
        values,
        {**names, **names.get(keywords or "", {})},
        "self" in given,
    )


def _looked_up(node: ast.expr, frame: FrameType) -> Any:
    """Only what needs no call is evaluated again."""
    if all(isinstance(inner, _LOOKUPS) for inner in ast.walk(node)):
        with suppress(Exception):
            return eval(ast.unparse(node), frame.f_globals, dict(frame.f_locals))
    return _UNKNOWN


def _described(node: ast.expr, value: Any) -> Iterator[Operand]:
    is_sequence = type(value) in (list, tuple)
    if isinstance(node, ast.List | ast.Tuple) and is_sequence and len(node.elts) == len(value):
        for pair in zip(node.elts, value, strict=True):
            yield from _described(*pair)
    elif isinstance(value, Tensor):
        yield Operand(span_of(node), "tensor", _devices([value]))
    elif is_sequence and value and all(isinstance(item, Tensor) for item in value):
        yield Operand(span_of(node), type(value).__name__, _devices(value))
    elif isinstance(value, Module):
        yield Operand(span_of(node), "module", ())


def _devices(tensors: list[Tensor]) -> tuple[str, ...]:
    return tuple(sorted({"mps" if on_mps(t) else "cpu" for t in tensors if on_mps(t) or t.dim()}))
