"""Casts between floating dtypes, with their error.

Narrowing rounds to nearest even through float32, as torch does on x86. numpy's direct float64 to
float16 cast rounds once instead, and gives other bits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._tables.dtypes import BCOMPLEX32, BFLOAT16, FLOAT16, FLOAT32, RANGES, DType
from .sections import NOTICEABLE, Stats

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

_FLOAT8 = {  # mantissa bits, exponent bias, the codes for NaN
    "float8_e4m3fn": (3, 7, (0x7F, 0xFF)),
    "float8_e5m2": (2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    "float8_e4m3fnuz": (3, 8, (0x80,)),
    "float8_e5m2fnuz": (2, 16, (0x80,)),
}
_FLOAT16_OVERFLOW = 65520  # the least magnitude that rounds to infinity


@functools.cache
def _float8_table(name: str) -> Array:
    bits, bias, nans = _FLOAT8[name]
    codes = np.arange(256)
    exponent, mantissa = (codes & 0x7F) >> bits, codes & ((1 << bits) - 1)
    mantissa = np.where(exponent > 0, mantissa + (1 << bits), mantissa)
    table: Array = mantissa * 2.0 ** (np.maximum(exponent, 1) - bias - bits)
    table[128:] *= -1
    if name == "float8_e5m2":
        table[[0x7C, 0xFC]] = np.inf, -np.inf
    table[list(nans)] = np.nan
    return table.astype("<f4")


def swapped(raw: Any, dtype: DType) -> Array:
    """Big-endian data as little-endian bytes. An untyped storage may end inside an element."""
    data: Array = np.frombuffer(raw, "u1").copy()
    data[: len(data) - len(data) % dtype.unit].view(f"u{dtype.unit}").byteswap(inplace=True)
    return data


def decode(raw: Any, dtype: DType) -> Array:
    """Floating data, exactly, as float64 or float32. A complex element gives two numbers."""
    if dtype.name in _FLOAT8:
        return _float8_table(dtype.name).take(np.frombuffer(raw, "u1"))
    if dtype in (BFLOAT16, BCOMPLEX32):
        bits: Array = np.left_shift(np.frombuffer(raw, "<u2"), 16, dtype="<u4")
        return bits.view("<f4")
    values = np.frombuffer(raw, f"<f{dtype.unit}")
    return values.astype("<f4") if dtype.unit == 2 else values


def _peaks(values: Array, starts: Sequence[int], larger: np.ufunc, smaller: np.ufunc) -> Array:
    """The largest magnitude in each segment."""
    if len(starts) == 1:
        return np.array([abs(larger(larger.reduce(values), -smaller.reduce(values)))])
    peaks: Array = larger.reduceat(np.abs(values), starts)
    return peaks


def _counts(mask: Array, starts: Sequence[int]) -> list[int]:
    if len(starts) == 1:
        return [int(np.count_nonzero(mask))]
    counts: list[int] = np.add.reduceat(mask, starts, dtype=np.int64).tolist()
    return counts


def _nans(values: Array, starts: Sequence[int]) -> list[int]:
    return _counts(np.isnan(values), starts) if np.isnan(values.max()) else [0] * len(starts)


def _ruined(values: Array, changed: Array, starts: Sequence[int]) -> list[int]:
    """How many changed values in each segment look like ids, counts or times, and not weights."""
    size = np.abs(values)
    whole = size == np.floor(size)
    suspect = whole & (size > 2.0**24) & (size <= 2.0**53)
    exact_kind = np.logical_and.reduceat(whole | np.isnan(values), starts)
    if values.itemsize == 8:  # times lie close together, far from zero. Zero may mean "missing".
        lowest = np.fmin.reduceat(np.where(values == 0, np.nan, values), starts)
        highest = np.fmax.reduceat(values, starts)
        exact_kind |= (lowest >= 2.0**20) & (highest <= 2 * lowest)
    lengths = np.diff([*starts, len(values)])
    # A mask's -10000 is whole too, and any large negative number serves for it.
    suspect |= np.repeat(exact_kind, lengths) & (values > 0) & (values < 2.0**64)
    if values.itemsize == 8:  # a round number, such as 1e15, is a bound or a factor
        suspect &= size % 10.0 ** (np.floor(np.log10(size)) - 2) != 0
    return _counts(suspect & changed, starts)


class _Rounding(NamedTuple):
    values: Array
    target: DType
    out: Array  # the bits to write
    rounded: Array  # what those mean, as float32
    exact: Array  # what to compare that with. For float16, both are magnitudes
    error: Array


class Caster:
    """One thread's kernels. A result lives in its scratch space, until its next call."""

    def __init__(self, clamp: bool = False) -> None:
        self._clamp = clamp
        self._scratch: dict[str, Array] = {}

    def _array(self, name: str, size: int, dtype: str) -> Array:
        key = name + dtype
        if key not in self._scratch or len(self._scratch[key]) < size:
            self._scratch[key] = np.empty(size, dtype)
        return self._scratch[key][:size]

    def cast(
        self, raw: Any, source: DType, target: DType, starts: Sequence[int] = (0,)
    ) -> tuple[memoryview, list[Stats]]:
        """Cast `raw`, measuring each non-empty segment. `starts` counts numbers, not bytes."""
        with np.errstate(all="ignore"):
            values = decode(raw, source)
            out, rounded, exact = self._round(values, target)
            if source.unit < target.unit:  # widening is exact
                stats = [Stats(nans=count) for count in _nans(values, starts)]
            else:
                error = self._difference(rounded, exact)
                stats = self._measure(_Rounding(values, target, out, rounded, exact, error), starts)
        return out.view("u1").data, stats

    def _difference(self, rounded: Array, exact: Array) -> Array:
        error = self._array("error", len(exact), exact.dtype.str)
        if rounded.dtype == exact.dtype:
            np.subtract(rounded, exact, out=error)
        else:
            np.copyto(error, rounded)  # faster than subtracting mixed types
            error -= exact
        return error

    def _measure(self, rounding: _Rounding, starts: Sequence[int]) -> list[Stats]:
        """Each count is taken only if the largest errors show that it may not be zero."""
        values, error = rounding.values, rounding.error
        overflow = underflow = integers = nans = [0] * len(starts)
        absolute = _peaks(error, starts, np.maximum, np.minimum)
        if not np.isfinite(absolute.max()):
            nans = _nans(values, starts)
            overflow = _counts(self._settle(rounding), starts)
            absolute = _peaks(error, starts, np.maximum, np.minimum)
        if absolute.max() >= NOTICEABLE:
            integers = _ruined(values, error != 0, starts)
        error /= rounding.exact  # zeros give NaN, which fmax passes over
        relative = np.fmax(_peaks(error, starts, np.fmax, np.fmin), 0)
        if relative.max() >= 1:
            underflow = _counts((rounding.rounded == 0) & (error == -1), starts)
        errors = absolute.tolist(), relative.tolist()
        return list(map(Stats, *errors, overflow, underflow, integers, nans))

    def round_only(self, raw: Any) -> memoryview | None:
        """float32 to bfloat16, unmeasured. None if any result is not finite, which needs `cast`."""
        single = np.frombuffer(raw, "<f4")
        largest = RANGES[BFLOAT16][1]
        if not (single.max() <= largest and single.min() >= -largest):
            return None
        return self._bfloat16_bits(single)[0].view("u1").data

    def _round(self, values: Array, target: DType) -> tuple[Array, Array, Array]:
        """The output, its values as float32, and what to compare those with."""
        single = values
        if values.itemsize == 8:
            single = self._array("single", len(values), "<f4")
            np.copyto(single, values, casting="same_kind")
        if target is BFLOAT16:
            return *self._to_bfloat16(single), values
        if target is not FLOAT16:
            return single, single, values
        size = np.abs(single, out=self._array("size", len(values), "<f4"))
        if size.max() < _FLOAT16_OVERFLOW:
            return *self._to_float16(single, size), size if single is values else np.abs(values)
        half = single.astype("<f2")
        return half.view("<u2"), half.astype("<f4"), values

    def _to_bfloat16(self, single: Array) -> tuple[Array, Array]:
        out, work = self._bfloat16_bits(single)
        work <<= 16
        return out, work.view("<f4")

    def _bfloat16_bits(self, single: Array) -> tuple[Array, Array]:
        """The rounded bits as uint16, and the same as uint32."""
        bits = single.view("<u4")
        work = np.right_shift(bits, 16, out=self._array("work", len(bits), "<u4"))
        work &= 1
        work += 0x7FFF
        work += bits
        work >>= 16
        out = self._array("out", len(bits), "<u2")
        np.copyto(out, work, casting="unsafe")
        return out, work

    def _to_float16(self, single: Array, size: Array) -> tuple[Array, Array]:
        """Values in range, and their rounded magnitudes: several times faster than astype.

        Adding 2**13 times a value's own power of two makes the processor round it to ten bits,
        which land at the bottom of the sum. The 2048 there cancels float32's exponent bias,
        modulo 2**16, when the exponent is added above them.
        """
        bits, count = single.view("<u4"), len(single)
        magic = np.bitwise_and(bits, 0x7F800000, out=self._array("work", count, "<u4"))
        np.clip(magic, 113 << 23, 255 << 23, out=magic)  # subnormals share the lowest exponent
        magic += (13 << 23) + 2048
        total = np.add(size, magic.view("<f4"), out=self._array("total", count, "<f4"))
        rounded = np.subtract(total, magic.view("<f4"), out=self._array("rounded", count, "<f4"))
        result = total.view("<u4")
        magic >>= 13
        result += magic
        sign = np.right_shift(bits, 16, out=magic)
        sign &= 0x8000
        result += sign
        out = self._array("out", count, "<u2")
        np.copyto(out, result, casting="unsafe")
        return out, rounded

    def _settle(self, rounding: _Rounding) -> Array:
        """Deal with NaN and infinity, leaving the error finite. Returns where it overflowed."""
        values, target, out, rounded, _, error = rounding
        overflowed: Array = np.isfinite(values) & np.isinf(rounded)
        if target is BFLOAT16:
            out[np.isnan(values)] = 0x7FC0  # rounding may have carried a NaN into another value
        if self._clamp:
            _, largest = RANGES.get(target, RANGES[FLOAT32])  # complex64 is two float32
            edge = np.copysign(largest, values[overflowed])
            error[overflowed] = edge - values[overflowed]
            if target.unit == 2:
                out[overflowed] -= 1  # the largest finite value is the code before infinity
            else:
                out[overflowed] = edge
        error[~np.isfinite(error)] = 0
        return overflowed
