"""What a reader is."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model
from .._streaming.files import Files
from .._tables.formats import Format
from .._trees.source import Input


class Reader(NamedTuple):
    """A refusal is a reader too: its `read` raises."""

    matches: Callable[[Input], bool]
    read: Callable[[Input, Context], Checkpoint | Model]
    # For naming the output before anything is parsed. Without it, the output is a .pt file.
    sniff: Callable[[Input, Files], Format | None] | None = None
    # Suffixes that mean this format alone. A folder search takes them, and no output gets one.
    suffixes: tuple[str, ...] = ()
