"""Joins a checkpoint of torch.distributed.checkpoint, without reading its tensors."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._streaming.files import reading
from .._trees.source import Input
from .reader import Reader

if TYPE_CHECKING:
    from .._trees.tree import Tree


def _metadata_names(folder: Tree) -> list[str]:
    """With use_collectives=False, each rank writes a metadata file of its own."""
    if folder.has_file(".metadata"):
        return [".metadata"]
    names = (entry.name for entry in folder.top() if re.fullmatch(r"__\d+\.metadata", entry.name))
    return sorted(names, key=lambda name: (len(name), name))


def _matches(found: Input) -> bool:
    folder = found.folder
    if folder is None or not (names := _metadata_names(folder)):
        return False
    if any(entry.name.endswith(".distcp") for entry in folder.top()):
        return True
    entry = folder.get(names[0])
    with reading(wants_data=False) as files:
        return entry is not None and b"torch.distributed" in entry.open(files).read(0, 256)


def _read(found: Input, context: Context) -> Checkpoint:
    from .distributed_pieces import join

    assert found.folder is not None
    return join(found.folder, _metadata_names(found.folder), context)


READER = Reader(_matches, _read)
