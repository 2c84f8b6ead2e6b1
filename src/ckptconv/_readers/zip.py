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

_EMPTY = b"PK\x05\x06"  # the end record, with nothing before it
_NAME_SIZE, _NAME_AT = slice(26, 28), 30  # in a member's header


def _read(found: Input, context: Context) -> Checkpoint | Model:
    if found.head.startswith(_EMPTY):
        raise archive.no_checkpoint()
    return archive.read(read_zip(found.blob, context.files).walk(), "zip", context)


def _sniff(found: Input, files: Files) -> Format | None:
    name_end = _NAME_AT + int.from_bytes(found.head[_NAME_SIZE], "little")
    if found.head[:name_end].endswith(b"/data.pkl"):
        return None  # torch's own, whose directory may be long
    return archive.sniff(archive.members_of(read_zip(found.blob, files).walk(), files))


READER = Reader(lambda found: found.head.startswith((MAGIC, _EMPTY)), _read, _sniff)
