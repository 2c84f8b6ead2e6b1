"""What the user named. Readers get an Input from it, and passes ask it for its neighbours."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .._options import AnyPath, as_path
from .._streaming.blobs import NO_DATA, Blob
from .._streaming.files import Files
from .folder import Folder, Stamps, stamps
from .tree import Entry, Kind, Tree

HEAD_BYTES = 1024


class Input(NamedTuple):
    """A file or a folder, for a reader to recognise. A folder has no bytes."""

    blob: Blob = NO_DATA
    head: bytes = b""  # its first bytes
    name: str = ""  # of the file that the user named, if they named one
    folder: Tree | None = None
    real: Path | None = None  # the folder's own place on disk

    @staticmethod
    def of(blob: Blob, name: str = "") -> Input:
        return Input(blob, blob.read(0, HEAD_BYTES), name)


def is_index_name(name: str) -> bool:
    return ".index." in name.lower() and name.lower().endswith(".json")


class Source(NamedTuple):
    path: Path

    @staticmethod
    def named(given: AnyPath) -> Source:
        return Source(as_path(given))

    def __str__(self) -> str:
        """Its name in messages and reports."""
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def name_in_folder(self) -> str:
        """Its folder's name and its own."""
        return "/".join(Path(self.location).parts[-2:])

    @property
    def whole(self) -> Path:
        """Its file or folder. A shard index and an unzipped data.pkl stand for their folder."""
        path = self.path
        unzipped = path.name == "data.pkl" and os.path.isdir(path.with_name("data"))
        if (unzipped or is_index_name(path.name)) and os.path.isfile(path):
            return path.parent
        return path

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    @property
    def location(self) -> str:
        """The same however its folder is spelled. A link to a file is a source of its own."""
        return os.path.join(os.path.realpath(self.whole.parent), self.whole.name)

    def stamps(self) -> Stamps:
        return stamps(self.whole)

    def open(self, files: Files) -> Input:
        whole = self.whole
        if not os.path.isdir(whole):
            return Input.of(files.open(whole), whole.name)
        name = "" if whole == self.path else self.path.name
        return Input(name=name, folder=Folder(whole), real=whole.resolve())

    def tree(self) -> Tree:
        """A folder that must be listed whole."""
        return Folder(self.path, strict=True)

    def inside(self, name: str) -> Source:
        return Source(self.path / name)

    def beside(self, name: str) -> Entry | None:
        return Folder(self.path.parent).get(name)

    def own_files(self) -> list[Path]:
        """Its file, or those at the top of its folder."""
        top = Folder(self.whole).top() if os.path.isdir(self.whole) else []
        return [self.path, *(self.whole / e.name for e in top if e.kind is not Kind.FOLDER)]
