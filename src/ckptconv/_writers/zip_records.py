"""The records of a zip archive that every torch from 1.6 reads, and maps.

`zipfile` cannot do this job: it writes in order from one thread, and turns to zip64 at 2 GiB,
which torch before 2.6 then fails to open.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

from .._errors import damaged
from .._streaming.sections import Data, Late, Section, crc_of, size_of

ZIP64_FROM = 0xFFFFFFFF
ALIGNMENT = 64
HAS_DESCRIPTOR = 0x8
LOCAL = struct.Struct("<4sHHHHHIIIHH")
_FULL = 0xFFFFFFFF
_VERSION, _VERSION_64 = 20, 45  # of zip that a reader needs, without and with zip64
_UTF8, _DATE = 0x800, 0x21  # 1980-01-01, so that the bytes do not depend on the clock
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_DESCRIPTOR, _DESCRIPTOR_64 = struct.Struct("<4sIII"), struct.Struct("<4sIQQ")


@functools.cache
def _padding(size: int) -> bytes:
    return b"FB" + struct.pack("<H", size) + b"Z" * size


def _zip64(*values: int) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


class Entry(Late):
    """A member's local header. Its data starts at `start`, or at the first aligned place."""

    __slots__ = ("crc", "data", "end", "extra", "length", "name", "offset", "start")
    flags, date = _UTF8, _DATE

    def __init__(self, name: str, data: Sequence[Data], offset: int, start: int = 0) -> None:
        self.name = name.encode("utf-8", "surrogateescape")
        if len(self.name) > 0xFFFF:
            raise damaged("a member's name is too long for a zip archive")
        self.data = data
        self.offset = offset
        self.length = len(data[0]) if len(data) == 1 else size_of(data)
        self.crc: int | None = None
        extra = self._local_zip64()
        earliest = offset + LOCAL.size + len(self.name) + len(extra) + 4
        self.start = start or earliest + -earliest % ALIGNMENT
        self.extra = extra + _padding(self.start - earliest)
        self.size = self.start - offset
        self.end = self.start + self.length

    def _local_zip64(self) -> bytes:
        return _zip64(self.length, self.length) if self.length >= ZIP64_FROM else b""

    def sections(self) -> list[Section]:
        return [self, *self.data]

    def make(self) -> bytes | None:
        self.crc = crc_of(self.data)
        if self.crc is None:
            return None
        if self.length >= ZIP64_FROM:
            return self._header(_VERSION_64, self.crc, _FULL)
        return self._header(_VERSION, self.crc, self.length)

    def _header(self, version: int, crc: int, size: int) -> bytes:
        fields = version, self.flags, 0, 0, self.date, crc, size, size
        lengths = len(self.name), len(self.extra)
        return LOCAL.pack(b"PK\x03\x04", *fields, *lengths) + self.name + self.extra

    def central_extra(self) -> bytes:
        if self.length < ZIP64_FROM and self.offset < ZIP64_FROM:
            return b""
        return _zip64(*(n for n in (self.length, self.length, self.offset) if n >= ZIP64_FROM))

    def central(self) -> bytes:
        extra = self.central_extra()
        version = _VERSION_64 if extra else _VERSION
        size = self.length if self.length < ZIP64_FROM else _FULL
        offset = self.offset if self.offset < ZIP64_FROM else _FULL
        head = b"PK\x01\x02", version, version, self.flags, 0, 0, self.date, self.crc, size, size
        record = _CENTRAL.pack(*head, len(self.name), len(extra), 0, 0, 0, 0, offset)
        return record + self.name + extra


class TorchEntry(Entry):
    """Byte for byte as torch writes it, so that a clone of torch's file needs no patch there.

    The header is blank, and the CRC and the sizes come after the data, in a descriptor.
    """

    __slots__ = ("descriptor",)
    flags, date = _UTF8 | HAS_DESCRIPTOR, 0

    def __init__(self, name: str, data: Sequence[Data], offset: int, start: int = 0) -> None:
        super().__init__(name, data, offset, start)
        self.descriptor = _DESCRIPTOR_64 if self._local_zip64() else _DESCRIPTOR
        self.end += self.descriptor.size

    def _local_zip64(self) -> bytes:
        sizes = (self.length, 0) if self.length >= ZIP64_FROM else ()
        return _zip64(*sizes, *[self.offset] * (self.offset >= ZIP64_FROM))

    def sections(self) -> list[Section]:
        return [self._header(0, 0, 0), *self.data, _Descriptor(self)]


class _Descriptor(Late):
    __slots__ = ("entry",)

    def __init__(self, entry: TorchEntry) -> None:
        self.entry = entry
        self.size = entry.descriptor.size

    def make(self) -> bytes | None:
        entry = self.entry
        entry.crc = crc_of(entry.data)
        if entry.crc is None:
            return None
        return entry.descriptor.pack(b"PK\x07\x08", entry.crc, entry.length, entry.length)


class Directory(Late):
    __slots__ = ("entries",)

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.size = sum([_CENTRAL.size + len(e.name) + len(e.central_extra()) for e in entries])

    def make(self) -> bytes | None:
        if any(entry.crc is None for entry in self.entries):
            return None
        return b"".join([entry.central() for entry in self.entries])

    def end_records(self, offset: int) -> bytes:
        """For a directory at that offset. Like torch's own writer, this always gives zip64's."""
        count, size = len(self.entries), self.size
        wide = b"PK\x06\x06", 44, _VERSION_64, _VERSION_64, 0, 0, count, count, size, offset
        end = struct.pack("<4sQHHIIQQQQ", *wide)
        end += struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
        count, offset = min(count, 0xFFFF), min(offset, _FULL)
        return end + struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, count, count, size, offset, 0)
