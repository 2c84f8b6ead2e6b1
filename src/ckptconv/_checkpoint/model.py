"""The one shape that every reader returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._pickles.nodes import Built, Node, Pickle
from .._streaming.blobs import Blob


@dataclass(eq=False)
class Shards:
    """What a sharded model has besides its tensors."""

    index_name: str
    index: dict[str, object]
    format: str  # of the shards: "pt" or "safetensors"
    home: dict[int, str]  # by the id of a tensor, its shard's name
    files: dict[str, Blob]  # the rest of the folder
    left_out: list[str]


@dataclass(eq=False)
class Checkpoint:
    format: str  # zip, legacy, tar, pickle, torchscript, safetensors or sharded
    pickles: dict[str, Pickle]  # "data", and in TorchScript "constants"
    members: dict[str, Blob] = field(default_factory=dict)  # the rest of a zip archive
    metadata: dict[str, str] = field(default_factory=dict)  # safetensors' __metadata__
    wrapping: list[str] = field(default_factory=list)  # what torch.load could not see through
    shards: Shards | None = None

    @property
    def root(self) -> Node:
        return self.pickles["data"].root

    @property
    def names(self) -> set[str]:
        return {name for pickle in self.pickles.values() for name in pickle.names}


class Archive(Built):
    """A whole checkpoint that a pickle holds as a bytes value."""

    __slots__ = ("changed", "checkpoint", "original")

    def __init__(self, checkpoint: Checkpoint, original: Node) -> None:
        self.checkpoint = checkpoint
        self.original = original
        self.changed = False
        self.steps = ()
