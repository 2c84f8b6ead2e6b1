"""All that a source yields: its parts, and the files that come with them."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._streaming.blobs import Blob
from .._tables.formats import Format
from .checkpoint import Checkpoint


@dataclass(eq=False)
class Shards:
    """How a part's tensors were spread over files."""

    index_name: str
    index: dict[str, object]
    format: Format  # of the files
    home: dict[int, str]  # by the id of a tensor, its shard's name


@dataclass(eq=False)
class Part:
    """Tensors that share one set of names, and so go through the passes together.

    Shards are scanned into one flat catalogue of their tensors, and their own graphs let go.
    Whatever crosses shards is settled there: a pattern, a name collision, a weight's scale.
    """

    checkpoint: Checkpoint
    shards: Shards | None = None


@dataclass(eq=False)
class Model:
    format: Format
    parts: list[Part]
    files: dict[str, Blob] = field(default_factory=dict)  # to be copied into an output folder
    left_out: list[str] = field(default_factory=list)
