"""The streams that write tensors one after another, each in row-major order."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator

from .._checkpoint.tensors import Tensor
from .._streaming.blobs import Blob
from .._streaming.sections import SMALL, Gather, Run, Stream, is_row_major

_RUN_TENSORS = 256
_RUN_BYTES = 4 * SMALL


def plan_streams(tensors: Iterable[Tensor]) -> Iterator[Stream]:
    """Small neighbours in the source share a stream, as a model may have a million of them."""
    run: list[tuple[Tensor, int]] = []  # each with where it starts in the source's file
    end = 0
    for tensor in tensors:
        width, count = tensor.dtype.size, math.prod(tensor.shape)
        start = tensor.storage.blob.offset + tensor.offset * width
        may_share = _is_plain(tensor) and 0 < count * width <= SMALL
        if run and not (may_share and start == end and _fits(run, tensor, end)):
            yield _shared_stream(run, end)
            run = []
        if may_share:
            run.append((tensor, start))
            end = start + count * width
        else:
            tensor.streams = (_own_stream(tensor, count),)
            yield from tensor.streams
    if run:
        yield _shared_stream(run, end)


def is_in_order(tensor: Tensor) -> bool:
    return not (tensor.conj or tensor.neg) and is_row_major(tensor.shape, tensor.stride)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its bytes need neither rearranging nor a CRC check."""
    storage = tensor.storage
    return storage.blob.checksum is None and not storage.big_endian and is_in_order(tensor)


def _fits(run: list[tuple[Tensor, int]], tensor: Tensor, end: int) -> bool:
    first, start = run[0]
    return (
        first.storage.blob.source is tensor.storage.blob.source
        and first.dtype is tensor.dtype
        and first.target is tensor.target
        and len(run) < _RUN_TENSORS
        and end - start < _RUN_BYTES
    )


def _shared_stream(run: list[tuple[Tensor, int]], end: int) -> Run:
    first, start = run[0]
    data = Blob(first.storage.blob.source, start, end - start)
    streams = (Run(data, first.dtype, first.target, array("I", [at - start for _, at in run])),)
    for number, (tensor, _) in enumerate(run):
        tensor.streams, tensor.output_offset = streams, number
    return streams[0]


def _own_stream(tensor: Tensor, count: int) -> Stream:
    if count and not is_in_order(tensor):
        return Gather(tensor.view, tensor.target)
    storage, width = tensor.storage, tensor.dtype.size
    data = storage.blob.slice(tensor.offset * width, count * width)
    return Stream(data, tensor.dtype, tensor.target, storage.big_endian)
