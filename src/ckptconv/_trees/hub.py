"""A repository on the Hugging Face Hub, or a part of one, as a source."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from .._errors import ReadError, bad_option
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .folder import Stamps
from .hub_client import Repository
from .hub_file import HubFile
from .source import Input, Source, is_index_name
from .tree import Entry, Kind, Tree

_ADDRESS = re.compile(
    r"hf://?(?:(?P<kind>model|dataset|space)s/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


class HubSource(Source):
    """Its `path` is only a name, for the output to be named after."""

    is_local = False

    def __init__(self, address: str, tell: Callable[[str], None] | None) -> None:
        match = _ADDRESS.fullmatch(address)
        revision = unquote(match["revision"] or "main") if match else ""
        if match is None or {".", ".."} & {*address.split("/"), *revision.split("/")}:
            raise bad_option(
                f"{address} is not a Hub address. Write hf://owner/name, perhaps followed by "
                "@revision and by /path."
            )
        self._address = re.sub("^hf:/+", "hf://", address)
        self._inside = (match["path"] or "").strip("/")
        self._repository = Repository(match["name"], match["kind"] or "model", revision, tell)
        super().__init__(Path(posixpath.basename(self._inside or match["name"])))

    def __str__(self) -> str:
        return self._address

    @property
    def _top(self) -> str:
        """The file or folder that is meant, in the repository. An index means its folder."""
        return posixpath.dirname(self._inside) if is_index_name(self.name) else self._inside

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """Each file's size, by its path from `_top`. A file by itself is named ""."""
        everything, start = self._repository.sizes, f"{self._top}/".lstrip("/")
        if self._top in everything:
            return {"": everything[self._top]}
        sizes = {n.removeprefix(start): s for n, s in everything.items() if n.startswith(start)}
        if not sizes or (self._top != self._inside and self._inside not in everything):
            where = "the cached copy of " if self._repository.is_offline else ""
            raise ReadError(
                "not-found",
                f"There is no {self._inside or 'file'} in {where}{self._repository.name}. "
                "Check the path on the repository's page.",
            )
        return sizes

    @property
    def whole(self) -> Path:
        return Path(posixpath.basename(self._top or self._repository.name))

    @property
    def name_in_folder(self) -> str:
        return "/".join(f"{self._repository.name}/{self._inside}".split("/")[-2:])

    @property
    def is_folder(self) -> bool:
        """A repository is one source, and is never searched as a folder is."""
        return False

    @property
    def location(self) -> str:
        return self._address

    def stamps(self) -> Stamps:
        """The commit stands for each file's time."""
        commit = int(self._repository.commit[:12], 16)
        return {name: [size, commit] for name, size in self._sizes.items()}

    def open(self, files: Files) -> Input:
        if "" in self._sizes:
            return Input.of(self._blob(self._top, files), self.name)
        folders = {str(f) for name in self._sizes for f in Path(name).parents if f.name}
        entries = [Entry(name, Kind.FOLDER) for name in folders]
        entries += [
            Entry(name, Kind.FILE, self._blob(posixpath.join(self._top, name), files))
            for name in self._sizes
        ]
        return Input(
            name="" if self._top == self._inside else self.name,
            folder=Tree(sorted(entries, key=lambda entry: (entry.name.count("/"), entry.name))),
            is_repository=True,
            is_offline=self._repository.is_offline,
        )

    def _blob(self, name: str, files: Files) -> Blob:
        size = self._repository.sizes[name]
        return Blob(HubFile(self._repository, name, files), 0, size)

    @property
    def folder(self) -> Source:
        return HubSource(self._address.rstrip("/").rpartition("/")[0], None)

    def beside(self, name: str, files: Files) -> Entry | None:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self._inside), name))
        exists = path in self._repository.sizes
        return Entry(name, Kind.FILE, self._blob(path, files)) if exists else None

    def finished(self) -> None:
        self._repository.record_revision()

    def own_files(self) -> list[Path]:
        return []
