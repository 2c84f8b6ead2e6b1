"""Reports what the casts did to the values, once the data has been streamed."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

from ..._checkpoint.tensors import AnyTensor, Tensor
from ..._report import Change
from ..._streaming.sections import NOTICEABLE
from ..._tables.dtypes import FLOAT16, FLOAT32, RANGES
from ..._tables.findings import WARNING
from ..._tables.words import COUNTED, FLOORS, IDS, STATISTICS, TIMES, words_of
from ..conversion import Conversion
from .spare import optimizer_state

_WEIGHT = re.compile(r"weight|bias|gamma|beta|embed|running_(mean|var)")
_RECORD = re.compile(r"loss|metric|history|score|result|stats")
_OUTCOMES = {"clamp": " They became the largest that does.", "inf": " They became inf."}


def report_losses(conversion: Conversion) -> None:
    in_optimizer = functools.cache(lambda: optimizer_state(conversion))
    for tensor, change in zip(conversion.casts, conversion.cast_changes, strict=True):
        stats = tensor.stats
        change.overflow, change.underflow = stats.overflow, stats.underflow
        if change.kind == "dtype":
            change.max_abs_error, change.max_rel_error = stats.max_abs_error, stats.max_rel_error
        if stats.overflow:
            _report_overflow(conversion, tensor, change)
        if stats.underflow and tensor not in in_optimizer():
            _report_underflow(conversion, tensor, change)
        if stats.max_abs_error >= NOTICEABLE and change.kind == "dtype":
            _report_integers(conversion, tensor, change, in_optimizer)
        if stats.nans and _is_weight(tensor, change.path[-200:]):
            message = f"{_values(stats.nans)} already held NaN in the source."
            conversion.find("not-a-number", change.path, message)


def _was_asked_for(conversion: Conversion, tensor: Tensor) -> bool:
    options = conversion.options
    is_asked = bool(options.dtype) and tensor not in conversion.spared
    return is_asked or tensor in conversion.dequantized


def _report_overflow(conversion: Conversion, tensor: Tensor, change: Change) -> None:
    outcome = _OUTCOMES.get(conversion.options.on_overflow, "")
    message = f"{_values(tensor.stats.overflow)} will not fit {change.to}.{outcome}"
    if math.prod(tensor.shape) < tensor.end - tensor.offset:
        message += " This view skips some of its storage, and they may lie there."
    if outcome:
        advice = f"{_wider(tensor)}Check that the model does not depend on them."
        conversion.find("overflow", change.path, message, WARNING, advice)
    else:
        ways = ("bfloat16", "keep", "clamp") if tensor.target is FLOAT16 else None
        conversion.find("overflow", change.path, message, ways=ways)


def _report_underflow(conversion: Conversion, tensor: Tensor, change: Change) -> None:
    """A few of any large tensor's values are next to zero, and rounding those harms nothing."""
    lost = tensor.stats.underflow
    message = f"{_values(lost)} would become zero in {change.to}."
    is_gone = bool(words_of(change.path) & FLOORS) or _vanishes_whole(tensor)
    if is_gone and not _was_asked_for(conversion, tensor):
        conversion.find("underflow", change.path, f"{message} A model may divide by them.")
    elif is_gone or 2 * lost >= math.prod(tensor.shape):
        advice = "It matters only if the model divides by them or takes their logarithm."
        message = message.replace("would become", "became")
        conversion.find("underflow", change.path, message, WARNING, _wider(tensor) + advice)


def _vanishes_whole(tensor: Tensor) -> bool:
    from ..._streaming.compare import exceeds

    limit = RANGES.get(tensor.target, RANGES[FLOAT32])[0] / 2  # complex64 is two float32
    is_possible = tensor.stats.max_abs_error <= limit
    return is_possible and not exceeds(tensor.view, limit) and exceeds(tensor.view, 0)


def _report_integers(
    conversion: Conversion,
    tensor: Tensor,
    change: Change,
    in_optimizer: Callable[[], set[AnyTensor]],
) -> None:
    """An id or a time is wrong once it is off by one. An amount is only rounded."""
    words, changed = words_of(change.path), tensor.stats.integers
    is_time = bool(words & TIMES) and not tensor.stats.overflow
    if not (changed or is_time) or "anchor" in change.path:  # anchors are sizes in pixels
        return
    counted = _values(changed or math.prod(tensor.shape))
    is_amount = words & STATISTICS or (words & COUNTED and not words & (TIMES | IDS))
    if _was_asked_for(conversion, tensor) or is_amount or tensor in in_optimizer():
        advice = "If they must be exact, save them as int64."
        if tensor.target.size == 2:
            advice = f"Spare it with --keep. {advice}"
        message = f"{counted} changed that may be ids, counts or times."
        conversion.find("large-integers", change.path, message, WARNING, advice)
    else:
        message = f"{counted} that may be ids or times would change in {change.to}."
        conversion.find("large-integers", change.path, message)


def _wider(tensor: Tensor) -> str:
    """Advice on avoiding float16's narrow range, if that is the tensor's target."""
    return "Use --dtype bfloat16, or spare it with --keep. " if tensor.target is FLOAT16 else ""


def _is_weight(tensor: Tensor, path: str) -> bool:
    """In a record of results, NaN means "not measured"."""
    return bool(_WEIGHT.search(path)) or (len(tensor.shape) > 1 and not _RECORD.search(path))


def _values(count: int) -> str:
    return "1 value" if count == 1 else f"{count:,} values"
