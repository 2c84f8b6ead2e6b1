"""Reports what the casts did to the values, once the data has been streamed."""

from __future__ import annotations

import math
import re

from .._checkpoint.tensors import Tensor
from .._report import Change
from .._tables.dtypes import FLOAT16
from .._tables.findings import WARNING
from .conversion import Conversion

_WEIGHT = re.compile(r"weight|bias|gamma|beta|embed|running_(mean|var)")
_RECORD = re.compile(r"loss|metric|history|score|result|stats")
_OUTCOMES = {"clamp": " They became the largest that does.", "inf": " They became inf."}


def report_losses(conversion: Conversion) -> None:
    for tensor, change in zip(conversion.casts, conversion.cast_changes, strict=True):
        stats = tensor.stats
        change.overflow, change.underflow = stats.overflow, stats.underflow
        if change.kind == "dtype":
            change.max_abs_error, change.max_rel_error = stats.max_abs_error, stats.max_rel_error
        if stats.overflow:
            _report_overflow(conversion, tensor, change)
        if stats.underflow:
            message = f"{_values(stats.underflow)} became zero in {change.to}."
            conversion.find("underflow", change.path, message, wider=_wider(tensor))
        is_weight = change.kind != "dtype" or "anchor" in change.path  # those are sizes in pixels
        if stats.integers and not is_weight:
            message = f"{_values(stats.integers)} changed that may be ids, counts or times."
            conversion.find("large-integers", change.path, message, keep=_keep(tensor))
        if stats.nans and _is_weight(tensor, change.path[-200:]):
            message = f"{_values(stats.nans)} already held NaN in the source."
            conversion.find("not-a-number", change.path, message)


def _report_overflow(conversion: Conversion, tensor: Tensor, change: Change) -> None:
    outcome = _OUTCOMES.get(conversion.options.on_overflow, "")
    message = f"{_values(tensor.stats.overflow)} will not fit {change.to}.{outcome}"
    if math.prod(tensor.shape) < tensor.end - tensor.offset:
        message += " This view skips some of its storage, and they may lie there."
    if outcome:
        advice = f"{_wider(tensor)}Check that the model does not depend on them."
        conversion.find("overflow", change.path, message, WARNING, advice)
    else:
        conversion.find("overflow", change.path, message, wider=_wider(tensor))


def _wider(tensor: Tensor) -> str:
    return "Use --dtype bfloat16, or spare it with --keep. " if tensor.target is FLOAT16 else ""


def _is_weight(tensor: Tensor, path: str) -> bool:
    """In a record of results, NaN means "not measured"."""
    return bool(_WEIGHT.search(path)) or (len(tensor.shape) > 1 and not _RECORD.search(path))


def _keep(tensor: Tensor) -> str:
    return "Spare it with --keep. " if tensor.target.size == 2 else ""


def _values(count: int) -> str:
    return "1 value" if count == 1 else f"{count:,} values"
