"""Finds the tensors in what `torch.load` returned, or in what is sent to another process."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

_NOT_DATA = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType, str, int, float)


def tensors_inside(root: Any) -> Iterator[Tensor]:
    """Each once. The collector says what an object holds, so none of its own methods is called."""
    seen: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not issubclass(type(value), _NOT_DATA):
            seen[id(value)] = value
            waiting += gc.get_referents(value)
            if issubclass(type(value), Tensor):
                yield value


def file_key(file: Any) -> object:
    """The same for a file whenever it is named, or is open. It does not keep a buffer alive."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.realpath(name) if isinstance(name, str | os.PathLike) else id(file)
