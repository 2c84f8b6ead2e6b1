"""Named blobs, wherever they are kept."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path, PurePosixPath
from typing import Any

from .._streaming.blobs import Blob
from .._streaming.files import Files


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    OTHER = auto()  # a link in an archive, a broken link, a pipe or a device


@dataclass(slots=True)
class Entry:
    name: str  # from the top of the tree, with "/" between folders, as an archive spells it
    kind: Kind
    content: Blob | Path | None = None  # a file on disk is opened only when it is wanted
    header: Any = None  # the archive's own record of it, for packing it again
    link: Path | None = None  # where it leads, if it is a link on disk. `kind` is that of the end

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def is_finder_file(self) -> bool:
        """What Finder adds to a folder on opening it, or on a drive that is not Apple's."""
        return self.base_name == ".DS_Store" or self.base_name.startswith("._")

    @property
    def is_litter(self) -> bool:
        """What Finder adds to an archive."""
        name = self.name
        if "_" not in name:
            return False
        return name.startswith(("__MACOSX/", "._")) or name.endswith(".DS_Store") or "/._" in name

    def open(self, files: Files) -> Blob:
        assert self.content is not None
        return self.content if isinstance(self.content, Blob) else files.open(self.content)


class Tree:
    """Every entry in its own order, with folders, links and litter."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._named: dict[str, Entry] = {}

    def walk(self, enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        """`enter` is given the name of a folder, and says whether to go into it."""
        if enter is None:
            yield from self._entries
        else:
            yield from (e for e in self._entries if all(map(enter, _folders_above(e.name))))

    def top(self) -> list[Entry]:
        return list(self.walk(enter=lambda _: False))

    def get(self, name: str) -> Entry | None:
        self._named = self._named or {entry.name: entry for entry in reversed(self._entries)}
        return self._named.get(name)

    def has_file(self, name: str) -> bool:
        return (entry := self.get(name)) is not None and entry.kind is Kind.FILE


def _folders_above(name: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(name).parents if folder.name]
