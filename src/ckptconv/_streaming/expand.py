"""Carries out a recipe for some rows."""

from __future__ import annotations

import functools

import numpy as np

from .._errors import damaged
from .._tables.dtypes import DType
from .kernels import Array, decode
from .recipe import Numbers, Recipe

_STEP = 32768  # codes in one look-up. numpy widens them first, and more would leave the cache


def expand(recipe: Recipe, first: int, last: int, buffer: memoryview) -> None:
    values = np.frombuffer(buffer, "<f4").reshape(last - first, -1)
    with np.errstate(all="ignore"):
        stored = _read(recipe.values, first, last, values)
        if not np.may_share_memory(stored, values):
            values[:] = stored[:, : recipe.matrix[1]]
        rows = recipe.scale_rows(np.arange(first, last))
        if recipe.zeros is not None:
            _by_blocks(np.subtract, values, _for_rows(recipe.zeros, rows), recipe)
        factor, divisor = np.float32(recipe.factor), np.float32(recipe.divisor)
        _by_blocks(np.multiply, values, _for_rows(recipe.scales, rows) * factor / divisor, recipe)
        if recipe.offset:
            values += np.float32(recipe.offset)


def _for_rows(numbers: Numbers, rows: Array) -> Array:
    first = int(rows.min())
    found: Array = _read(numbers, first, int(rows.max()) + 1)[rows - first]
    return found


def _by_blocks(operation: np.ufunc, values: Array, blocks: Array, recipe: Recipe) -> None:
    """`blocks` has a row for each row of `values`, which is changed in place."""
    rows, columns = values.shape
    width = min(recipe.block[1], columns)
    if recipe.groups is not None:
        groups = _read(recipe.groups, 0, 1)[0].astype(int)
        if groups.min() < 0 or groups.max() >= blocks.shape[1]:
            raise damaged("a layer's columns belong to groups that it does not have")
        operation(values, blocks[:, groups], out=values)
    elif columns % width == 0:
        cut = values.reshape(rows, -1, width)
        operation(cut, blocks[:, : columns // width, None], out=cut)
    else:
        operation(values, blocks.repeat(width, axis=1)[:, :columns], out=values)


@functools.lru_cache(16)
def _pairs(table: tuple[float, ...], high_first: bool) -> Array:
    """For each two codes side by side, both their values: half as many look-ups."""
    values, both = np.array(table, "<f4"), np.arange(len(table) ** 2)
    codes = [both % len(table), both // len(table)][:: -1 if high_first else 1]
    pairs: Array = np.stack([values[each] for each in codes], axis=1).view("<u8").reshape(-1)
    return pairs


@functools.cache
def _float8_values(dtype: DType) -> tuple[float, ...]:
    return tuple(decode(bytes(range(256)), dtype).tolist())


def _read(numbers: Numbers, first: int, last: int, room: Array | None = None) -> Array:
    """Some rows as float32, in `room` if they fill it exactly."""
    dtype, table = numbers.dtype, numbers.table
    if numbers.down:
        return _read_down(numbers, first, last)
    raw = numbers.stored_rows(first, last)
    table = table or (_float8_values(dtype) if dtype.is_float8 else None)
    if table is None:
        plain = decode(raw, dtype) if dtype.kind == "float" else np.frombuffer(raw, dtype.numpy)
        return plain.astype("<f4").reshape(last - first, -1)
    codes_per_byte = 2 if len(table) == 16 else 1
    count = len(raw) * codes_per_byte
    codes = np.frombuffer(raw + bytes(count % 2), "u1" if codes_per_byte == 2 else "<u2")  # pairs
    if room is not None and room.size == 2 * len(codes) == count:
        values = room.reshape(-1)
    else:
        values = np.empty(2 * len(codes), "<f4")
    pairs, out = _pairs(table, numbers.high_first), values.view("<u8")
    for at in range(0, len(codes), _STEP):
        pairs.take(codes[at : at + _STEP], out=out[at : at + _STEP], mode="clip")
    return values[:count].reshape(last - first, -1)


def _read_down(numbers: Numbers, first: int, last: int) -> Array:
    each, unsigned = numbers.per_element, f"<u{numbers.dtype.size}"
    raw = numbers.stored_rows(first // each, -(-last // each))
    stored = np.frombuffer(raw, unsigned).reshape(-1, 1, numbers.width)
    shifts = (np.arange(each) * numbers.bits).astype(unsigned)[:, None]
    codes = (stored >> shifts & (1 << numbers.bits) - 1).reshape(-1, numbers.width)
    values: Array = np.array(numbers.table, "<f4").take(codes[first % each :][: last - first])
    return values
