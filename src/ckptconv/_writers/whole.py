"""Plans a whole model: each part in a format that it may take, under the name for that."""

from __future__ import annotations

import posixpath

from .._checkpoint.model import Part
from .._streaming.sections import Stream
from .._tables.formats import SAFETENSORS
from . import PT, settle_writer, writer_for_flag, writer_named
from .writer import OutputFile, Writer


def part_writer(part: Part, flag: str | None, in_shards: bool) -> Writer:
    """Only a library's weights may change their format. `flag` is that of --format."""
    kind = part.shards.format if part.shards else part.checkpoint.format
    own = writer_named(kind.written_as)
    if part.weights is None or kind.has_code:
        return own
    flag = flag or (own.flag if own.holds_only_weights else None)
    if part.shards or in_shards:
        return writer_for_flag(flag or PT.flag, is_folder=True) or own
    return settle_writer(writer_for_flag(flag), kind, state_dict=False)


def part_name(part: Part, writer: Writer) -> str:
    """For a part that stays one file."""
    weights, is_safetensors = part.weights, writer.format is SAFETENSORS
    if weights is None or weights.is_safetensors == is_safetensors:
        return part.name
    pieces = (
        weights.stem_for(is_safetensors),
        weights.variant,
        "safetensors" if is_safetensors else "bin",
    )
    return posixpath.join(weights.folder, ".".join(filter(None, pieces)))


def copy_of(part: Part) -> OutputFile:
    assert part.original is not None
    names, weights_only = part.checkpoint.names, part.checkpoint.loads_weights_only
    return OutputFile([Stream(part.original)], part.name, None, names, weights_only)
