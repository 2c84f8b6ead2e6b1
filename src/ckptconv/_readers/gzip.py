"""A checkpoint, or an archive, inside gzip."""

from __future__ import annotations

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model
from .._streaming.files import Files
from .._streaming.inflate import GZIP_MAGIC, gunzip, gunzip_head
from .._tables.formats import SAFETENSORS, Format
from .._trees.source import Input
from . import archive, safetensors, tar
from .reader import Reader

_SNIFFED_BYTES = 1 << 14


def _read(found: Input, context: Context) -> Checkpoint | Model:
    unpack = found.gunzipped.take if found.gunzipped else gunzip
    inner = Input.of(unpack(found.blob, context.files), found.name)
    if context.wanted.whole is False or not tar.READER.matches(inner):
        return archive.unwrapped(inner.blob, "gzip", context)
    result = tar.READER.read(inner, context)
    if isinstance(result, Checkpoint):
        result.wrapping.insert(0, "gzip")
    elif result.packing is not None:
        result.packing = result.packing._replace(is_gzipped=True)
    return result


def _sniff(found: Input, files: Files) -> Format | None:
    start = Input(head=gunzip_head(found.blob.read(0, _SNIFFED_BYTES)))
    if tar.READER.matches(start) and found.gunzipped:  # a tar lists its members only as it goes
        return tar.sniff(Input.of(found.gunzipped.keep(found.blob)), files)
    return SAFETENSORS if safetensors.READER.matches(start) else None


READER = Reader(lambda found: found.head.startswith(GZIP_MAGIC), _read, _sniff)
