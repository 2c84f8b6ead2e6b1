"""Zip files: torch's own, or one that holds a checkpoint."""

from __future__ import annotations

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model
from .._streaming.files import Files
from .._tables.formats import Format
from .._trees.source import Input
from .._trees.zip import MAGIC, read_zip
from . import archive
from .reader import Reader

_EMPTY = b"PK\x05\x06"


def _read(found: Input, context: Context) -> Checkpoint | Model:
    if found.head.startswith(_EMPTY):
        raise archive.no_checkpoint()
    return archive.read(read_zip(found.blob, context.files).walk(), "zip", context)


def _sniff(found: Input, files: Files) -> Format | None:
    first_name = found.head[: 30 + int.from_bytes(found.head[26:28], "little")]
    if first_name.endswith(b"/data.pkl"):
        return None  # torch's own, whose directory may be long
    return archive.sniff(archive.members_of(read_zip(found.blob, files).walk(), files))


READER = Reader(lambda found: found.head.startswith((MAGIC, _EMPTY)), _read, _sniff)
