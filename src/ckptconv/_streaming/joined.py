"""A tensor that is put together from pieces as it is read."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from .blobs import Blob, ByteSource, Checksum, crc32
from .sections import View, is_row_major, row_major

if TYPE_CHECKING:
    from .tiles import Box


class Piece:
    """`box` is its place in the whole. Its data is opened when it is first needed."""

    def __init__(self, box: Box, open: Callable[[], View]) -> None:
        self.box = box
        self._open = open

    @functools.cached_property
    def view(self) -> View:
        return self._open()


def joined(shape: tuple[int, ...], itemsize: int, pieces: list[Piece]) -> Blob:
    """The tensor's bytes in row-major order. The pieces must cover it exactly."""
    source, size = _Joined(shape, itemsize, pieces), math.prod(shape) * itemsize
    return Blob(source, 0, size, checksum_of(source, size, lambda: (p.view.blob for p in pieces)))


def in_order(view: View, slab: int = 0) -> Blob:
    """A view's bytes in row-major order. A transposed one is best read `slab` bytes at a time."""
    size = view.dtype.size
    if _lies_as_read(view, view.shape):
        return view.blob.slice(view.offset * size, math.prod(view.shape) * size)
    blob = joined(view.shape, size, [Piece(tuple((0, n) for n in view.shape), lambda: view)])
    return Blob(_InSlabs(blob, slab), 0, blob.size, blob.checksum) if slab else blob


def _lies_as_read(view: View, lengths: tuple[int, ...]) -> bool:
    """Whether a box of those lengths is one stretch of bytes that needs no change."""
    return not (view.big_endian or view.conj or view.neg) and is_row_major(lengths, view.stride)


class _InSlabs:
    def __init__(self, blob: Blob, slab: int) -> None:
        self._blob = blob
        self._slab = slab

    def read(self, offset: int, size: int) -> bytes:
        starts = range(offset - offset % self._slab, offset + size, self._slab)
        with _slab_lock:
            slabs = [(start, _read_slab(self._blob, start, self._slab)) for start in starts]
        return b"".join(data[max(offset - at, 0) : offset + size - at] for at, data in slabs)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))


_slab_lock = threading.Lock()
_read_slab = functools.lru_cache(4)(Blob.read)  # one cache for all, or each layer would keep a slab


def checksum_of(source: ByteSource, size: int, blobs: Callable[[], Iterable[Blob]]) -> Checksum:
    """The checksum of bytes that are made from other blobs. It verifies each of those blobs."""
    checksum = _OfOthers(source, 0, size, 0, "")
    checksum.blobs = blobs
    return checksum


class _OfOthers(Checksum):
    __slots__ = ("blobs",)
    blobs: Callable[[], Iterable[Blob]]

    def saw(self, offset: int, size: int, crc: int) -> None:
        pass

    def verify(self) -> None:
        for blob in self.blobs():
            blob.verify()
        self.passed = True


def _runs(start: int, end: int, shape: Sequence[int]) -> Iterator[Box]:
    """The few boxes that make up a stretch of a row-major tensor, in order."""
    steps = row_major(shape)
    while start < end:
        at = [start // step % size for step, size in zip(steps, shape, strict=True)]
        fitting = (a for a, step in enumerate(steps) if start % step == 0 and step <= end - start)
        axis = next(fitting, -1)
        count = min((end - start) // steps[axis], shape[axis] - at[axis]) if shape else 1
        lengths = [1] * axis + [count, *shape[axis + 1 :]] if shape else []
        yield tuple(zip(at, lengths, strict=True))
        start += math.prod(lengths)


def _overlap(first: Box, second: Box) -> Box | None:
    spans = [(max(a, b), min(a + m, b + n)) for (a, m), (b, n) in zip(first, second, strict=True)]
    return tuple((a, b - a) for a, b in spans) if all(a < b for a, b in spans) else None


def _within(box: Box, outer: Box) -> Box:
    return tuple((at - start, n) for (at, n), (start, _) in zip(box, outer, strict=True))


def _read_if_contiguous(view: View, box: Box, buffer: memoryview) -> bool:
    if not _lies_as_read(view, tuple(n for _, n in box)):
        return False
    first = view.offset + sum(at * step for (at, _), step in zip(box, view.stride, strict=True))
    blob = view.blob
    start = blob.offset + first * view.dtype.size
    blob.source.read_into(start, buffer)
    if blob.checksum is not None:
        blob.checksum.saw(start, len(buffer), crc32(buffer))
    return True


class _Joined:
    def __init__(self, shape: tuple[int, ...], itemsize: int, pieces: list[Piece]) -> None:
        self._shape = shape
        self._itemsize = itemsize
        self._pieces = pieces

    def read(self, offset: int, size: int) -> bytes:
        before = offset % self._itemsize
        buffer = bytearray(before + size + -(before + size) % self._itemsize)
        self._fill((offset - before) // self._itemsize, memoryview(buffer))
        return bytes(buffer[before : before + size])

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset % self._itemsize or len(buffer) % self._itemsize:
            buffer[:] = self.read(offset, len(buffer))
        else:
            self._fill(offset // self._itemsize, buffer)

    def _fill(self, start: int, buffer: memoryview) -> None:
        for box in _runs(start, start + len(buffer) // self._itemsize, self._shape):
            size = math.prod(n for _, n in box) * self._itemsize
            for piece in self._pieces:
                if (shared := _overlap(box, piece.box)) is not None:
                    self._place(piece.view, _within(shared, piece.box), box, shared, buffer[:size])
            buffer = buffer[size:]

    def _place(self, view: View, inner: Box, box: Box, shared: Box, buffer: memoryview) -> None:
        if shared == box and _read_if_contiguous(view, inner, buffer):
            return
        import numpy as np

        from .tiles import read_box

        lengths, element = [n for _, n in shared], f"V{self._itemsize}"
        data = np.empty(math.prod(lengths) * self._itemsize, "u1")
        if not _read_if_contiguous(view, inner, data.data):
            data = read_box(view, inner)
        target = np.frombuffer(buffer, element).reshape([n for _, n in box])
        place = tuple(slice(at, at + n) for at, n in _within(shared, box))
        target[place] = data.view(element).reshape(lengths)
