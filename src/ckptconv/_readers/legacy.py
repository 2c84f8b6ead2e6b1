"""Reads `torch.save` streams from before 1.6, and plain pickles.

A stream is five pickles (magic, version, system, object, storage keys), then each storage as an
element count and its bytes, always little-endian.
"""

from __future__ import annotations

from pickle import PROTO

from .._checkpoint.checkpoint import CPU_IS_MEANT, TRAILING_BYTES, Checkpoint
from .._checkpoint.dialect import Context, TorchDialect
from .._errors import ReadError, damaged, truncated
from .._pickles.emitter import POP, text
from .._pickles.nodes import Node, Pickle, Tuple, text_of
from .._streaming.blobs import NO_DATA, Blob
from .._streaming.inflate import GZIP_MAGIC
from .._tables.formats import LEGACY, PICKLE, Format
from .._trees import zip
from .._trees.source import Input
from . import foreign
from .reader import Reader
from .storage_ids import StorageTable, as_tuple, key_of, window

MAGIC = 0x1950A86A20F9469CFC6C
VERSION = 1001
_MAGIC_AS_TEXT = b"L%d" % MAGIC  # below protocol 2
_COUNT_BYTES = 8
CPU_MARK = text(CPU_IS_MEANT) + POP  # a plain pickle has no members, so this follows its protocol


def _read(found: Input, context: Context) -> Checkpoint:
    head = found.head
    if zip.MAGIC.startswith(head) or GZIP_MAGIC.startswith(head):
        raise truncated("in its first bytes")
    if head.startswith(PROTO) or b"torch" in head:
        found.blob.fetch("it is in an old format with no table of contents")
    try:
        return _read_pickles(found.blob, context)
    except ReadError as error:
        if error.code in ("limit", "not-a-checkpoint", "source-changed", "network"):
            raise
        if foreign.is_joblib(found.blob):
            raise foreign.refusal("joblib") from None
        # Below protocol 2 a pickle has no signature, so any text can start like one.
        if head.startswith((PROTO, _MAGIC_AS_TEXT[:9])) or b"ctorch" in head:
            raise
        raise foreign.unrecognised(head) from None


def _read_pickles(blob: Blob, context: Context) -> Checkpoint:
    plain = TorchDialect(context)
    first = plain.read(blob)
    if type(first.root) is not int or first.root != MAGIC:
        return _plain_pickle(blob, first)

    version = plain.read(blob, first.end)
    if type(version.root) is not int or version.root != VERSION:
        raise damaged("its format version is not one that torch wrote")
    system = plain.read(blob, version.end)
    table = StorageTable()
    pickle = TorchDialect(context, lambda node: _resolve(node, table)).read(blob, system.end)
    keys = plain.read(blob, pickle.end)
    pickle.names |= first.names | version.names | system.names | keys.names
    if type(keys.root) is not list:
        raise damaged("its list of storages is not valid")

    end = _place_storages(blob, keys, table)
    checkpoint = Checkpoint(LEGACY, {"data": pickle})
    if not blob.after(end).is_padding():
        checkpoint.remarks.append(TRAILING_BYTES)
    return checkpoint


def _plain_pickle(blob: Blob, pickle: Pickle) -> Checkpoint:
    foreign.refuse_pickle(pickle.names)
    if not blob.after(pickle.end).is_padding():
        raise ReadError(
            "unsupported",
            "More data follows the pickle, as when several objects are dumped into one file. "
            "ckptconv would lose it. Save each object to a file of its own.",
        )
    is_marked = blob.read(2, len(CPU_MARK)) == CPU_MARK
    return Checkpoint(PICKLE, {"data": pickle}, {CPU_IS_MEANT: NO_DATA} if is_marked else {})


def _place_storages(blob: Blob, keys: Pickle, table: StorageTable) -> int:
    """Give each storage its bytes, which follow the list of keys. Returns where they end."""
    at, waiting = keys.end, table.storages
    for key in map(key_of, keys.root):
        storage = waiting.pop(key, None)
        if storage is None:
            raise damaged(f"the storage {key} is listed twice, or is never used")
        start = at + _COUNT_BYTES
        if start + storage.size > blob.size:
            raise truncated("inside its tensor data")
        elements = int.from_bytes(blob.read(at, _COUNT_BYTES), "little")
        if elements * storage.dtype.size != storage.size:
            raise damaged(f"the storage {key} is not the size that its tensors expect")
        storage.blob = blob.slice(start, storage.size)
        at = start + storage.size
    if waiting:
        raise damaged(f"the storage {next(iter(waiting))} is missing")
    return at


def _resolve(identifier: Node, table: StorageTable) -> Node:
    identifier = as_tuple(identifier)
    if type(identifier) is not Tuple or len(identifier) not in (4, 6):
        raise damaged("its pickle has a persistent id that is not one of torch's")
    if text_of(identifier[0]) == "module":  # a class with its source code; zip files omit that
        return identifier[1]
    storage, view = table(Tuple(identifier[:5])), identifier[-1]
    if view is None:
        return storage
    if type(view) is not Tuple or len(view) != 3:
        raise damaged("a storage view is not valid")
    return window(storage, view[1], view[2])


def _sniff(found: Input, _: object) -> Format:
    spellings = (MAGIC.to_bytes(10, "little"), _MAGIC_AS_TEXT)
    return LEGACY if any(spelling in found.head[:32] for spelling in spellings) else PICKLE


READER = Reader(lambda _: True, _read, _sniff)
