"""The sections that an output is planned from. Every size is known before data is read."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from .._tables.dtypes import UINT8, DType
from .blobs import Blob, crc32, crc32_combine


class Stats(NamedTuple):
    """What a cast did to some values."""

    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    overflow: int = 0  # finite values that do not fit
    underflow: int = 0  # non-zero values that became zero
    integers: int = 0  # ids, counts and times that changed
    nans: int = 0  # in the source


EXACT = Stats()
NOTICEABLE = 2.0**-6  # no id or time is harmed by a smaller error
SMALL = 1 << 17  # the most bytes in a stream that is written together with its neighbours


def merge(stats: Iterable[Stats]) -> Stats:
    absolute, relative, *counts = zip(EXACT, *stats, strict=True)
    return Stats(max(absolute), max(relative), *map(sum, counts))


class View(NamedTuple):
    """A strided tensor in a blob. `offset` and `stride` count elements."""

    blob: Blob
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    big_endian: bool = False
    conj: bool = False  # torch's flags that change values without changing bytes
    neg: bool = False


def row_major(shape: Sequence[int]) -> list[int]:
    """The strides of a contiguous tensor."""
    stride = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        stride[axis - 1] = stride[axis] * (shape[axis] or 1)
    return stride


@functools.lru_cache(1024)
def is_row_major(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Whether the elements lie in order, with no gaps."""
    step = 1
    for size, own in zip(reversed(shape), reversed(stride), strict=True):
        if size > 1 and own != step:
            return False
        step *= size
    return True


class Stream:
    """A blob copied to the output, cast on the way if the dtypes differ."""

    __slots__ = ("big_endian", "blob", "crc", "size", "source", "stats", "target")

    def __init__(
        self, blob: Blob, source: DType = UINT8, target: DType = UINT8, big_endian: bool = False
    ) -> None:
        self.blob = blob
        self.source = source
        self.target = target
        self.big_endian = big_endian
        self.size = blob.size if source is target else blob.size // source.size * target.size
        self.crc: int | None = None  # of the output. It and `stats` are set by the engine
        self.stats = EXACT

    def __len__(self) -> int:
        return self.size


class Run(Stream):
    """Small tensors that lie side by side, and share a cast. Each is measured on its own."""

    __slots__ = ("measured", "starts")

    def __init__(self, blob: Blob, source: DType, target: DType, starts: Sequence[int]) -> None:
        super().__init__(blob, source, target)
        self.starts = starts  # of each tensor, in bytes of the blob
        self.measured = [EXACT] * len(starts)


class Gather(Stream):
    """A strided view, written in row-major order. It is written out of order, so has no CRC."""

    __slots__ = ("view",)

    def __init__(self, view: View, target: DType) -> None:
        super().__init__(view.blob, view.dtype, target)
        self.view = view
        self.size = math.prod(view.shape) * target.size


class Late:
    """Bytes that hold the CRCs of other sections."""

    __slots__ = ("size",)
    size: int

    def __len__(self) -> int:
        return self.size

    def make(self) -> bytes | None:
        """The bytes, or None while those sections have not been written."""
        raise NotImplementedError


Data: TypeAlias = bytes | Stream
Section: TypeAlias = bytes | Stream | Late


def size_of(sections: Iterable[Section]) -> int:
    return sum(map(len, sections))


def crc_of(sections: Sequence[Data]) -> int | None:
    crc = 0
    for section in sections:
        if isinstance(section, bytes):
            crc = crc32(section, crc)
        elif section.crc is None:
            return None
        else:
            crc = crc32_combine(crc, section.crc, section.size) if crc else section.crc
    return crc
