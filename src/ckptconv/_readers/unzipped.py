"""A checkpoint that was unzipped into a folder."""

from __future__ import annotations

from dataclasses import replace

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model
from .._errors import ReadError
from .._trees.source import Input
from . import archive
from .reader import Reader


def _matches(found: Input) -> bool:
    folder = found.folder
    if folder is None or not folder.has_file("data.pkl"):
        return False
    return any(folder.get(name) for name in ("data", "version", ".data"))


def _read(found: Input, context: Context) -> Checkpoint | Model:
    """Links are passed over: unzipping a stranger's file can make one that leads anywhere."""
    if found.folder is None or not found.folder.has_file("data.pkl"):
        raise ReadError(
            "not-a-checkpoint",
            "This folder is neither a model, which has a config.json or the like, nor an unzipped "
            "checkpoint. Name a file in it.",
        )
    entries = sorted(found.folder.walk(), key=lambda entry: entry.name.split("/"))
    named = (replace(entry, name=f"archive/{entry.name}") for entry in entries if not entry.link)
    return archive.read(named, "folder", context)


READER = Reader(_matches, _read)
ANY_FOLDER = Reader(lambda found: found.folder is not None, _read)
