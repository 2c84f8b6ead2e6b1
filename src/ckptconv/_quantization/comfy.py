"""ComfyUI's markers, which are in a tensor beside the weight or in the file's metadata."""

from __future__ import annotations

import re
from typing import Any

from .layer import Candidate, json_in, need

MARKER, OLD_MARKER = "comfy_quant", "scaled_fp8"


def _in_metadata(layer: Candidate) -> Any:
    """A checkpoint of several models puts a prefix before the names that the metadata has."""
    markers, parts = layer.settings.markers or {}, layer.stem.split(".")[:-1]
    starts = min(len(parts), 4) if layer.weight.dtype.size == 1 else 1  # or it is a namesake
    names = (".".join(parts[start:]) for start in range(starts) if markers)
    return next((markers[name] for name in names if name in markers), None)


def is_marked(layer: Candidate) -> bool:
    return layer.peek(MARKER) is not None or _in_metadata(layer) is not None


def has_old_marker(layer: Candidate) -> bool:
    parts = layer.stem.split(".")
    starts = (".".join((*parts[:end], OLD_MARKER)) for end in range(min(len(parts), 4)))
    return any(path in layer.catalogue.tensors for path in starts)


def marker(layer: Candidate) -> dict[str, Any]:
    """What the layer's markers say, taken together. Empty if it has none."""
    need(layer.settings.markers is not None, "the file's metadata about it is not valid")
    tensor = layer.peek(MARKER)
    found = [json_in(tensor)] if tensor is not None else []
    if (listed := _in_metadata(layer)) is not None:
        found.append(listed)
    found = [{"format": each} if isinstance(each, str) else each for each in found]
    have_formats = all(isinstance(m, dict) and isinstance(m.get("format"), str) for m in found)
    need(have_formats, "its marker names no format")
    need(len({each["format"] for each in found}) < 2, "its two markers disagree")
    merged = {key: value for each in found for key, value in each.items()}
    is_transformed = any(v for k, v in merged.items() if re.search("rot|smooth|hadamard", k))
    need(not is_transformed, "it is rotated or smoothed")
    return merged
