"""Finds the parts of an output that its source has already, at the same offsets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from .blobs import Blob, FarSource
from .files import DiskFile
from .sections import Section, Stream, size_of

WORTH_KEEPING = 1 << 14  # a disk shares only whole blocks, so a shorter stream is written anyway


class Kept(NamedTuple):
    """What a clone of `file` has already."""

    file: DiskFile
    streams: frozenset[Stream]  # the long ones that lie in place

    def has(self, offset: int, data: bytes | memoryview) -> bool:
        is_inside = offset + len(data) <= self.file.status.st_size
        return is_inside and self.file.read(offset, len(data)) == bytes(data)


def file_of(blob: Blob) -> DiskFile | None:
    """The file on this machine that has the blob's very bytes, at the blob's offset."""
    source = blob.source.downloaded if isinstance(blob.source, FarSource) else blob.source
    return source if isinstance(source, DiskFile) else None


def is_copy(section: Section) -> TypeGuard[Stream]:
    return type(section) is Stream and section.source is section.target and not section.big_endian


def main_file(streams: Iterable[Stream], size: int) -> DiskFile | None:
    """The one from which they copy over half of `size` bytes."""
    copied = Counter[DiskFile | None]()
    for stream in streams:
        copied[file_of(stream.blob)] += stream.size
    return next((file for file, own in copied.items() if 2 * own > size), None)


def kept_of(sections: Sequence[Section]) -> Kept | None:
    """None unless most of the output lies in place."""
    streams = list(_at_their_offsets(sections))
    if not streams or (file := main_file(streams, size_of(sections))) is None:
        return None
    return Kept(file, frozenset(stream for stream in streams if file_of(stream.blob) is file))


def _at_their_offsets(sections: Sequence[Section]) -> Iterator[Stream]:
    offset = 0
    for section in sections:
        size = len(section)
        if size >= WORTH_KEEPING and is_copy(section) and section.blob.offset == offset:
            yield section
        offset += size
