"""Keeps outputs off their sources."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from .._errors import WriteError, bad_option
from .._trees.source import Source
from .destination import Destination


def place(path: Path) -> Path:
    """A path as a Mac would compare it: links followed, case and accents folded."""
    import unicodedata

    return Path(unicodedata.normalize("NFC", os.path.realpath(path)).casefold())


class ProtectedSources:
    """The files and folders that nothing may be written over or into."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._places: dict[Path, Path] = {}
        self._folders: dict[Path, Path] = {}
        self._inodes: dict[tuple[int, int], Path] = {}
        for source in (source for source in sources if source.is_local):
            self._add_place(source.whole, source.path)
            # In a batch, another source's output may be written before this one is opened.
            for file in source.own_files():
                self.add_file(file)

    def _add_place(self, path: Path, source: Path) -> None:
        where = place(path)
        self._places[where] = source
        self._folders |= dict.fromkeys(where.parents, source)

    def add_file(self, path: Path) -> None:
        if os.path.islink(path):  # replacing the folder that it leads into would change it too
            self._add_place(path, path)
        if (inode := _inode(path)) is not None:
            self._inodes[inode] = path

    def _changed_by(self, path: Path, is_folder: bool) -> Path | None:
        """The source that writing `path` would replace, remove or add to."""
        where = place(path)
        if (inode := _inode(path)) is not None and inode in self._inodes:
            return self._inodes[inode]
        if is_folder and where in self._folders:
            return self._folders[where]
        return next(filter(None, map(self._places.get, (where, *where.parents))), None)

    def check(self, destination: Destination) -> None:
        output, report = destination.path, destination.report
        for path in filter(None, (output, report)):
            if (source := self._changed_by(path, destination.is_folder)) is not None:
                raise WriteError(
                    "output-is-source",
                    f"Writing {path} would change the source {source}, which ckptconv never does. "
                    "Choose another place for it.",
                )
        if report is not None and place(output) in (place(report), *place(report).parents):
            raise bad_option("--report must be apart from the output. Choose another place for it.")


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None
