"""Packs a model's members as the archive that they came from. Each keeps its own header's time."""

from __future__ import annotations

import copy
import gzip
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from .._checkpoint.model import Packing
from .._trees.tree import Kind
from .._trees.zip import UTF8, name_bytes

_ZIP_FIELDS = ("compress_type", "comment", "create_system", "external_attr", "internal_attr")


class _SameHeader(zipfile.ZipInfo):
    """zipfile would spell the name again in UTF-8, whatever its bytes meant."""

    def __init__(self, original: zipfile.ZipInfo) -> None:
        super().__init__(original.filename, original.date_time)
        self._original = original
        for name in _ZIP_FIELDS:
            setattr(self, name, getattr(original, name))

    def _encodeFilenameFlags(self) -> tuple[bytes, int]:
        return name_bytes(self._original), self.flag_bits | self._original.flag_bits & UTF8


def pack(packing: Packing, staged: Callable[[str], Path], file: IO[bytes]) -> None:
    """`staged` gives the file that holds a member. No member's name is ever used as a path."""
    {"zip": _pack_zip, "tar": _pack_tar}[packing.container](packing, staged, file)


def _pack_zip(packing: Packing, staged: Callable[[str], Path], file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for entry in packing.entries:
            info = _SameHeader(entry.header)
            if entry.kind is not Kind.FILE:
                archive.writestr(info, b"")
                continue
            info.file_size = staged(entry.name).stat().st_size
            with staged(entry.name).open("rb") as data, archive.open(info, "w") as member:
                shutil.copyfileobj(data, member, 1 << 20)


def _pack_tar(packing: Packing, staged: Callable[[str], Path], file: IO[bytes]) -> None:
    compressed: AbstractContextManager[IO[bytes] | gzip.GzipFile] = nullcontext(file)
    if packing.is_gzipped:
        compressed = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
    with compressed as stream, tarfile.open(fileobj=stream, mode="w", encoding="utf-8") as archive:
        for entry in packing.entries:
            info = copy.copy(entry.header)
            info.pax_headers = {k: v for k, v in info.pax_headers.items() if k != "size"}
            if entry.kind is not Kind.FILE:
                info.size = 0
                archive.addfile(info)
                continue
            info.size = staged(entry.name).stat().st_size
            with staged(entry.name).open("rb") as data:
                archive.addfile(info, data)
