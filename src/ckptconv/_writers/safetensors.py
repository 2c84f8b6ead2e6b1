"""Plans a safetensors file. The safetensors library checks its header once it is written."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from .._checkpoint.structure import values_of
from .._checkpoint.tensors import AnyTensor, Tensor
from .._errors import OptionError, ReadError, WriteError
from .._readers.safetensors import METADATA, complaint
from .._report import Snippet
from .._streaming.sections import Gather, Section, Stream
from .._tables.dtypes import FLOAT4
from .._tables.formats import SAFETENSORS
from .writer import Contents, Loading, OutputFile, Writer, call, quoted


def _plan(contents: Contents) -> list[OutputFile]:
    return [plan_file(values_of(contents.checkpoint.root), contents.checkpoint.metadata)]


def _stream(tensor: Tensor) -> Stream:
    step, dense = 1, not (tensor.conj or tensor.neg)
    for size, stride in zip(tensor.shape[::-1], tensor.stride[::-1], strict=False):
        dense = dense and (size == 1 or stride == step)
        step *= size
    if step and not dense:
        return Gather(tensor.view, tensor.target)
    storage, width = tensor.storage, tensor.dtype.size
    blob = storage.blob.slice(tensor.offset * width, step * width)
    return Stream(blob, tensor.dtype, tensor.target, storage.big_endian)


def plan_file(tensors: dict[str, Tensor], metadata: dict[str, str]) -> OutputFile:
    """The widest dtypes come first, so that every tensor is aligned."""
    if METADATA in tensors:
        raise OptionError(
            "name-collision",
            f"safetensors reserves the name {METADATA}. Leave it out with --drop.",
        )
    header: dict[str, Any] = {METADATA: {"format": "pt", **metadata}, **dict.fromkeys(tensors)}
    sections: list[Section] = []
    at = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].target.size):
        stream, shape = _stream(tensor), tensor.shape
        tensor.streams = [stream]
        if tensor.target is FLOAT4:
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        span = at, at + stream.size
        header[name] = {"dtype": tensor.target.safetensors, "shape": shape, "data_offsets": span}
        sections.append(stream)
        at += stream.size
    try:
        text = json.dumps(
            header, ensure_ascii=False, check_circular=False, separators=(",", ":")
        ).encode()
    except UnicodeError:
        raise ReadError(
            "unsupported", "A tensor's name is not valid Unicode. Write a .pt file instead."
        ) from None
    text += b" " * (-len(text) % 8)
    return OutputFile(
        [len(text).to_bytes(8, "little") + text, *sections],
        format=SAFETENSORS,
        check=_check_header,
        tensors={"data": list(tensors.values())},
        keys=list(tensors),
    )


def _check_header(path: Path) -> None:
    if (problem := complaint(path)) is not None:
        raise WriteError(
            "verify-failed",
            f"safetensors rejects the output ({problem}). Write a .pt file instead.",
        )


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
