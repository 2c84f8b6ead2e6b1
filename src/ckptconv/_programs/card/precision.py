"""CUDA's autocast and GradScaler.

torch's own switch for CUDA's autocast is turned on, and casts nothing, as no tensor is on CUDA.
While it is on, half and float32 operands meet in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import calls, internals
from ..findings import faults
from ..patches import Patches
from .view import Card

_HALVES = (torch.float16, torch.bfloat16)
_CAST = (*_HALVES, torch.float32)
# CUDA's autocast runs these in float32 even on half inputs, which could overflow.
_ALWAYS_WIDE = {
    *("sum", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "logsumexp", "softplus"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "__pow__", "__rpow__", "rsqrt"),
    *("reciprocal", "__rdiv__", "norm", "linalg_vector_norm", "cdist", "dist", "cosine_similarity"),
    *("layer_norm", "group_norm", "rms_norm", "kl_div", "binary_cross_entropy_with_logits"),
}
# These write to a half tensor, and compute in float32 by themselves if an operand is.
_PROMOTING = {
    *("add_", "sub_", "mul_", "div_", "addcmul_", "addcdiv_"),
    *("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"),
}


def mix_precision(patches: Patches, card: Card) -> None:
    def start_autocast(
        original: Callable[..., None],
        context: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        is_for_the_card = device_type == "cuda" and not card.is_hidden
        original(context, device_type, dtype, enabled and not is_for_the_card, cache_enabled)
        if is_for_the_card and enabled and dtype is not torch.float32:
            card.note(faults.AUTOCAST)
            setattr(context, internals.AUTOCAST_SWITCH, True)

    def start_scaler(
        original: Callable[..., None], scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any
    ) -> None:
        is_for_the_card = calls.device_type(device) in ("cuda", "mps") and not card.is_hidden
        original(scaler, "mps" if is_for_the_card else device, *args, **kwargs)
        if device == "cuda" and scaler.is_enabled():
            card.note(faults.SCALER)

    def cast_inputs(original: Callable[..., Any], value: Any, device_type: str, dtype: Any) -> Any:
        return original(value, "mps" if device_type == "cuda" else device_type, dtype)

    patches.wrap(*internals.AUTOCAST_INPUTS, cast_inputs)
    patches.wrap(torch.autocast, "__init__", start_autocast)
    patches.wrap(torch.amp.GradScaler, "__init__", start_scaler)


def common_dtype(name: str, given: list[Tensor], written: list[Tensor]) -> torch.dtype | None:
    """What a call's operands must be cast to, under autocast. None if they may stay."""
    dtypes = {tensor.dtype for tensor in given if tensor.dtype in _CAST and not tensor.is_cpu}
    if name in _PROMOTING:
        return None
    if written:
        own = {tensor.dtype for tensor in written if tensor.dtype in _CAST}
        return own.pop() if len(own) == 1 and len(dtypes) > 1 else None
    is_wide = name in _ALWAYS_WIDE or name.endswith("_loss")
    return torch.float32 if len(dtypes) > 1 or (is_wide and dtypes - {torch.float32}) else None


def cast_to(dtype: torch.dtype, values: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        is_cast = tensor.dtype in _CAST and not tensor.is_cpu
        return calls.plain_to(tensor, dtype) if is_cast else tensor

    return calls.replaced(values, cast)
