"""Plans a safetensors file. The safetensors library checks its header once it is written."""

from __future__ import annotations

import functools
import json
import math
from array import array
from json.encoder import encode_basestring
from pathlib import Path

from .._checkpoint.structure import values_of
from .._checkpoint.tensors import AnyTensor, Tensor
from .._errors import OptionError, ReadError, WriteError
from .._readers.safetensors import METADATA, has_too_many_entries
from .._report import Snippet
from .._streaming.blobs import NO_DATA
from .._streaming.sections import SMALL, Gather, Run, Section, Stream
from .._tables import limits
from .._tables.dtypes import FLOAT4, DType
from .._tables.formats import SAFETENSORS
from .writer import Contents, Loading, OutputFile, Writer, call, quoted

_READ_WHOLE = 1 << 20  # up to here, that is quicker than safe_open, which imports numpy
_json = functools.partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


def _plan(contents: Contents) -> list[OutputFile]:
    return [plan_file(values_of(contents.checkpoint.root), contents)]


@functools.lru_cache(1024)
def _dense_count(shape: tuple[int, ...], stride: tuple[int, ...]) -> int | None:
    """Its number of elements, if they lie in row-major order with no gaps."""
    step, dense = 1, True
    for size, own in zip(shape[::-1], stride[::-1], strict=False):
        dense = dense and (size == 1 or own == step)
        step *= size
    return step if dense or not step else None


class _Layout:
    """Gives tensors their streams. Small neighbours in the source share one."""

    def __init__(self) -> None:
        self.sections: list[Section] = []
        self._waiting: list[Tensor] = []
        self._starts = array("I")
        self._blob = NO_DATA  # that of those waiting

    def add(self, tensor: Tensor) -> None:
        count, storage = _dense_count(tensor.shape, tensor.stride), tensor.storage
        if count is None or (count and (tensor.conj or tensor.neg)):
            self._add_alone(tensor, Gather(tensor.view, tensor.target))
            return
        whole, blob, width = storage.blob, self._blob, tensor.dtype.size
        start, size = tensor.offset * width, count * width
        if storage.big_endian or whole.checksum is not None or not 0 < size <= SMALL:
            own = whole.slice(start, size)
            self._add_alone(tensor, Stream(own, tensor.dtype, tensor.target, storage.big_endian))
            return
        waiting = self._waiting
        is_next = whole.source is blob.source and whole.offset + start == blob.offset + blob.size
        last = waiting[-1] if waiting else None
        is_alike = last and last.dtype is tensor.dtype and last.target is tensor.target
        if not (is_next and is_alike and len(waiting) < 256 and blob.size < 4 * SMALL):
            self.finish()
            blob = self._blob = whole.slice(start, 0)
        self._waiting.append(tensor)
        self._starts.append(blob.size)
        blob.size += size

    def _add_alone(self, tensor: Tensor, stream: Stream) -> None:
        self.finish()
        self.sections.append(stream)
        tensor.streams = (stream,)

    def finish(self) -> None:
        if not (waiting := self._waiting):
            return
        kinds = self._blob, waiting[0].dtype, waiting[0].target
        streams = (Run(*kinds, self._starts) if len(waiting) > 1 else Stream(*kinds),)
        for number, tensor in enumerate(waiting):
            tensor.streams, tensor.output_offset = streams, number
        self.sections += streams
        self._waiting, self._starts = [], array("I")


@functools.lru_cache(1024)
def _described(dtype: DType, shape: tuple[int, ...]) -> tuple[str, int]:
    """A tensor's entry in the header up to its offsets, and its size."""
    size = math.prod(shape) * dtype.size
    if dtype is FLOAT4:
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    return _json({"dtype": dtype.safetensors, "shape": shape})[:-1] + ',"data_offsets":', size


def plan_file(tensors: dict[str, Tensor], contents: Contents) -> OutputFile:
    """The widest dtypes come first, so that every tensor is aligned."""
    if METADATA in tensors:
        raise OptionError(
            "name-collision",
            f"safetensors reserves the name {METADATA}. Leave it out with --drop.",
        )
    metadata = _json({METADATA: {"format": "pt", **contents.checkpoint.metadata}})[1:-1]
    entries, layout, at = dict.fromkeys(tensors, ""), _Layout(), 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].target.size):
        described, size = _described(tensor.target, tensor.shape)
        entries[name] = f"{encode_basestring(name)}:{described}[{at},{at + size}]}}"
        layout.add(tensor)
        at += size
    layout.finish()
    return OutputFile(
        [*contents.files.kept([_header([metadata, *entries.values()])]), *layout.sections],
        format=SAFETENSORS,
        check=_check_header,
        tensors={"data": list(tensors.values())},
        keys=list(tensors),
    )


def _header(entries: list[str]) -> bytes:
    try:
        text = f"{{{','.join(entries)}}}".encode()
    except UnicodeError:
        raise ReadError(
            "unsupported", "A tensor's name is not valid Unicode. Write a .pt file instead."
        ) from None
    text += b" " * (-len(text) % 8)
    if 8 + len(text) > limits.HEADER_BYTES or has_too_many_entries(text):
        raise limits.unreadable(f"its header would list {len(entries) - 1:,} tensors")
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
