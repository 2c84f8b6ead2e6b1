"""Autocast goes by the true device, so left alone it would be off for mps and on for the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import calls, internals
from .marks import on_mps
from .stage import Call

_HALVES = (torch.float16, torch.bfloat16)


def run(call: Call) -> Any:
    """Autocast on mps stays in float32, but lets half and float32 meet, as it does on a Mac."""
    is_for_the_cpu = torch.is_autocast_enabled("cpu") and any(map(on_mps, call.tensors()))
    try:
        if is_for_the_cpu:
            torch.set_autocast_enabled("cpu", False)
        return call.func(*call.args, **call.kwargs)
    except RuntimeError:
        if not (torch.is_autocast_enabled("mps") and _may_widen(call)):
            raise
        args, kwargs = (calls.replaced(each, _widened) for each in (call.args, call.kwargs))
        return call.func(*args, **kwargs)
    finally:
        if is_for_the_cpu:
            torch.set_autocast_enabled("cpu", True)


def _may_widen(call: Call) -> bool:
    """Not if it writes to an operand, which would then be a copy."""
    name = getattr(call.func, "__name__", "").replace("__matmul__", "matmul")
    if name.endswith("_") or "out" in call.kwargs or not internals.is_autocast_on_mps(name):
        return False
    return any(tensor.dtype in _HALVES for tensor in call.tensors())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor
