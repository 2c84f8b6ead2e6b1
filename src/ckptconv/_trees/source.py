"""What the user named. Readers get an Input from it, and passes ask it for its neighbours."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from .._errors import ReadError
from .._streaming.blobs import NO_DATA, Blob
from .._streaming.files import Files
from .._streaming.inflate import Gunzipped
from .._tables.formats import SUFFIXES
from .folder import Folder, Stamps, stamps
from .tree import Entry, Kind, Tree

HEAD_BYTES = 1024
_HUB_PAGE = (
    r"(?:https?:/)?(?:www\.)?(?:huggingface|hf)\.co/(?P<name>(?:datasets/|spaces/)?[\w.-]+/[\w.-]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?P<path>/.+)?)?"
)


class Input(NamedTuple):
    """A file or a folder, for a reader to recognise. A folder has no bytes."""

    blob: Blob = NO_DATA
    head: bytes = b""  # its first bytes
    name: str = ""  # of the file that the user named, if they named one
    folder: Tree | None = None
    real: Path | None = None  # the folder's own place on disk
    is_repository: bool = False  # a folder that is one source, whatever it holds
    is_offline: bool = False  # whether it has only those of a repository's files that are cached
    gunzipped: Gunzipped | None = None  # its source's, unless it lies inside another file

    @staticmethod
    def of(blob: Blob, name: str = "") -> Input:
        return Input(blob, blob.read(0, HEAD_BYTES), name)


def is_index_name(name: str) -> bool:
    return ".index." in name.lower() and name.lower().endswith(".json")


def _hub_address(path: Path) -> str | None:
    """The hf:// address for a name or a web address that was copied from a model's page."""
    text = path.as_posix()
    if page := re.fullmatch(_HUB_PAGE, text.partition("?")[0]):
        revision = f"@{page['revision']}" if page["revision"] not in (None, "main") else ""
        return f"hf://{page['name']}{revision}{page['path'] or ''}"
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) and not text.lower().endswith(SUFFIXES)
    return f"hf://{text}" if is_name and not os.path.lexists(path.parent) else None


class Source:
    """A local file or folder. `depth` counts the folders that a search entered to find it."""

    is_local = True

    def __init__(self, path: Path, depth: int = 0) -> None:
        self.path = path
        self.depth = depth
        self.gunzipped = Gunzipped()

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
        if not os.path.lexists(whole) and (address := _hub_address(whole)):
            raise ReadError(
                "not-found",
                f"There is no file at {whole}. If you mean the Hugging Face Hub, write {address}",
            )
        if not os.path.isdir(whole):
            return Input.of(files.open(whole), whole.name)
        name = "" if whole == self.path else self.path.name
        return Input(name=name, folder=Folder(whole), real=whole.resolve())

    def tree(self) -> Tree:
        """A folder that must be listed whole."""
        return Folder(self.path, strict=True)

    @property
    def folder(self) -> Source:
        return Source(self.path.parent)

    def inside(self, name: str) -> Source:
        return Source(self.path / name, name.count("/"))

    def beside(self, name: str, files: Files) -> Entry | None:
        return Folder(self.path.parent).get(name)

    def finished(self) -> None:
        """Called once everything that was needed from the source has been read."""

    def own_files(self) -> list[Path]:
        """The source's own path, and for a folder the files at its top."""
        top = Folder(self.whole).top() if os.path.isdir(self.whole) else []
        return [self.path, *(self.whole / e.name for e in top if e.kind is not Kind.FOLDER)]
