"""Reading a strided view a box at a time, in bounded memory whatever its strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from .kernels import Array, swapped
from .sections import View, row_major

Box: TypeAlias = tuple[tuple[int, int], ...]  # the start and the length in each dimension

_TILE_BYTES = 8 << 20  # each of a tile's rows is a system call, so larger tiles are faster
_GAP_BYTES = 4096  # reading through a gap this small is cheaper than seeking past it


def boxes(shape: Sequence[int], itemsize: int, *strides: Sequence[int]) -> Iterator[Box]:
    """Cover `shape` with boxes that are long in the fastest dimensions of each layout."""
    if 0 in shape:
        return
    tile = [1] * len(shape)
    orders = [sorted(range(len(shape)), key=stride.__getitem__) for stride in strides]
    for order in itertools.cycle(orders):
        axis = next((a for a in order if tile[a] < shape[a]), None)
        if axis is None or math.prod(tile) * itemsize * 2 > _TILE_BYTES:
            break
        tile[axis] = min(tile[axis] * 2, shape[axis])
    corners = itertools.product(*map(range, [0] * len(shape), shape, tile))
    for corner in corners:
        spans = zip(corner, tile, shape, strict=True)
        yield tuple((at, min(n, size - at)) for at, n, size in spans)


def footprint(view: View) -> int:
    """The bytes that are read for each element, counting the gaps that are read through."""
    span = count = 1
    for step, length in sorted(zip(view.stride, view.shape, strict=True)):
        if length > 1 and (step - span) * view.dtype.size <= _GAP_BYTES:
            span, count = span + (length - 1) * step, count * length
    return view.dtype.size * -(-span // count)


def _offsets(box: Box, stride: Sequence[int], axes: Sequence[int]) -> list[int]:
    """Where the box's runs start, stepping along `axes` with the last one fastest."""
    offsets = np.array([sum(at * step for (at, _), step in zip(box, stride, strict=True))])
    for axis in axes:
        offsets = np.add.outer(offsets, np.arange(box[axis][1]) * stride[axis]).ravel()
    result: list[int] = offsets.tolist()
    return result


def runs(box: Box, shape: Sequence[int]) -> list[int]:
    """The element offsets of the box's equal, contiguous runs in a row-major tensor."""
    partial = [axis for axis, (_, n) in enumerate(box) if n < shape[axis]]
    return _offsets(box, row_major(shape), range(partial[-1] if partial else 0))


def _one_read(view: View, lengths: list[int]) -> tuple[list[int], int, list[int]]:
    """The strides within one read, the elements that it spans, and the axes that it leaves out."""
    size = view.dtype.size
    outer = sorted((a for a, n in enumerate(lengths) if n > 1), key=view.stride.__getitem__)
    steps, span = [0] * len(lengths), 1
    while outer:
        step = view.stride[outer[0]]
        wider = span + (lengths[outer[0]] - 1) * step
        total = wider * size * math.prod(lengths[axis] for axis in outer[1:])
        if step and ((step - span) * size > _GAP_BYTES or total > 2 * _TILE_BYTES):
            break
        steps[outer.pop(0)], span = step, wider
    return steps, span, outer


def read_box(view: View, box: Box) -> Array:
    """The box's values as little-endian bytes in row-major order."""
    size, lengths = view.dtype.size, [n for _, n in box]
    steps, span, outer = _one_read(view, lengths)
    run = span * size
    if outer and run % 512 == 0:
        span += 64 // size  # runs a power of two apart would evict each other from the cache
    pitch = span * size
    for axis in outer:
        steps[axis], span = span, span * lengths[axis]

    buffer = np.empty(span * size, "u1")
    memory, blob = buffer.data, view.blob
    for number, offset in enumerate(_offsets(box, view.stride, outer[::-1])):
        start = blob.offset + (view.offset + offset) * size
        blob.source.read_into(start, memory[number * pitch : number * pitch + run])
    element = "<c16" if size == 16 else f"<u{size}"
    strided: Array = np.ndarray(lengths, element, buffer, 0, [step * size for step in steps])
    data = np.ascontiguousarray(strided).reshape(-1).view("u1")
    if view.big_endian:
        data = swapped(data, view.dtype)
    if view.conj or view.neg:
        _resolve_signs(data, view)
    return data


def _resolve_signs(data: Array, view: View) -> None:
    unit = view.dtype.unit
    if view.dtype.kind not in ("float", "complex"):
        if view.neg:
            np.negative(data.view(f"<i{unit}"), out=data.view(f"<i{unit}"))
        return
    signs = data[unit - 1 :: unit]
    if view.neg:
        signs ^= 0x80
    if view.conj and view.dtype.kind == "complex":
        signs[1::2] ^= 0x80
