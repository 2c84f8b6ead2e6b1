"""Finds files that hold a piece of a model, or its shapes without its data."""

from __future__ import annotations

import re

from ..._checkpoint.structure import is_module, members, tensor_in
from ..._checkpoint.tensors import Subclassed
from ..._pickles.nodes import Node
from ..._tables import pieces
from ..._tables.findings import BLOCKER, WARNING
from ..conversion import Conversion

_PART = "This is one part of a model that was split over several devices."
_FLATTENED = "FSDP has flattened several weights into this, and it may be one device's share."
_AS_IT_IS = ("best-effort",)  # the code that made a part may want it so


def find_missing_data(conversion: Conversion) -> None:
    """Report the meta tensors and empty placeholders among what is kept."""
    tensors, calls = conversion.inventory.tensors, conversion.inventory.calls
    metas = [paths[0] for tensor, paths in tensors.items() if tensor.location == "meta"]
    must_move = len(metas) > 2 or (metas and any(is_module(site.node) for site in calls))
    for path in metas:
        conversion.find(
            "no-data",
            path,
            "This is a meta tensor: a shape with no values, as an offloaded layer has.",
            None if must_move or re.search(pieces.LEARNED, path) else WARNING,
            how="Its maker must save it with every layer in memory.",
        )
    stubs = _placeholders(conversion)
    for path in stubs:
        conversion.find(
            "no-data",
            path,
            "This weight is an empty placeholder, as DeepSpeed's ZeRO-3 leaves on each device.",
            None if len(stubs) > 1 else WARNING,
            how=pieces.BY_DEEPSPEED,
        )


def _placeholders(conversion: Conversion) -> list[str]:
    tensors = conversion.inventory.tensors
    small = [(t.shape, p[0]) for t, p in tensors.items() if t.shape in ((0,), (1,))]
    empty = [path for shape, path in small if shape == (0,) and f".{path}".endswith(".weight")]
    ones = [path for shape, path in small if shape == (1,) and path.endswith(".weight")]
    if len(ones) >= 4 and all(len(tensor.shape) < 2 for tensor in tensors):
        return empty + ones  # DeepSpeed's early placeholders had one element
    if not empty:
        return []
    filled = {path for t, paths in tensors.items() if 0 not in t.shape for path in paths}
    names = {path.rpartition(".")[2] for paths in tensors.values() for path in paths}
    has_matrices = any(len(t.shape) > 1 and "._" not in p[0] for t, p in tensors.items())
    has_weights = has_matrices or any(path.endswith("weight") for path in filled)
    if names.isdisjoint(pieces.EQUIVARIANT) or not has_weights:
        return empty
    return [path for path in empty if path.removesuffix("weight") + "bias" in filled]


def find_shards_of_tensors(conversion: Conversion) -> None:
    for site in conversion.inventory.names:
        if type(site.parent) is Subclassed and site.node.full in pieces.DTENSORS:
            message = "This DTensor holds only one device's share of its values."
            conversion.find("one-rank", site.path, message, how=pieces.BY_TORCH)
        elif site.node.full in pieces.SHARDED_TENSORS:
            message = "This ShardedTensor holds one device's share, and loads only in its cluster."
            conversion.find("one-rank", site.path, message, how=pieces.BY_TORCH)
    for paths in conversion.inventory.tensors.values():
        if "flat_param" in paths[0] and pieces.FLAT_PARAMETER.search(paths[0]):
            conversion.find("one-rank", paths[0], _FLATTENED, ways=_AS_IT_IS, how=pieces.BY_TORCH)
    if (layout := conversion.checkpoint.metadata.get(pieces.SHARDING_METADATA)) is not None:
        _report_sharding(conversion, layout)


def _report_sharding(conversion: Conversion, layout: str) -> None:
    """torch marks whole files too. In the first device's share, as in those, no offset shows."""
    name = (conversion.part.name or conversion.source.name).rpartition("/")[2]
    is_whole = conversion.part.shards is not None or re.match(r"model(-\d+-of-\d+)?\.", name)
    if not is_whole or re.search(r'"saved_offsets": *\[[0, ]*[1-9]', layout):
        message = "This file holds one device's share of a distributed checkpoint."
        conversion.find("one-rank", "", message, how=pieces.BY_CONSOLIDATING)


def find_part_of_model(conversion: Conversion) -> None:
    if not conversion.inventory.tensors:
        return
    top = members(conversion.checkpoint.root)
    if _at(top, pieces.ZERO_STATE) is not None:
        message = "This is one device's share of a DeepSpeed optimizer, and not a model's weights."
        conversion.find("one-rank", "", message, ways=_AS_IT_IS, how=pieces.BY_DEEPSPEED)
    elif severity := BLOCKER if _says_it_is_a_part(top) else _judge_by_name(conversion):
        conversion.find("one-rank", "", _PART, severity, ways=_AS_IT_IS, how=pieces.BY_MAKER)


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


def _judge_by_name(conversion: Conversion) -> str | None:
    """The severity, if the file is numbered like one device's part. Whole models may be too."""
    source = conversion.source
    name = source.name_in_folder
    if not re.search(r"\d", name):
        return None
    for pattern, is_distinct in pieces.PART_NAMES:
        if match := re.search(f"{pattern}$", name):
            start, end = name[: match.start(1)], name[match.end(1) :]
            first, second = (f"../{start}{n:0{len(match[1])}}{end}" for n in (0, 1))
            has_others = all(source.beside(other, conversion.files) for other in (first, second))
            if has_others or (is_distinct and int(match[1])):
                return BLOCKER if is_distinct else WARNING
    return None
