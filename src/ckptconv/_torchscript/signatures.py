"""Which arguments of an operator call are dtypes.

TorchScript prints a dtype as a bare number, so only the operator's signature tells the 7 of
`torch.to(x, 7)` from the 7 of `torch.select(x, 0, 7)`. scripts/make_signatures.py writes the table.
"""

from __future__ import annotations

import ast
import functools
import json
from pathlib import Path
from typing import NamedTuple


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


def _bind(call: ast.Call, overload: list[_Parameter]) -> list[_Parameter] | None:
    positional = [p for p in overload if not p.keyword_only][: len(call.args)]
    rest = {p.name: p for p in overload if p not in positional}
    if len(positional) < len(call.args) or any(k.arg not in rest for k in call.keywords):
        return None
    bound = positional + [rest[k.arg] for k in call.keywords if k.arg]
    if any(not p.optional and p not in bound for p in rest.values()):
        return None
    return bound if all(map(_fits, arguments(call), (p.kind for p in bound))) else None


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def dtype_arguments(operator: str, call: ast.Call) -> list[tuple[ast.expr, bool]]:
    """The arguments that may be dtypes, each with whether it certainly is one."""
    values = arguments(call)
    overloads = _table().get(operator)
    if overloads is None:  # a later torch may have given it a dtype
        return [(k.value, False) for k in call.keywords if "dtype" in (k.arg or "")]
    bindings = [b for overload in overloads if (b := _bind(call, overload)) is not None]
    if not bindings:
        return [(value, False) for value in values]
    verdicts = ([b[at].kind == "dtype" for b in bindings] for at in range(len(values)))
    return [(value, all(v)) for value, v in zip(values, verdicts, strict=True) if any(v)]
