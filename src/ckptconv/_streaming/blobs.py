"""Lazy ranges of bytes, and the checksums that cover them."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from typing import IO, Any, Protocol

from zlib_ng import zlib_ng

from .._errors import ReadError
from .._tables import limits

crc32 = zlib_ng.crc32
_SEEING = threading.Lock()


def crc32_combine(first: int, second: int, second_size: int) -> int:
    """The CRC of two ranges joined."""
    return int(zlib_ng.crc32_combine(first, second, second_size))


class ByteSource(Protocol):
    """Random access to bytes, from any thread. Reads are in range and never short."""

    def read(self, offset: int, size: int) -> bytes: ...

    def read_into(self, offset: int, buffer: memoryview) -> None: ...


class FarSource:
    """A ByteSource where each read is slow, until the whole of it has been fetched."""

    is_far = True
    downloaded: ByteSource | None = None  # a file with the same bytes, once there is one

    def fetch(self, why: str = "") -> None:
        raise NotImplementedError


class _Memory:
    def __init__(self, data: bytes) -> None:
        self.data = data

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]


class _Zeros:
    def read(self, offset: int, size: int) -> bytes:
        return bytes(size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))


class Blob:
    """A range of a source. Making or slicing one reads nothing."""

    __slots__ = ("checksum", "offset", "size", "source")

    def __init__(
        self, source: ByteSource, offset: int, size: int, checksum: Checksum | None = None
    ) -> None:
        self.source = source
        self.offset = offset
        self.size = size
        self.checksum = checksum

    @staticmethod
    def of(data: bytes) -> Blob:
        return Blob(_Memory(data), 0, len(data))

    @staticmethod
    def zeros(size: int) -> Blob:
        return Blob(_Zeros(), 0, size)

    @property
    def is_far(self) -> bool:
        return isinstance(self.source, FarSource) and self.source.is_far

    def fetch(self, why: str = "") -> None:
        """Download a far source, before all of it is read or it is read out of order."""
        if isinstance(self.source, FarSource):
            self.source.fetch(why)

    def slice(self, start: int, size: int) -> Blob:
        return Blob(self.source, self.offset + start, size, self.checksum)

    def read(self, start: int, size: int) -> bytes:
        """Up to `size` bytes: fewer at the end of the range."""
        size = min(size, self.size - start)
        return self.source.read(self.offset + start, size) if size > 0 else b""

    def chunks(self, size: int = limits.MIB) -> Iterator[bytes]:
        for start in range(0, self.size, size):
            yield self.read(start, size)

    def contains(self, text: bytes) -> bool:
        starts = range(0, self.size, limits.MIB)
        return any(text in self.read(start, limits.MIB + len(text)) for start in starts)

    def is_padding(self) -> bool:
        """Whether it has nothing but zeros and line ends."""
        return not any(chunk.strip(b"\0\r\n") for chunk in self.chunks())

    def after(self, start: int) -> Blob:
        return self.slice(start, max(self.size - start, 0))

    def read_all(self, limit: int, what: str) -> bytes:
        if self.size > limit:
            raise limits.exceeded(f"{what} is larger than {limit:,} bytes")
        self.verify()
        return self.read(0, self.size)

    def as_file(self) -> IO[bytes]:
        """A buffered file, for many small reads."""
        if isinstance(self.source, _Memory) and self.size == len(self.source.data):
            return io.BytesIO(self.source.data)
        return io.BufferedReader(BlobFile(self), 1 << 16)

    def verify(self) -> None:
        if self.checksum is not None:
            self.checksum.verify()


NO_DATA = Blob.of(b"")


class Checksum:
    """The CRC-32 that an archive stores for a member, checked from the ranges that were read."""

    __slots__ = ("expected", "label", "offset", "passed", "seen", "size", "source", "tensor")

    def __init__(
        self, source: ByteSource, offset: int, size: int, expected: int, label: str
    ) -> None:
        self.source = source
        self.offset = offset
        self.size = size
        self.expected = expected
        self.label = label
        self.tensor = ""  # the path of a tensor in it, once that is known
        self.passed = False
        self.seen: dict[int, tuple[int, int]] | None = None  # most are read in one piece

    def saw(self, offset: int, size: int, crc: int) -> None:
        if size == self.size:
            self._compare(crc)
        elif size:
            with _SEEING:
                self.seen = self.seen or {}
                self.seen[offset] = (size, crc)

    def verify(self) -> None:
        """Read whatever no one has reported through `saw`, then compare."""
        if self.passed:
            return
        crc, position, end = 0, self.offset, self.offset + self.size
        while position < end:
            if self.seen and position in self.seen:
                size, part = self.seen[position]
                crc = crc32_combine(crc, part, size)
            else:
                size = min(limits.MIB, end - position)
                crc = crc32(self.source.read(position, size), crc)
            position += size
        self._compare(crc)

    def _compare(self, crc: int) -> None:
        if crc != self.expected:
            what = f"the tensor {self.tensor} ({self.label})" if self.tensor else self.label
            raise ReadError(
                "checksum",
                f"The file is damaged: {what} fails its CRC check. torch would "
                "load it without a word, with wrong values. Download or copy the file again.",
            )
        self.passed = True


class BlobFile(io.RawIOBase):
    """A blob as a file. `read` is for zipfile and tarfile, and stops at a directory's limit."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0
        self._total = 0

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._blob.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: Any = -1) -> bytes:
        left = max(self._blob.size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        self._total += size
        if self._total > limits.DIRECTORY_BYTES:
            raise limits.exceeded(
                f"its archive directory is larger than {limits.DIRECTORY_BYTES // limits.MIB} MiB"
            )
        data = self._blob.read(self._position, size)
        self._position += size
        return data
