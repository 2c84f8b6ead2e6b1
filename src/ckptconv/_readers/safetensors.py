"""Reads safetensors files. The safetensors library checks every header."""

from __future__ import annotations

import json
import operator
from typing import Any

from .._checkpoint.checkpoint import TRAILING_BYTES, Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.tensors import Storage, Tensor
from .._errors import damaged, truncated, unsupported
from .._pickles.nodes import Dict, Pickle
from .._streaming.blobs import Blob
from .._streaming.sections import row_major
from .._tables import limits
from .._tables.dtypes import BY_SAFETENSORS, FLOAT4
from .._tables.formats import SAFETENSORS
from .._trees.source import Input
from .reader import Reader

METADATA = "__metadata__"
_STRAY_BYTES = 256  # too few for any file of torch.save that holds a tensor


def _matches(found: Input) -> bool:
    """The header's length, in eight bytes of which the high four are zero, and then JSON."""
    head = found.head
    return head[4:8] == bytes(4) and any(head[:4]) and head[8:].lstrip()[:1] in (b"{", b"")


def _check_header(header: bytes) -> None:
    from safetensors import SafetensorError, deserialize

    try:
        deserialize(header)  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        if not str(error).endswith("not fully covered"):  # its last check, which we have made
            raise damaged(f"safetensors rejects its header ({error})") from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise damaged("its header names a tensor twice")
    return result


def has_too_many_entries(header: bytes) -> bool:
    """A tensor has three containers, and a comma for each dimension and four more."""
    most = limits.HEADER_TENSORS + 10
    if len(header) <= 3 * most:
        return False
    return header.count(b"[") + header.count(b"{") > 3 * most or header.count(b",") > 8 * most


def _read_header(blob: Blob) -> tuple[dict[str, Any], int, int]:
    """The header, and where the tensors' data starts and ends."""
    start = 8 + int.from_bytes(blob.read(0, 8), "little")
    if start > blob.size:
        raise truncated("inside its safetensors header")
    if start > limits.HEADER_BYTES:
        raise limits.exceeded(f"its header is over {limits.HEADER_BYTES // limits.MIB} MiB")
    raw = blob.read(0, start)
    if has_too_many_entries(raw):
        raise limits.exceeded("its header has too many entries")
    try:
        header = json.loads(raw[8:], object_pairs_hook=_no_repeats)
        ends = (entry["data_offsets"][1] for name, entry in header.items() if name != METADATA)
        end = start + operator.index(max(ends, default=0))
        if end > blob.size:
            raise truncated("inside its tensor data")
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damaged("its safetensors header is not valid") from None
    _check_header(raw)
    return header, start, end


def _first_of_its_kind(name: str, entry: dict[str, Any]) -> Tensor:
    """The library has checked that every tensor's size follows from its dtype and shape."""
    dtype, shape = BY_SAFETENSORS.get(entry["dtype"]), entry["shape"]
    if dtype is None or (dtype is FLOAT4 and shape[-1] % 2):
        raise unsupported(f"torch has no dtype for the {entry['dtype']} tensor {name}")
    if len(shape) > limits.DIMENSIONS:
        raise limits.exceeded(f"a tensor has more than {limits.DIMENSIONS} dimensions")
    if dtype is FLOAT4:
        shape[-1] //= 2  # torch counts the pairs
    first, last = entry["data_offsets"]
    return Tensor(Storage(dtype, last - first, "cpu"), 0, shape, row_major(shape))


def _tensors(header: dict[str, Any], data: Blob) -> Dict:
    """A large model has few kinds of tensor, and each kind is checked once."""
    root, firsts = Dict(), dict[tuple[object, ...], Tensor]()
    for name, entry in header.items():
        if type(entry["dtype"]) is not str:  # the library takes {"F32": null} as well
            raise damaged("its safetensors header is not valid")
        kind = entry["dtype"], *entry["shape"]
        if (first := firsts.get(kind)) is None:
            first = firsts[kind] = _first_of_its_kind(name, entry)
        own = data.slice(entry["data_offsets"][0], first.storage.size)
        root += name, first.alike(Storage(first.dtype, own.size, "cpu", own))
    return root


def read(found: Input, context: Context) -> Checkpoint:
    blob = found.blob
    header, start, end = _read_header(blob)
    metadata = header.pop(METADATA, None) or {}
    context.budget.spend(steps=len(header))
    root = _tensors(header, blob.after(start))
    checkpoint = Checkpoint(SAFETENSORS, {"data": Pickle(root)}, metadata=metadata)
    if end < blob.size:  # the library rejects such a file, so no program can be using a few bytes
        checkpoint.wrapping.append("safetensors with trailing bytes")
        if _may_be_a_checkpoint(blob.after(end)):
            checkpoint.remarks.append(TRAILING_BYTES)
    return checkpoint


def _may_be_a_checkpoint(rest: Blob) -> bool:
    return (rest.size > _STRAY_BYTES and not rest.is_padding()) or rest.contains(b"data_offsets")


READER = Reader(_matches, read, sniff=lambda *_: SAFETENSORS)
