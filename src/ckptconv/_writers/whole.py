"""The name that a part of a whole model takes in its new format, or its plain copy."""

from __future__ import annotations

import posixpath

from .._checkpoint.model import Part
from .._streaming.sections import Stream
from .._tables.formats import SAFETENSORS
from .writer import OutputFile, Writer


def part_name(part: Part, writer: Writer) -> str:
    """For a part that stays one file."""
    weights, is_safetensors = part.weights, writer.format is SAFETENSORS
    if weights is None or weights.is_safetensors == is_safetensors:
        return part.name
    suffix = "safetensors" if is_safetensors else "bin"
    pieces = weights.stem_for(is_safetensors), weights.variant, suffix
    return posixpath.join(weights.folder, ".".join(filter(None, pieces)))


def copy_of(part: Part) -> OutputFile:
    assert part.original is not None
    names, weights_only = part.checkpoint.names, part.checkpoint.loads_weights_only
    return OutputFile([Stream(part.original)], part.name, None, names, weights_only)
