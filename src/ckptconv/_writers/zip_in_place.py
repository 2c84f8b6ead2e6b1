"""Lays a zip archive out around the data that can stay where its source has it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .._streaming.blobs import Blob
from .._streaming.files import DiskFile
from .._streaming.in_place import WORTH_KEEPING, file_of, is_copy, main_file
from .._streaming.sections import Data, Stream, size_of
from .._trees.zip import MAGIC
from .zip_records import ALIGNMENT, HAS_DESCRIPTOR, LOCAL, Entry, TorchEntry

Member: TypeAlias = tuple[str, Sequence[Data]]
ROOT = "archive/"
_PLAIN_ROOT = re.compile(r"(?!\.\.?/|.:/)[^/\\\0-\x1f\ufffd]+/")  # safe to unzip, and valid UTF-8
_MOST_PADDING = 4096  # in a header. Any more room is a gap before it


def one_after_another(
    members: Iterable[Member], kind: type[Entry], root: str, at: int
) -> list[Entry]:
    entries = []
    for name, data in members:
        entries.append(kind(root + name, data, at))
        at = entries[-1].end
    return entries


def in_place(members: Sequence[Member], size: int) -> list[Entry]:
    """In the order of their offsets. Empty unless over half of the archive's `size` stays."""
    long = [data for _, data in members if _is_unchanged(data) and size_of(data) >= WORTH_KEEPING]
    file = main_file((stream for data in long for stream in data if is_copy(stream)), size)
    if file is None or file.read(0, len(MAGIC)) != MAGIC:
        return []
    layout, last = _Layout(file), max(_home(data, file) for data in long)
    for member in sorted(members, key=lambda member: _home(member[1], file)):
        home = _home(member[1], file)
        layout.add(member, home if home <= last and _is_unchanged(member[1]) else 0)
    return layout.finished() if 2 * layout.kept > size else []


def _is_unchanged(data: Sequence[Data]) -> bool:
    """Whether it is one range of its source, as it is."""
    before: Blob | None = None
    for section in data:
        if not is_copy(section):
            return False
        blob = section.blob
        if before and (before.source, before.offset + before.size) != (blob.source, blob.offset):
            return False
        before = blob
    return True


def _home(data: Sequence[Data], file: DiskFile) -> int:
    """Where it starts in that file. What is new, such as the pickle, belongs at the front."""
    first = data[0] if size_of(data) else None
    return first.blob.offset if isinstance(first, Stream) and file_of(first.blob) is file else 0


class _Layout:
    """A member that changes goes into the gap that it came from or, if too long, to the end.

    Headers follow the file's first, in their folder's name and their style.
    """

    def __init__(self, file: DiskFile) -> None:
        _, _, flags, *_, name_size, _ = LOCAL.unpack(file.read(0, LOCAL.size))
        root = _PLAIN_ROOT.match(file.read(LOCAL.size, name_size).decode(errors="replace"))
        self._root = root[0] if root else ROOT
        self._kind = TorchEntry if flags & HAS_DESCRIPTOR else Entry
        self._entries: list[Entry] = []
        self._waiting: list[Member] = []
        self._outgrown: list[Member] = []
        self.kept = 0  # bytes that stay in place

    @property
    def _end(self) -> int:
        return self._entries[-1].end if self._entries else 0

    def _entry(self, member: Member, offset: int, start: int = 0) -> Entry:
        return self._kind(self._root + member[0], member[1], offset, start)

    def add(self, member: Member, home: int) -> None:
        """`home` is where its data should stay, or 0."""
        if not home or home % ALIGNMENT or self._entry(member, self._end).start > home:
            self._waiting.append(member)
            return
        for other in self._waiting:
            entry = self._entry(other, self._end)
            if self._entry(member, entry.end).start <= home:
                self._entries.append(entry)
            else:
                self._outgrown.append(other)
        self._waiting.clear()
        room = home - self._entry(member, self._end).start
        gap = room - ALIGNMENT if room > _MOST_PADDING else 0  # a later header may be longer
        self._entries.append(self._entry(member, self._end + gap, home))
        self.kept += self._entries[-1].length

    def finished(self) -> list[Entry]:
        rest = [*self._waiting, *self._outgrown]
        return self._entries + one_after_another(rest, self._kind, self._root, self._end)
