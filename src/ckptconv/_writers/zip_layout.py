"""Plans a zip archive that every torch from 1.6 reads, and maps.

`zipfile` cannot do this job: it writes in order from one thread, and turns to zip64 at 2 GiB,
which torch before 2.6 then fails to open.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

from .._errors import damaged
from .._streaming.sections import Data, Late, Section, crc_of, size_of
from .._tables import limits

ZIP64_FROM = 0xFFFFFFFF
_FULL = 0xFFFFFFFF
_VERSION, _VERSION_64 = 20, 45  # of zip that a reader needs, without and with zip64
_ALIGNMENT = 64
_UTF8, _DATE = 0x800, 0x21  # 1980-01-01, so that the bytes do not depend on the clock
_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_PADDING = [b"FB" + struct.pack("<H", size) + b"Z" * size for size in range(_ALIGNMENT)]


def _zip64(*values: int) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


class _Entry(Late):
    """A member's local header."""

    __slots__ = ("crc", "data", "extra", "length", "name", "offset")

    def __init__(self, name: bytes, data: Sequence[Data], offset: int) -> None:
        self.name = name
        self.data = data
        self.offset = offset
        self.length = length = len(data[0]) if len(data) == 1 else size_of(data)
        self.crc: int | None = None
        extra = _zip64(length, length) if length >= ZIP64_FROM else b""
        size = _LOCAL.size + len(name) + len(extra) + 4
        self.extra = extra + _PADDING[-(offset + size) % _ALIGNMENT]
        self.size = _LOCAL.size + len(name) + len(self.extra)

    def make(self) -> bytes | None:
        self.crc = crc_of(self.data)
        if self.crc is None:
            return None
        version, size = (
            (_VERSION_64, _FULL) if self.length >= ZIP64_FROM else (_VERSION, self.length)
        )
        fields = version, _UTF8, 0, 0, _DATE, self.crc, size, size, len(self.name), len(self.extra)
        return _LOCAL.pack(b"PK\x03\x04", *fields) + self.name + self.extra

    def central_extra(self) -> bytes:
        if self.length < ZIP64_FROM and self.offset < ZIP64_FROM:
            return b""
        return _zip64(*(n for n in (self.length, self.length, self.offset) if n >= ZIP64_FROM))

    def central(self) -> bytes:
        extra = self.central_extra()
        version = _VERSION_64 if extra else _VERSION
        size = self.length if self.length < ZIP64_FROM else _FULL
        offset = self.offset if self.offset < ZIP64_FROM else _FULL
        head = b"PK\x01\x02", version, version, _UTF8, 0, 0, _DATE, self.crc, size, size
        record = _CENTRAL.pack(*head, len(self.name), len(extra), 0, 0, 0, 0, offset)
        return record + self.name + extra


class _Directory(Late):
    __slots__ = ("entries",)

    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = entries
        self.size = sum([_CENTRAL.size + len(e.name) + len(e.central_extra()) for e in entries])

    def make(self) -> bytes | None:
        if any(entry.crc is None for entry in self.entries):
            return None
        return b"".join([entry.central() for entry in self.entries])


def plan_zip(members: Iterable[tuple[str, Sequence[Data]]]) -> list[Section]:
    sections: list[Section] = []
    entries, at = [], 0
    for name, data in members:
        encoded = f"archive/{name}".encode("utf-8", "surrogateescape")
        if len(encoded) > 0xFFFF:
            raise damaged("a member's name is too long for a zip archive")
        entry = _Entry(encoded, data, at)
        entries.append(entry)
        sections.append(entry)
        sections += data
        at += entry.size + entry.length
    directory = _Directory(entries)
    count, size = len(entries), directory.size
    if count > limits.ZIP_MEMBERS or size > limits.DIRECTORY_BYTES - limits.MIB:
        raise limits.unreadable(f"its archive would have {count:,} members")
    # Like torch's own writer, always give the zip64 end records.
    end = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, at)
    end += struct.pack("<4sIQI", b"PK\x06\x07", 0, at + size, 1)
    count = min(count, 0xFFFF)
    end += struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, count, count, size, min(at, _FULL), 0)
    return [*sections, directory, end]
