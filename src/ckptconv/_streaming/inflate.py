"""Deflated zip members and gzip files, unpacked to scratch space for random access."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from zlib_ng import zlib_ng

from .._errors import damaged, truncated
from .._tables import limits
from .blobs import Blob
from .files import DiskFile, Files, Spool

GZIP_MAGIC = b"\x1f\x8b"
_RAW, _GZIP = -15, 31  # zlib's `wbits` for each framing
_STEP = 1 << 16
_ZlibError: type[Exception] = zlib_ng.error  # type: ignore[assignment]


def _inflate(blob: Blob, framing: int, what: str) -> Iterator[bytes]:
    if blob.size > 8 * limits.MIB or framing == _GZIP:
        blob.fetch("it is compressed")
    decoder = zlib_ng.decompressobj(framing)
    consumed = produced = 0
    for data in blob.chunks(_STEP):
        consumed += len(data)
        while True:
            if decoder.eof:
                data = data.lstrip(b"\0")  # gzip allows padding, and further streams
                if framing == _RAW or not data:
                    break
                decoder = zlib_ng.decompressobj(framing)
            try:
                chunk = decoder.decompress(data, limits.MIB)
            except _ZlibError as error:
                raise damaged(f"{what} does not decompress ({error})") from None
            produced += len(chunk)
            limits.check_growth("its compressed data", produced, consumed)
            yield chunk
            data = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
            if not data and len(chunk) < limits.MIB:
                break
    if not decoder.eof:
        raise truncated(f"inside {what}")


def gunzip(blob: Blob, files: Files) -> Blob:
    blob.read(0, 1)  # a deflated member must reach the spool before anything is appended to it
    return files.spool.append(_inflate(blob, _GZIP, "the gzip stream"))


class Gunzipped:
    """What the quick look at one source had to unpack, kept so that it is not unpacked again."""

    def __init__(self) -> None:
        self._kept: tuple[object, Spool, Blob] | None = None

    def keep(self, blob: Blob) -> Blob:
        spool = Spool()
        plain = spool.append(_inflate(blob, _GZIP, "the gzip stream"))
        self._kept = _version_of(blob), spool, plain
        return plain

    def take(self, blob: Blob, files: Files) -> Blob:
        """`files` has spooled nothing yet, so it takes the kept spool for its own."""
        kept, self._kept = self._kept, None
        if kept is None or kept[0] != _version_of(blob):
            return gunzip(blob, files)
        _, files.spool, plain = kept
        return plain

    def forget(self) -> None:
        self._kept = None


def _version_of(blob: Blob) -> object:
    """Only a file on disk can change."""
    return blob.source.identity if isinstance(blob.source, DiskFile) else None


def gunzip_head(head: bytes) -> bytes:
    """The first bytes inside a gzip stream, or nothing if it is damaged."""
    try:
        return zlib_ng.decompressobj(_GZIP).decompress(head, len(head))
    except _ZlibError:
        return b""


class Deflated:
    """A source that unpacks a zip member when it is first read."""

    def __init__(self, packed: Blob, size: int, name: str, files: Files) -> None:
        self._packed = packed
        self._size = size
        self._what = f"the member {name}"
        self._files = files
        self._lock = threading.Lock()
        self._plain: Blob | None = None

    def _chunks(self) -> Iterator[bytes]:
        left = self._size
        for chunk in _inflate(self._packed, _RAW, self._what):
            left -= len(chunk)
            if left < 0:
                break
            yield chunk
        if left:
            raise damaged(f"{self._what} does not unpack to its stated size")

    def _blob(self) -> Blob:
        with self._lock:
            if self._plain is None:
                self._plain = self._files.spool.append(self._chunks())
            return self._plain

    def read(self, offset: int, size: int) -> bytes:
        return self._blob().read(offset, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))
