"""Finds files that hold a piece of a model, or its shapes without its data."""

from __future__ import annotations

import re

from .._checkpoint.structure import members, tensor_in, values_of
from .._checkpoint.tensors import Subclassed
from .._pickles.nodes import Dict, Node
from .._tables import pieces
from .._tables.findings import WARNING
from .conversion import Conversion

_PART = "This is one part of a model that was split over several devices."


def find_missing_data(conversion: Conversion) -> None:
    """Like every blocker, these hold only for what is kept."""
    tensors = conversion.inventory.tensors
    metas = {tensor: paths for tensor, paths in tensors.items() if tensor.location == "meta"}
    for paths in metas.values():
        conversion.find(
            "no-data",
            paths[0],
            "This is a meta tensor: a shape with no values, as an offloaded layer has.",
            None if len(metas) > 2 or re.search(pieces.LEARNED, paths[0]) else WARNING,
            how="Its maker must save it with every layer in memory.",
        )
    small = [(t.shape, p[0]) for t, p in tensors.items() if t.shape in ((0,), (1,))]
    stubs = [path for shape, path in small if shape == (0,) and f".{path}".endswith(".weight")]
    ones = [path for shape, path in small if shape == (1,) and path.endswith(".weight")]
    if len(ones) >= 4 and all(len(tensor.shape) < 2 for tensor in tensors):
        stubs += ones  # DeepSpeed's early placeholders had one element
    for path in stubs:
        conversion.find(
            "no-data",
            path,
            "This weight is an empty placeholder, as DeepSpeed's ZeRO-3 leaves on each device.",
            None if len(stubs) > 1 else WARNING,
            how=pieces.BY_DEEPSPEED,
        )


def find_shards_of_tensors(conversion: Conversion) -> None:
    for site in conversion.inventory.names:
        if type(site.parent) is Subclassed and site.node.full in pieces.DTENSORS:
            _report_dtensor(conversion, site.path, site.parent)
        elif site.node.full in pieces.SHARDED_TENSORS:
            message = "This ShardedTensor holds one device's share, and loads only in its cluster."
            conversion.find("one-rank", site.path, message, how=pieces.BY_TORCH)
    for paths in conversion.inventory.tensors.values():
        if "flat_param" in paths[0] and pieces.FLAT_PARAMETER.search(paths[0]):
            message = (
                "FSDP has flattened several weights into this, and it may be one device's share."
            )
            conversion.find("one-rank", paths[0], message, WARNING, how=pieces.BY_TORCH)
    if (layout := conversion.checkpoint.metadata.get(pieces.SHARDING_METADATA)) is not None:
        _report_sharding(conversion, layout)


def _report_sharding(conversion: Conversion, layout: str) -> None:
    """torch marks whole files too. In the first device's share, as in those, no offset shows."""
    name = (conversion.part.name or conversion.source.name).rpartition("/")[2]
    is_whole = conversion.part.shards is not None or re.match(r"model(-\d+-of-\d+)?\.", name)
    if not is_whole or re.search(r'"saved_offsets": *\[[0, ]*[1-9]', layout):
        message = "This file holds one device's share of a distributed checkpoint."
        conversion.find("one-rank", "", message, how=pieces.BY_CONSOLIDATING)


def _report_dtensor(conversion: Conversion, path: str, node: Subclassed) -> None:
    state = node.state[0]
    parts = state if isinstance(state, list) and type(state) is not Dict else [state]
    held = {k: v for part in parts if type(part) is Dict for k, v in values_of(part).items()}
    local, whole = tensor_in(held.get("_local_tensor")), tensor_in(node)
    if local is not None and whole is not None and local.shape == whole.shape:
        message = (
            "This DTensor has all its values, but is tied to the devices that it was made for."
        )
        conversion.find("one-rank", path, message, WARNING, "Call .to_local() on it after loading.")
    else:
        message = "This DTensor holds only one device's share of its values."
        conversion.find("one-rank", path, message, how=pieces.BY_TORCH)


def find_part_of_model(conversion: Conversion) -> None:
    """Each part is a sound file, and the code that made it may want it so: these are warnings."""
    root = conversion.checkpoint.root
    if not conversion.inventory.tensors:
        return
    top = members(root)
    if _at(top, pieces.ZERO_STATE) is not None:
        message = "This is one device's share of a DeepSpeed optimizer, and not a model's weights."
        conversion.find("one-rank", "", message, WARNING, how=pieces.BY_DEEPSPEED)
    elif _says_it_is_a_part(top) or _is_named_as_a_part(conversion):
        conversion.find("one-rank", "", _PART, WARNING, how=pieces.BY_MAKER)


def _at(top: dict[str, Node], path: tuple[str, ...]) -> Node:
    node = top.get(path[0])
    for name in path[1:]:
        node = members(node).get(name)
    return node


def _says_it_is_a_part(top: dict[str, Node]) -> bool:
    counts = (_at(top, path) for path in pieces.PART_COUNTS)
    table, norm = (tensor_in(top.get(name)) for name in pieces.LLAMA_WIDTHS)
    is_cut = table is not None and norm is not None and table.shape[1:] < norm.shape
    return is_cut or any(type(count) is int and count > 1 for count in counts)


def _is_named_as_a_part(conversion: Conversion) -> bool:
    source = conversion.source
    name = source.name_in_folder
    for pattern, is_distinct in pieces.PART_NAMES if re.search(r"\d", name) else ():
        if match := re.search(f"{pattern}$", name):
            start, end = name[: match.start(1)], name[match.end(1) :]
            first, second = (f"../{start}{n:0{len(match[1])}}{end}" for n in (0, 1))
            has_others = all(source.beside(other, conversion.files) for other in (first, second))
            if has_others or (is_distinct and int(match[1])):
                return True
    return False
