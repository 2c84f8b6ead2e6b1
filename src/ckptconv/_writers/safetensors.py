"""Plans a safetensors file. The safetensors library checks its header once it is written."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from .._checkpoint.structure import values_of
from .._checkpoint.tensors import AnyTensor, Tensor
from .._errors import OptionError, ReadError, WriteError
from .._readers.json_file import object_or_empty
from .._readers.safetensors import METADATA, has_too_many_entries
from .._report import Snippet
from .._streaming.blobs import Blob
from .._streaming.in_place import WORTH_KEEPING, file_of
from .._streaming.sections import Data, Stream
from .._tables import limits
from .._tables.dtypes import FLOAT4
from .._tables.formats import SAFETENSORS
from .flat_streams import is_in_order, plan_streams
from .writer import Contents, Loading, OutputFile, Writer, call, quoted

_READ_WHOLE = 1 << 20  # a file this small is read whole, as safe_open would import numpy


def _plan(contents: Contents) -> list[OutputFile]:
    return [plan_file(values_of(contents.checkpoint.root), contents)]


def plan_file(tensors: dict[str, Tensor], contents: Contents) -> OutputFile:
    if METADATA in tensors:
        raise OptionError(
            "name-collision",
            f"safetensors reserves the name {METADATA}. Leave it out with --drop.",
        )
    return OutputFile(
        _as_it_is(tensors, contents) or _anew(tensors, contents),
        format=SAFETENSORS,
        check=_check_header,
        tensors={"data": list(tensors.values())},
        keys=list(tensors),
    )


def _anew(tensors: dict[str, Tensor], contents: Contents) -> list[Data]:
    """The widest dtypes come first, so that every tensor is aligned."""
    header: dict[str, object] = {METADATA: {"format": "pt", **contents.checkpoint.metadata}}
    header |= dict.fromkeys(tensors)  # its entries keep the order of the names
    in_order, at = sorted(tensors.items(), key=lambda item: -item[1].target.size), 0
    for name, tensor in in_order:
        header[name], at = _entry(tensor, at)
    streams = plan_streams(tensor for _, tensor in in_order)
    return [contents.files.kept(_encoded(header)), *streams]


def _as_it_is(tensors: dict[str, Tensor], contents: Contents) -> list[Data]:
    """The file that they came from, if its header says just what a new one would have to."""
    if not tensors or not all(map(_is_whole_and_uncast, tensors.values())):
        return []
    blobs = [tensor.storage.blob for tensor in tensors.values()]
    source, start = blobs[0].source, min(blob.offset for blob in blobs)
    size = sum(blob.size for blob in blobs)
    if size < WORTH_KEEPING or not file_of(blobs[0]) or any(b.source is not source for b in blobs):
        return []
    header = _header_before(Blob(source, 0, start))
    metadata = header.pop(METADATA, None) or {}
    wanted = {name: _entry(t, t.storage.blob.offset - start)[0] for name, t in tensors.items()}
    is_same = header == wanted and metadata.items() <= contents.checkpoint.metadata.items()
    return [Stream(Blob(source, 0, start)), Stream(Blob(source, start, size))] if is_same else []


def _header_before(data: Blob) -> dict[str, Any]:
    """Empty unless those bytes are a header, and no more."""
    is_header = data.size == 8 + int.from_bytes(data.read(0, 8), "little")
    return object_or_empty(data.after(8)) if is_header else {}


def _is_whole_and_uncast(tensor: Tensor) -> bool:
    return tensor.target is tensor.dtype and not tensor.offset and is_in_order(tensor)


def _entry(tensor: Tensor, start: int) -> tuple[dict[str, object], int]:
    """The tensor's entry in the header, and where its data ends."""
    shape, dtype = tensor.shape, tensor.target
    end = start + math.prod(shape) * dtype.size
    if dtype is FLOAT4:  # torch counts the pairs
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    return {"dtype": dtype.safetensors, "shape": [*shape], "data_offsets": [start, end]}, end


def _encoded(header: dict[str, object]) -> bytes:
    try:
        encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
        text = encoder.encode(header).encode()
    except UnicodeError:
        raise ReadError(
            "unsupported", "A tensor's name is not valid Unicode. Write a .pt file instead."
        ) from None
    text += b" " * (-len(text) % 8)
    if 8 + len(text) > limits.HEADER_BYTES or has_too_many_entries(text):
        raise limits.unreadable(f"its header would list {len(header) - 1:,} tensors")
    return len(text).to_bytes(8, "little") + text


def _check_header(path: Path) -> None:
    from safetensors import SafetensorError, deserialize, safe_open

    try:
        if path.stat().st_size <= _READ_WHOLE:
            deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        else:
            with safe_open(str(path), "numpy"):
                pass
    except SafetensorError as error:
        raise WriteError(
            "verify-failed", f"safetensors rejects the output ({error}). Write a .pt file instead."
        ) from None


def _cannot_hold(tensor: AnyTensor) -> bool:
    return type(tensor) is not Tensor or tensor.dtype.safetensors is None


def load_call(file: str, loading: Loading) -> str:
    return call("safetensors.torch.load_file", file, device=loading.device)


def _snippet(loading: Loading) -> Snippet:
    return Snippet(("import safetensors.torch", load_call(quoted(loading.path), loading)))


WRITER = Writer(
    SAFETENSORS,
    _plan,
    _snippet,
    flag="safetensors",
    suffix=".safetensors",
    holds_only_weights=True,
    cannot_hold=_cannot_hold,
)
