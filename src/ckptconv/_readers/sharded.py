"""Reads the shards that an index names as one part: a flat state dict."""

from __future__ import annotations

import itertools
import posixpath
from typing import Any

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Part, Shards, WeightsName
from .._checkpoint.structure import entries, tensor_in, values_of
from .._errors import ReadError
from .._pickles.nodes import Dict, Node, Pickle
from .._streaming import activity
from .._tables import limits
from .._tables.formats import SAFETENSORS, ZIP
from .._trees.tree import Tree
from .layout import has_library_stem
from .parts import is_bare_name, read_part


def _invalid(what: str) -> ReadError:
    return ReadError("damaged", f"The sharded model is damaged: {what}. Download it again.")


def shard_names(index: dict[str, Any], name: str) -> list[str]:
    """The files that the index `name` lists, as paths from the top of the model."""
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise _invalid(f"{name} has no weight_map")
    for key, shard in weight_map.items():
        if type(shard) is not str or not shard:
            raise _invalid(f"{name} gives no file name for {key}")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if not is_bare_name(shard):
            raise _invalid(f"{name} names a shard outside its own folder")
    return [posixpath.join(posixpath.dirname(name), shard) for shard in shards]


def read_shards(
    tree: Tree,
    name: str,
    index: dict[str, Any],
    names: list[str],
    weights: WeightsName,
    context: Context,
) -> Part:
    """`names` are the shards'. The index's weight_map is used up, to make room for the tensors."""
    _check_index_fits(tree, name, names)
    unseen, index["weight_map"] = index["weight_map"], {}
    shards = Shards(name, index, SAFETENSORS, len(unseen))
    part = Part(Checkpoint(ZIP, {"data": Pickle(Dict())}), shards, name, weights, label=name)
    part.budget = budget = limits.Budget()
    owners: dict[str, str] = {}
    for number, shard in enumerate(names, 1):
        activity.note(f"Reading shard {number:,} of {len(names):,}")
        held = _add_shard(part.checkpoint, shards, tree, shard, context)
        for key in held:
            if owners.setdefault(key, shard) != shard:
                raise _invalid(f"{key} is in both {owners[key]} and {shard}")
            unseen.pop(key, None)
        if len(owners) > limits.MODEL_TENSORS:
            raise limits.exceeded(f"its shards hold more than {limits.MODEL_TENSORS:,} tensors")
        budget.names += sum(map(len, held))
    budget.steps = len(owners)
    for key, shard in unseen.items():
        raise _invalid(f"{shard} lacks {key}, which {name} lists")
    return part


def _check_index_fits(tree: Tree, index_name: str, names: list[str]) -> None:
    """When a model is uploaded again in other shards, its old index is often left behind."""
    if any(map(tree.get, names)):
        return
    folder, suffix = posixpath.dirname(index_name), posixpath.splitext(names[0])[1]
    listed = (e.name for e in tree.walk(enter=lambda name: folder.startswith(name)))
    held = [n for n in listed if posixpath.dirname(n) == folder and n.endswith(suffix)]
    if held := list(filter(has_library_stem, held)):
        raise ReadError(
            "damaged",
            f"{index_name} belongs to another copy of this model: {names[0]} is missing, and the "
            f"folder holds {held[0]} instead. If the original is like this, tell its publisher. "
            "To convert the files that are here, move the index out of the folder.",
        )


def _add_shard(
    whole: Checkpoint, shards: Shards, tree: Tree, name: str, context: Context
) -> dict[str, Node]:
    """Merge a shard's entries into `whole`, and return them. The rest of its graph is let go."""
    if (entry := tree.get(name)) is None:
        raise _invalid(f"the shard {name} is missing")
    shard = read_part(entry.open(context.files), name, context).checkpoint
    merged = whole.pickles["data"]
    if shard.format is not SAFETENSORS:
        shards.format = ZIP
    whole.metadata |= shard.metadata
    merged.names |= shard.names
    merged.basic &= shard.pickles["data"].basic and shard.format.weights_only.include_installed
    whole.wrapping += [f"{wrapping} ({name})" for wrapping in shard.wrapping]
    whole.remarks += [remark._replace(path=name) for remark in shard.remarks]
    items = entries(shard.root)
    held = values_of(items)
    if items is None or len(held) * 2 != len(items):
        raise _invalid(f"{name} is not a state dict")
    merged.root += itertools.chain.from_iterable(held.items())
    for value in held.values():
        if (tensor := tensor_in(value)) is not None:
            tensor.shard = name
    return held
