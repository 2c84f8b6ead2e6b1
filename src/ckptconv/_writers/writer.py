"""What a writer is, what it is given and what it returns."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.model import Part
from .._checkpoint.tensors import AnyTensor, Tensor
from .._options import Options
from .._report import Snippet
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._streaming.in_place import Kept
from .._streaming.sections import Section
from .._tables.formats import Format


class Contents(NamedTuple):
    """A part, as the passes left it."""

    checkpoint: Checkpoint
    tensors: Collection[AnyTensor]
    options: Options
    reshaped: bool  # whether storages may hold data that nothing uses any more
    part: Part
    files: Files  # whose spool takes the checkpoints that a pickle holds as bytes


@dataclass
class OutputFile:
    """Planned to the last byte, before any tensor data is read."""

    sections: Sequence[Section] = ()
    name: str = ""  # inside the output, if that is a folder
    format: Format | None = None  # None for a file that is not a checkpoint
    imports: set[str] = field(default_factory=set)
    weights_only: bool = True
    from_python_2: bool = False  # whether it has strings that only latin1 can decode
    check: Callable[[Path], None] | None = None  # run on the written file, before it is kept
    kept: Kept | None = None  # once it has been written as a clone
    # For --verify: by pickle, its tensors in the order that loading builds them.
    tensors: dict[str, list[Tensor]] = field(default_factory=dict)
    keys: Sequence[str] = ()  # their names, in safetensors
    embedded: list[tuple[Blob, OutputFile]] = field(default_factory=list)


class Loading(NamedTuple):
    """What the Python that loads an output depends on."""

    path: str
    device: str | None  # None to leave the tensors on the CPU
    ready: bool
    weights_only: bool
    from_python_2: bool  # whether it has strings that only latin1 can decode
    names: Sequence[str]  # of the checkpoints in it, if it is a folder


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def call(function: str, *arguments: str, **keywords: str | bool | None) -> str:
    """A call as Python source. `arguments` are code already, and a None keyword is left out."""
    values = {k: quoted(v) if isinstance(v, str) else v for k, v in keywords.items()}
    named = (f"{key}={value}" for key, value in values.items() if value is not None)
    return f"{function}({', '.join((*arguments, *named))})"


def by_ckptconv(path: str, device: str) -> Snippet:
    line = call("ckptconv.load", quoted(path), quoted(device), weights_only=False)
    return Snippet(("import ckptconv", line))


class Writer(NamedTuple):
    format: Format
    plan: Callable[[Contents], list[OutputFile]]
    snippet: Callable[[Loading], Snippet]
    flag: str | None = None  # the value of --format that asks for it
    suffix: str | None = None  # one that its files must have, and that asks for it in -o
    holds_only_weights: bool = False
    cannot_hold: Callable[[AnyTensor], bool] = lambda _: False
