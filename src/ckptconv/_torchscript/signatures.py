"""Which arguments of an operator call are dtypes.

TorchScript prints a dtype as a bare number, so only the operator's signature tells the 7 of
`torch.to(x, 7)` from the 7 of `torch.select(x, 0, 7)`. scripts/make_signatures.py writes the table.
"""

from __future__ import annotations

import ast
import functools
import json
from pathlib import Path
from typing import NamedTuple, TypeAlias

_Keywords: TypeAlias = tuple[str | None, ...]


class _Parameter(NamedTuple):
    name: str
    kind: str
    keyword_only: bool
    optional: bool


@functools.cache
def _table() -> dict[str, list[list[_Parameter]]]:
    def parameter(text: str) -> _Parameter:
        name, kind = text.strip("*=").split(":")
        return _Parameter(name, kind, text.startswith("*"), text.endswith("="))

    table = json.loads(Path(__file__).with_name("signatures.json").read_bytes())
    return {op: [[*map(parameter, s.split())] for s in specs] for op, specs in table.items()}


def _fits(value: ast.expr, kind: str) -> bool:
    """False only where the literal's type rules the parameter out."""
    if kind == "other":
        return True
    if isinstance(value, ast.List):
        return kind == "list"
    if isinstance(value, ast.UnaryOp):
        return kind in ("number", "list")
    if not isinstance(value, ast.Constant) or value.value is None:
        return True
    kinds = {bool: ("bool",), int: ("dtype", "number", "list"), float: ("number",)}
    return kind in kinds.get(type(value.value), ("device",))


def _bind(overload: list[_Parameter], count: int, keywords: _Keywords) -> list[_Parameter] | None:
    positional = [p for p in overload if not p.keyword_only][:count]
    rest = {p.name: p for p in overload if p not in positional}
    if len(positional) < count or any(keyword not in rest for keyword in keywords):
        return None
    bound = positional + [rest[keyword] for keyword in keywords if keyword]
    return None if any(not p.optional and p not in bound for p in rest.values()) else bound


@functools.lru_cache(1024)
def _bindings(operator: str, count: int, keywords: _Keywords) -> list[list[str]]:
    """For each overload that takes such arguments, the kind of each."""
    bound = (_bind(overload, count, keywords) for overload in _table()[operator])
    return [[p.kind for p in parameters] for parameters in bound if parameters is not None]


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def dtype_arguments(operator: str, call: ast.Call) -> list[tuple[ast.expr, bool]]:
    """The arguments that may be dtypes, each with whether it certainly is one."""
    values = arguments(call)
    if operator not in _table():  # a later torch may have given it a dtype
        return [(k.value, False) for k in call.keywords if "dtype" in (k.arg or "")]
    possible = _bindings(operator, len(call.args), tuple(k.arg for k in call.keywords))
    bindings = [kinds for kinds in possible if all(map(_fits, values, kinds))]
    if not bindings:
        return [(value, False) for value in values]
    verdicts = ([b[at] == "dtype" for b in bindings] for at in range(len(values)))
    return [(value, all(v)) for value, v in zip(values, verdicts, strict=True) if any(v)]
