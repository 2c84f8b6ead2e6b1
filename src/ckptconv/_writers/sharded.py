"""Plans a folder of shards that `from_pretrained` opens."""

from __future__ import annotations

import glob
import json
import math
import os
import posixpath
from functools import partial
from typing import Any

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.model import Shards, WeightsName
from .._checkpoint.structure import entries, tensor_in, values_of
from .._errors import bad_option
from .._pickles.nodes import Dict, Node, Pickle
from .._report import Snippet
from .._tables.formats import SAFETENSORS, SHARDED_PT, SHARDED_SAFETENSORS, ZIP, Format
from . import safetensors, torch_zip
from .pickled import plan_archive
from .storages import plan_storages
from .writer import Contents, Loading, OutputFile, Writer, quoted


def _size(node: Node) -> int:
    tensor = tensor_in(node)
    return math.prod(tensor.shape) * tensor.target.size if tensor else 0


def _split(
    held: dict[str, Node], shards: Shards | None, limit: int | None
) -> list[dict[str, Node]]:
    groups: dict[object, dict[str, Node]] = {}
    room = 0
    for name, node in held.items():
        key: object
        if limit is None:
            key = shards.home.get(id(tensor_in(node))) if shards else None
        else:
            if not groups or _size(node) > room:
                groups[len(groups)], room = {}, limit
            key, room = len(groups) - 1, room - _size(node)
        groups.setdefault(key, {})[name] = node
    return list(groups.values())


def _names(weights: WeightsName | None, kind: Format) -> tuple[str, str, str]:
    """The shards' stem and suffix, and the index's name."""
    suffix = "safetensors" if kind is SAFETENSORS else "bin"
    stem = weights.stem_for(kind is SAFETENSORS) if weights else "model"
    stem = posixpath.join(weights.folder, stem) if weights else stem
    variant = f".{weights.variant}" if weights and weights.variant else ""
    return stem + variant, suffix, f"{stem}.{suffix}.index{variant}.json"


def _plan(kind: Format, contents: Contents) -> list[OutputFile]:
    """`kind` is the format of each shard."""
    checkpoint, shards = contents.checkpoint, contents.part.shards
    if entries(checkpoint.root) is not checkpoint.root:
        raise bad_option("That selection is not a set of weights. Give -o a file's name.")
    held = values_of(checkpoint.root)
    if not held:
        raise bad_option("No weights are left to write. Drop fewer of them.")
    if kind is not SAFETENSORS:
        plan_storages(contents.tensors, contents.reshaped)
    groups = _split(held, shards, contents.options.max_shard_size)
    stem, suffix, index_name = _names(contents.part.weights, kind)
    files = []
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = _plan_shard(kind, group, contents)
        file.name = f"{stem}-{number:05}-of-{len(groups):05}.{suffix}"
        weight_map |= dict.fromkeys(group, posixpath.basename(file.name))
        files.append(file)
    index = _index(shards, weight_map, sum(map(_size, held.values())))
    return [*files, OutputFile([json.dumps(index, indent=2).encode() + b"\n"], index_name)]


def _plan_shard(kind: Format, group: dict[str, Node], contents: Contents) -> OutputFile:
    if kind is SAFETENSORS:
        return safetensors.plan_file(group, contents.checkpoint.metadata)
    root = Dict(node for pair in group.items() for node in pair)
    shard = Checkpoint(ZIP, {"data": Pickle(root, 3)})
    return plan_archive(shard, contents)


def _index(shards: Shards | None, weight_map: dict[str, str], size: int) -> dict[str, Any]:
    index: dict[str, Any] = dict(shards.index) if shards else {}
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    index["metadata"] = metadata | {"total_size": size}
    if len(weight_map) < len(index.get("weight_map", ())):  # only the model's code can recount
        index["metadata"].pop("total_parameters", None)
    return index | {"weight_map": weight_map}


def _snippet(kind: Format, loading: Loading) -> Snippet:
    """For shards that no library claims."""
    module, writer = (
        ("safetensors.torch", safetensors) if kind is SAFETENSORS else ("torch", torch_zip)
    )
    start, _, end = loading.names[0].rpartition("-00001-of-")
    pattern = os.path.join(glob.escape(loading.path), f"{glob.escape(start)}-*-of-{end}")
    shards = f"for f in glob.glob({quoted(pattern)})"
    line = f"{{k: v {shards} for k, v in {writer.load_call('f', loading)}.items()}}"
    return Snippet((f"import glob, {module}", line))


def _folder_of(shard: Writer, folder: Format) -> Writer:
    plan, snippet = partial(_plan, shard.format), partial(_snippet, shard.format)
    return shard._replace(format=folder, plan=plan, snippet=snippet, suffix=None)


PT_WRITER = _folder_of(torch_zip.WRITER, SHARDED_PT)
SAFETENSORS_WRITER = _folder_of(safetensors.WRITER, SHARDED_SAFETENSORS)
