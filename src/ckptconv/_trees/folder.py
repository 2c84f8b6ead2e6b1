"""A folder on disk, as a tree. This is the only walk over the file system."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from .._streaming.files import cannot_read
from .tree import Entry, Kind, Tree

Stamps = dict[str, list[int]]


class Folder(Tree):
    """Listed only as far as it is walked: a folder's entries by name, then its sub-folders'.

    Links to folders are never entered. One that cannot be listed is empty, or if `strict` an error.
    """

    def __init__(self, path: Path, strict: bool = False) -> None:
        self._path = path
        self._strict = strict

    def walk(self, enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        for parent, folders, names in os.walk(self._path, onerror=self._unlisted):
            above = Path(parent).relative_to(self._path)
            yield from (self._entry((above / name).as_posix()) for name in sorted(folders + names))
            folders[:] = sorted(f for f in folders if not enter or enter((above / f).as_posix()))

    def get(self, name: str) -> Entry | None:
        return self._entry(name) if os.path.lexists(self._path / name) else None

    def _entry(self, name: str) -> Entry:
        path = self._path / name
        kind = Kind.FILE if os.path.isfile(path) else Kind.OTHER
        if kind is Kind.OTHER and os.path.isdir(path):
            kind = Kind.FOLDER
        link = Path(os.path.realpath(path)) if os.path.islink(path) else None
        return Entry(name, kind, path, link=link)

    def _unlisted(self, error: OSError) -> None:
        if self._strict:
            raise cannot_read(Path(error.filename), error)


def names_in(folder: Path) -> list[str]:
    """Everything but the real folders, and Finder's own files."""
    entries = (e for e in Folder(folder).walk() if e.link or e.kind is not Kind.FOLDER)
    return [entry.name for entry in entries if not entry.is_finder_file]


def stamps(path: Path) -> Stamps:
    """The size and time of a file (named ""), or of each file in a folder."""
    result = {}
    names = sorted(names_in(path), key=Path) if os.path.isdir(path) else [""]
    for name in names:
        with suppress(OSError):
            if not os.path.isdir(path / name):
                status = (path / name).stat()
                result[name] = [status.st_size, status.st_mtime_ns]
    return result
