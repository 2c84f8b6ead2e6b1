"""Finds the tensors in what `torch.load` returned."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor


def tensors_inside(root: Any) -> Iterator[Tensor]:
    """Each once. They can be changed in place through `.data`, wherever they are held."""
    seen: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(
            value, type | ModuleType | FunctionType | str | int | float
        ):
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict):
            waiting += [*dict.keys(value), *dict.values(value)]
        elif isinstance(value, list | tuple | set | frozenset | deque):
            waiting += value
        if hasattr(type(value), "__dict__") and type(value).__dictoffset__:
            waiting.append(object.__getattribute__(value, "__dict__"))
