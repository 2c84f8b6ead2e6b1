"""Plans a zip archive: where each member goes.

If most of the data needs no change, it keeps its source's offsets, so that a clone of the source
has it already. The choice depends on the content alone, so every disk gets the same bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._streaming.blobs import Blob
from .._streaming.sections import Section, Stream
from .._tables import limits
from .zip_in_place import ROOT, Member, in_place, one_after_another
from .zip_records import Directory, Entry

_MOST_GROWTH = 1.05  # through gaps, against an archive that has none


def plan_zip(members: Sequence[Member]) -> list[Section]:
    entries = one_after_another(members, Entry, ROOT, 0)
    kept = in_place(members, entries[-1].end)
    if kept and kept[-1].end <= _MOST_GROWTH * entries[-1].end:
        entries = kept
    directory = Directory(entries)
    if len(entries) > limits.ZIP_MEMBERS or directory.size > limits.DIRECTORY_BYTES - limits.MIB:
        raise limits.unreadable(f"its archive would have {len(entries):,} members")
    sections: list[Section] = []
    at = 0
    for entry in entries:
        if entry.offset > at:
            sections.append(Stream(Blob.zeros(entry.offset - at)))
        sections += entry.sections()
        at = entry.end
    return [*sections, directory, directory.end_records(at)]
