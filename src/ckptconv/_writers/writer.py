"""What a writer is, what it is given and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.model import Shards
from .._checkpoint.tensors import AnyTensor, Tensor
from .._options import Options
from .._streaming.sections import Section
from .._tables.formats import Format


class Contents(NamedTuple):
    """A part, as the passes left it."""

    checkpoint: Checkpoint
    tensors: Collection[AnyTensor]
    options: Options
    reshaped: bool  # whether storages may hold data that nothing uses any more
    shards: Shards | None


@dataclass
class OutputFile:
    """Planned to the last byte, before any tensor data is read."""

    sections: Sequence[Section] = ()
    name: str = ""  # inside the output, if that is a folder
    format: Format | None = None  # None for a file that is not a checkpoint
    imports: set[str] = field(default_factory=set)
    weights_only: bool = True
    check: Callable[[Path], None] | None = None  # run on the written file, before it is kept
    # For --verify: by pickle, its tensors in the order that loading builds them.
    tensors: dict[str, list[Tensor]] = field(default_factory=dict)
    keys: Sequence[str] = ()  # their names, in safetensors
    embedded: list[tuple[bytes, OutputFile]] = field(default_factory=list)


class Loading(NamedTuple):
    """What the line of Python that loads an output depends on."""

    path: str  # in quotes
    device: str | None  # None to leave the tensors on the CPU
    ready: bool
    weights_only: bool


class Writer(NamedTuple):
    format: Format
    plan: Callable[[Contents], list[OutputFile]]
    load_line: Callable[[Loading], str]
    flag: str | None = None  # the value of --format that asks for it
    suffix: str | None = None  # one that its files must have, and that asks for it in -o
    holds_only_weights: bool = False
    cannot_hold: Callable[[AnyTensor], bool] = lambda _: False
