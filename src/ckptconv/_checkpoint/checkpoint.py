"""One checkpoint, in the shape that every format is read into."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .._pickles.nodes import Built, Node, Pickle
from .._streaming.blobs import Blob
from .._tables.formats import Format
from .imports import are_allowed

# An empty member. The source named a GPU too, so `load` must leave a remembered CPU as it is.
CPU_IS_MEANT = "extra/cpu_is_meant"


class Remark(NamedTuple):
    """A finding that a reader made."""

    code: str
    path: str
    message: str


TRAILING_BYTES = Remark(
    "trailing-bytes",
    "",
    "More data follows the checkpoint, as when several are saved into one file. It would be lost.",
)


@dataclass(eq=False)
class Checkpoint:
    format: Format
    pickles: dict[str, Pickle]  # "data", and in TorchScript "constants"
    members: dict[str, Blob] = field(default_factory=dict)  # the rest of a zip archive
    metadata: dict[str, str] = field(default_factory=dict)  # safetensors' __metadata__
    wrapping: list[str] = field(default_factory=list)  # what torch.load could not see through
    left_out: list[str] = field(default_factory=list)  # the rest of the archive that it was in
    remarks: list[Remark] = field(default_factory=list)

    @property
    def root(self) -> Node:
        return self.pickles["data"].root

    @property
    def names(self) -> set[str]:
        return {name for pickle in self.pickles.values() for name in pickle.names}

    @property
    def loads_weights_only(self) -> bool:
        """Whether `torch.load` takes it by default."""
        is_plain = self.pickles["data"].basic and are_allowed(self.names)
        return is_plain and self.format.weights_only.include_installed


class Archive(Built):
    """A whole checkpoint that a pickle holds as a bytes value."""

    __slots__ = ("changed", "checkpoint", "original", "top")

    def __init__(self, checkpoint: Checkpoint, original: Node) -> None:
        self.checkpoint = checkpoint
        self.top = [checkpoint.root]  # a slot, so that the root can be replaced like any value
        self.original = original
        self.changed = False
        self.steps = ()

    def edited(self) -> Checkpoint:
        self.checkpoint.pickles["data"].root = self.top[0]
        return self.checkpoint
