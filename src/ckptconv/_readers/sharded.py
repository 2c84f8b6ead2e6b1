"""Reads the shards that an index names as one part: a flat state dict."""

from __future__ import annotations

import posixpath
from typing import Any

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Part, Shards, WeightsName
from .._checkpoint.structure import entries, fields, tensor_in, values_of
from .._errors import ReadError
from .._pickles.nodes import Dict, Pickle
from .._tables.formats import SAFETENSORS, ZIP
from .._trees.tree import Tree
from .layout import has_library_stem
from .parts import read_part


def _invalid(what: str) -> ReadError:
    return ReadError("damaged", f"The sharded model is damaged: {what}. Download it again.")


def shard_names(index: dict[str, Any], name: str) -> list[str]:
    """From the top of the model, as `name` is."""
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise _invalid(f"{name} has no weight_map")
    for key, shard in weight_map.items():
        if not isinstance(shard, str) or not shard:
            raise _invalid(f"{name} gives no file name for {key}")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if not shard.isprintable() or not shard.strip(".") or set(shard) & set("/\\:"):
            raise _invalid(f"{name} names a shard outside its own folder")
    return [posixpath.join(posixpath.dirname(name), shard) for shard in shards]


def read_shards(
    tree: Tree, name: str, index: dict[str, Any], weights: WeightsName, context: Context
) -> Part:
    names = shard_names(index, name)
    _check_index_fits(tree, name, names)
    shards = Shards(name, index, SAFETENSORS, {})
    checkpoint = _scan(tree, shards, names, context)
    held = fields(checkpoint.root)
    for key, shard in index["weight_map"].items():
        if key not in held:
            raise _invalid(f"{shard} lacks {key}, which {name} lists")
    return Part(checkpoint, shards, name, weights, label=name)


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


def _scan(tree: Tree, shards: Shards, names: list[str], context: Context) -> Checkpoint:
    merged = Pickle(Dict())
    checkpoint = Checkpoint(ZIP, {"data": merged})
    owners: dict[str, str] = {}
    for name in names:
        if (entry := tree.get(name)) is None:
            raise _invalid(f"the shard {name} is missing")
        shard = read_part(entry.open(context.files), name, context).checkpoint
        if shard.format is not SAFETENSORS:
            shards.format = ZIP
        checkpoint.metadata |= shard.metadata
        merged.names |= shard.names
        merged.basic &= shard.pickles["data"].basic and shard.format.weights_only.include_installed
        checkpoint.wrapping += [f"{wrapping} ({name})" for wrapping in shard.wrapping]
        checkpoint.remarks += [remark._replace(path=name) for remark in shard.remarks]
        items = entries(shard.root)
        held = values_of(items)
        if items is None or len(held) * 2 != len(items):
            raise _invalid(f"{name} is not a state dict")
        for key, value in held.items():
            if owners.setdefault(key, name) != name:
                raise _invalid(f"{key} is in both {owners[key]} and {name}")
            merged.root += key, value
            shards.home[id(tensor_in(value))] = name
    return checkpoint
