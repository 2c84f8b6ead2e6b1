"""Plans the output's storages from the tensors that survive.

Normally a storage is written whole, so offsets, strides and ties need no change. It is cut up
only when its views go to different dtypes, or to leave out what no tensor spans any more.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable

from .._checkpoint.tensors import OutputStorage, Storage, Tensor
from .._streaming.sections import Stream
from .._tables.dtypes import DType

_MEASURED_APART = 64  # with more overlapping views than this, each reports the error of them all


def by_storage(tensors: Iterable[object]) -> dict[Storage, list[Tensor]]:
    found: dict[Storage, list[Tensor]] = {}
    for tensor in tensors:
        if type(tensor) is Tensor:
            found.setdefault(tensor.storage, []).append(tensor)
    return found


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor.offset * tensor.dtype.size, tensor.end * tensor.dtype.size


def overlapping(views: list[Tensor], unit: int = 1) -> list[tuple[int, int, list[Tensor]]]:
    """The byte ranges that non-empty views cover, aligned to `unit`, with the views in each."""
    clusters: list[tuple[int, int, list[Tensor]]] = []
    for view in sorted((v for v in views if v.end > v.offset), key=_span):
        start, end = _span(view)
        start, end = start - start % unit, min(end + -end % unit, view.storage.size)
        if clusters and start < clusters[-1][1]:
            start, last, members = clusters.pop()
            members.append(view)
            clusters.append((start, max(end, last), members))
        else:
            clusters.append((start, end, [view]))
    return clusters


def plan_storages(tensors: Iterable[object], shrink: bool) -> None:
    for storage, views in by_storage(tensors).items():
        first = views[0]
        if len(views) == 1 and not first.offset and first.end * first.dtype.size == storage.size:
            first.streams = [Stream(storage.blob, first.dtype, first.target, storage.big_endian)]
            first.output_storage, first.output_offset = _storage(views, list(first.streams)), 0
            first.output_storage.shared = first is storage.whole
            continue
        groups: dict[tuple[DType, DType] | None, list[Tensor]] = {}
        for view in views:
            cast = None if view.dtype is view.target else (view.dtype, view.target)
            groups.setdefault(cast, []).append(view)
        for group in groups.values():
            _plan_group(storage, group, shrink or len(groups) > 1)


def _storage(views: list[Tensor], streams: list[Stream]) -> OutputStorage:
    first = views[0]
    location = first.device
    if location != "cpu" and any(view.device == "cpu" for view in views):
        location = "cpu"
    if first.dtype is not first.target:
        return OutputStorage(first.target, False, location, streams)
    dtype = first.storage.dtype
    return OutputStorage(dtype, first.storage.untyped or dtype.storage is None, location, streams)


def _plan_group(storage: Storage, views: list[Tensor], shrink: bool) -> None:
    """`views` share a cast, or have none."""
    source, target = views[0].dtype, views[0].target
    if any(view.dtype is not source for view in views):
        source = target = storage.dtype
    unit = max(storage.dtype.size, *(view.dtype.size for view in views))
    planned = _storage(views, [])

    def add(start: int, end: int) -> None:
        if source is not target:
            end -= (end - start) % source.size
        if start < end:
            blob = storage.blob.slice(start, end - start)
            planned.streams.append(Stream(blob, source, target, storage.big_endian))

    for view in views:
        view.output_storage, view.output_offset = planned, 0 if shrink else view.offset
    done = left_out = 0
    for start, end, members in overlapping(views, unit):
        if shrink:
            left_out += start - done
        else:
            add(done, start)
        cuts = {start, end}
        if source is not target and len(members) <= _MEASURED_APART:
            cuts.update(edge for view in members for edge in _span(view))
        edges, first = sorted(cuts), len(planned.streams)
        for low, high in itertools.pairwise(edges):
            add(low, high)
        for view in members:
            low, high = _span(view)
            low, high = bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high)
            view.streams = planned.streams[first + low : first + high]
            view.output_offset = view.offset - left_out // view.dtype.size
        done = end
    if not shrink:
        add(done, storage.size)
