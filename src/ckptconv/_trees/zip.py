"""A zip archive as a tree of lazy blobs, whose ranges have been checked."""

from __future__ import annotations

import functools
import struct
import zipfile

from .._errors import ReadError, damaged, truncated
from .._streaming.blobs import Blob, BlobFile, ByteSource, Checksum, FarSource
from .._streaming.files import Files
from .._streaming.inflate import Deflated
from .._tables import limits
from .tree import Entry, Kind, Tree

MAGIC = b"PK\x03\x04"
UTF8 = 0x800
_READABLE = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_END, _END64 = b"PK\x05\x06", b"PK\x06\x06"
_END_BYTES = 22
_END64_BYTES = 76  # the zip64 end record and its locator, which come just before the end record
_LOCAL = struct.Struct("<4s22xHH")  # a member's header: magic, the sizes of its name and extra
_ENCRYPTED = 0x1


def _directory(blob: Blob) -> tuple[list[zipfile.ZipInfo], int]:
    try:
        with zipfile.ZipFile(BlobFile(blob)) as archive:
            return archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
        tail = blob.read(max(blob.size - (1 << 16), 0), 1 << 16)
        if not 0 <= tail.rfind(_END) <= len(tail) - _END_BYTES:  # the last end record is whole
            raise truncated("before its zip directory") from None
        raise damaged(f"its zip directory is not valid ({error})") from None


def _check_count(members: int) -> None:
    if members > limits.ZIP_MEMBERS:
        raise limits.exceeded(f"its archive has more than {limits.ZIP_MEMBERS:,} members")


def _stated_count(blob: Blob) -> int | None:
    """The number of members that the end record gives, if there is one."""
    has_comment = blob.read(max(blob.size - _END_BYTES, 0), 4) != _END
    size = 1 << 17 if has_comment else 1 << 10
    before, found, record = blob.read(max(blob.size - size, 0), size).rpartition(_END)
    if (zip64 := before[-_END64_BYTES:]).startswith(_END64):
        return int.from_bytes(zip64[32:40], "little")
    return int.from_bytes(record[6:8], "little") if found and len(record) >= 18 else None


def name_bytes(info: zipfile.ZipInfo) -> bytes:
    """A member's name as the archive spells it."""
    is_utf8 = info.flag_bits & UTF8 or info.orig_filename.isascii()
    return info.orig_filename.encode("utf-8" if is_utf8 else "cp437")


def _name(info: zipfile.ZipInfo) -> str:
    """The zip command writes UTF-8 without the flag that says so."""
    is_plain = info.filename.isascii()
    return info.filename if is_plain else name_bytes(info).decode("utf-8", "surrogateescape")


def _checked_directory(blob: Blob) -> tuple[list[zipfile.ZipInfo], int]:
    """The members in the order of their data, and where the directory starts."""
    stated = _stated_count(blob)
    _check_count(stated or 0)
    infos, directory_start = _directory(blob)
    _check_count(len(infos))
    # Without zip64 the count has 16 bits, and writers let it wrap or stick at its largest value.
    if stated not in (None, len(infos), len(infos) & 0xFFFF, min(len(infos), 0xFFFF)):
        raise damaged(f"its zip directory lists {len(infos):,} members, and should list {stated:,}")
    infos.sort(key=lambda info: info.header_offset)
    if infos and blob.read(max(infos[0].header_offset - _END_BYTES, 0), 4) == _END:
        raise ReadError(
            "unsupported",
            "Several checkpoints were saved into this file, and torch.load gives only one. "
            "Save each to a file of its own.",
        )
    if not infos or infos[0].header_offset:  # the directory found belongs to an embedded archive
        raise truncated("before its zip directory")
    limits.check_growth("its compressed data", sum(info.file_size for info in infos), blob.size)
    return infos, directory_start


def read_zip(blob: Blob, files: Files) -> Tree:
    infos, directory_start = _checked_directory(blob)
    entries: list[Entry] = []
    names: set[str] = set()
    end = 0
    for info in infos:
        name, at = _name(info), info.header_offset
        if at < end:
            raise damaged(f"the member {name} overlaps another")
        if blob.is_far:  # each member's own header would cost a request, so it waits for the member
            stored = Blob(_Later(blob, info, directory_start), 0, info.compress_size)
            end = at + 1
        else:
            stored = _stored(blob, info, directory_start)
            end = stored.offset - blob.offset + stored.size
        if name.endswith("/"):
            entries.append(Entry(name, Kind.FOLDER, None, info))
            continue
        if name in names:
            raise damaged(f"it has two members named {name}")
        names.add(name)
        entries.append(Entry(name, Kind.FILE, _member(stored, info, files), info))
    return Tree(entries)


def _stored(blob: Blob, info: zipfile.ZipInfo, directory_start: int) -> Blob:
    """A member's bytes as the archive has them, which its own header leads to."""
    name, at, spelled = info.filename, info.header_offset, name_bytes(info)
    header = blob.read(at, _LOCAL.size + len(spelled))
    if len(header) < _LOCAL.size or header[:4] != MAGIC:
        raise damaged(f"the member {name} is not where the zip directory says")
    _, name_size, extra_size = _LOCAL.unpack_from(header)
    if header[_LOCAL.size :] != spelled or name_size != len(spelled):  # no CRC covers a name
        raise damaged(f"the member {name} has another name in its own header")
    start = at + _LOCAL.size + name_size + extra_size
    if start + info.compress_size > directory_start:
        raise damaged(f"the member {name} runs past the end of the data")
    return blob.slice(start, info.compress_size)


class _Later(FarSource):
    """A member that is found when it is first read."""

    def __init__(self, blob: Blob, info: zipfile.ZipInfo, directory_start: int) -> None:
        self.fetch = blob.fetch  # type: ignore[method-assign]
        self._stored = functools.cache(lambda: _stored(blob, info, directory_start))

    def read(self, offset: int, size: int) -> bytes:
        return self._stored().read(offset, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))


def _member(stored: Blob, info: zipfile.ZipInfo, files: Files) -> Blob:
    source: ByteSource = stored.source
    name, size, offset, checksum = info.filename, info.file_size, stored.offset, stored.checksum
    if info.flag_bits & _ENCRYPTED or info.compress_type not in _READABLE:
        raise ReadError(
            "unsupported",
            f"The member {name} is encrypted, or compressed in a way that torch does not read. "
            "Unzip the file and convert what comes out.",
        )
    if info.compress_type == zipfile.ZIP_DEFLATED:
        source = Deflated(stored, size, name, files)
        offset, checksum = 0, None
    elif size != info.compress_size:
        raise damaged(f"the member {name} has two different sizes")
    if info.CRC:  # torch can be told to leave them zero
        checksum = Checksum(source, offset, size, info.CRC, name)
    return Blob(source, offset, size, checksum)
