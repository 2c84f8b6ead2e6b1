"""Compares two views of one shape, whatever their dtypes and strides."""

from __future__ import annotations

import numpy as np

from .._tables.dtypes import PACKED
from .kernels import Array, decode
from .sections import View
from .tiles import Box, boxes, footprint, read_box


def _values(view: View, box: Box) -> Array:
    raw, dtype = read_box(view, box), view.dtype
    if dtype.kind in ("float", "complex"):
        wide = decode(raw, dtype).astype("<f8")
        return wide.view("<c16") if dtype.kind == "complex" else wide
    signed = dtype.name.startswith("qint")
    return raw.view(dtype.numpy or f"<{'i' if signed else 'u'}{dtype.size}")


def _as_bytes(view: View) -> View:
    return view._replace(offset=0, shape=(view.blob.size,), stride=(1,))


def _unequal(left: Array, right: Array) -> Array:
    """Where the values differ. NaN equals NaN."""
    result: Array = (left != right) & ((left == left) | (right == right))
    return result


def exceeds(view: View, limit: float) -> bool:
    """Whether any value's magnitude is above `limit`."""
    tiles = boxes(view.shape, max(footprint(view), 32), view.stride)
    return any(np.abs(_values(view, box)).max() > limit for box in tiles)


def compare(a: View, b: View, atol: float, rtol: float) -> tuple[int | None, float, float]:
    """How many values differ by more than `atol + rtol * abs(a)`, and the largest finite errors.

    NaN equals NaN.
    """
    if a.dtype in PACKED or b.dtype in PACKED:
        a, b = _as_bytes(a), _as_bytes(b)
        if a.shape != b.shape:
            return None, 0.0, 0.0
    mismatched, absolute, relative = 0, 0.0, 0.0
    itemsize = max(footprint(a), footprint(b), 64)  # each element makes several wide temporaries
    with np.errstate(all="ignore"):
        for box in boxes(a.shape, itemsize, a.stride, b.stride):
            left, right = _values(a, box), _values(b, box)
            differs = _unequal(left.real, right.real)
            if "c" in (left.dtype.kind, right.dtype.kind):
                differs |= _unequal(left.imag, right.imag)
            if not differs.any():
                continue
            left, right = left[differs], right[differs]
            if left.dtype.kind in "iu" and left.dtype == right.dtype:  # beyond float64's 53 bits
                gap = np.maximum(left, right).astype("<u8") - np.minimum(left, right).astype("<u8")
                error = gap.astype("<f8")
            else:
                error = np.abs(left * 1.0 - right * 1.0)
            size = np.abs(left * 1.0)
            close = np.isfinite(error) & (error > 0) & (error <= atol + rtol * size)
            mismatched += len(error) - int(np.count_nonzero(close))
            ratio = error / size
            absolute = float(error.max(initial=absolute, where=np.isfinite(error)))
            relative = float(ratio.max(initial=relative, where=np.isfinite(ratio)))
    return mismatched, absolute, relative
