"""The files that belong to a model's folder, and whether a link among them may be followed."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from .._tables import libraries
from .._trees.folder import Folder
from .._trees.tree import Entry, Kind, Tree


def list_folder(tree: Tree) -> tuple[dict[str, Entry], list[str]]:
    """A folder's files and links, and the names of what is no part of a model."""

    def belongs(name: str) -> bool:
        is_environment = tree.get(f"{name}/pyvenv.cfg") is not None
        return not is_environment and not re.fullmatch(libraries.NOT_THE_MODEL, name)

    listed = list(tree.walk(enter=belongs))
    filled = {posixpath.dirname(entry.name) for entry in listed}
    files, others = {}, []
    for entry in listed:
        if entry.kind is Kind.FOLDER and entry.link is None:
            if entry.name not in filled:
                others.append(f"{entry.name}/")
        elif entry.is_finder_file or re.fullmatch(libraries.NOT_THE_MODEL, entry.name):
            others.append(entry.name)
        else:
            files[entry.name] = entry
    return files, others


def enter_links(files: dict[str, Entry], top: Path | None, parts: Collection[str]) -> None:
    """Replace each link to a folder with its files, if that is in the model or one of `parts`."""
    for name, entry in list(files.items()):
        link = entry.link
        if entry.kind is not Kind.FOLDER or link is None or top is None:
            continue
        if not _is_loop(entry) and (top in link.parents or name in parts):
            del files[name]
            for inner in list_folder(Folder(link))[0].values():
                own = f"{name}/{inner.name}"
                files[own] = replace(inner, name=own, link=inner.link or link / inner.name)


def _is_loop(entry: Entry) -> bool:
    assert isinstance(entry.content, Path)
    folder = entry.content.parent.resolve()
    return entry.link in (folder, *folder.parents)


def names_behind(entry: Entry) -> list[str]:
    """The entry's name, or for a link to a folder that the model may need, the names in that."""
    if entry.kind is not Kind.FOLDER or entry.link is None:
        return [entry.name]
    is_spare = re.search(libraries.NOT_NEEDED_FOLDERS, entry.base_name) or _is_loop(entry)
    return [] if is_spare else [f"{entry.name}/{inner.name}" for inner in Folder(entry.link).top()]


def stays_inside(entry: Entry, top: Path | None) -> bool:
    """The Hub's cache links each file to its blobs folder. Any other link that leaves the model
    could copy a private file into an output that is then shared.
    """
    link = entry.link
    if link is None or top is None or top in link.parents:
        return True
    if link.parent.name == "blobs" and link.parent.parent.name.startswith("models--"):
        return True
    caches = (p.parent for p in top.parents if p.name.startswith("models--"))
    return any(cache / "blobs" in link.parents for cache in caches)
