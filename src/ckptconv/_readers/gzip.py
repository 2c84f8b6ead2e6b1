"""A checkpoint, or an archive, inside gzip."""

from __future__ import annotations

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._streaming.files import Files
from .._streaming.inflate import GZIP_MAGIC, gunzip, gunzip_head
from .._tables.formats import SAFETENSORS, Format
from .._trees.source import Input
from . import archive, safetensors
from .reader import Reader


def _read(found: Input, context: Context) -> Checkpoint:
    return archive.unwrapped(gunzip(found.blob, context.files), "gzip", context)


def _sniff(found: Input, _: Files) -> Format | None:
    return SAFETENSORS if safetensors.READER.matches(Input(head=gunzip_head(found.head))) else None


READER = Reader(lambda found: found.head.startswith(GZIP_MAGIC), _read, _sniff)
