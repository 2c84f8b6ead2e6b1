"""Plans a folder of shards that `from_pretrained` opens."""

from __future__ import annotations

import json
import math
from typing import Any

from .._checkpoint.model import Checkpoint, Shards
from .._checkpoint.structure import tensor_in, values_of
from .._checkpoint.tensors import Tensor
from .._errors import bad_option
from .._pickles.nodes import Dict, Node, Pickle
from .._streaming.parts import Stream
from . import safetensors
from .torch_writer import Planned, plan_archive


def plan_safetensors(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Planned:
    parts = safetensors.plan(tensors, metadata)
    return Planned(parts, tensors={"data": list(tensors.values())}, keys=list(tensors))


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


def _names(shards: Shards | None, kind: str) -> tuple[str, str, str]:
    """The shards' stem and suffix, and the index's name."""
    suffix = "safetensors" if kind == "safetensors" else "bin"
    stem, tail = "model", "json"
    if shards is not None:
        head, _, tail = shards.index_name.partition(".index.")
        stem = head.rpartition(".")[0] or head
    if stem in ("model", "pytorch_model") and (shards is None or shards.format != kind):
        stem = "model" if kind == "safetensors" else "pytorch_model"
    variant = tail.removesuffix("json").rstrip(".")
    return f"{stem}.{variant}".rstrip("."), suffix, f"{stem}.{suffix}.index.{tail}"


def _json(value: dict[str, Any]) -> Planned:
    return Planned([json.dumps(value, indent=2).encode() + b"\n"])


def plan_folder(
    checkpoint: Checkpoint, kind: str, limit: int | None, clamp: bool
) -> dict[str, Planned]:
    """The root must be a flat dict."""
    shards, held = checkpoint.shards, values_of(checkpoint.root)
    if not held:
        raise bad_option("No weights are left to write. Drop fewer of them.")
    groups = _split(held, shards, limit)
    stem, suffix, index_name = _names(shards, kind)
    files = {
        name: Planned([Stream(blob)]) for name, blob in (shards.files if shards else {}).items()
    }
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = f"{stem}-{number:05}-of-{len(groups):05}.{suffix}"
        weight_map |= dict.fromkeys(group, name)
        if kind == "safetensors":
            files[name] = plan_safetensors(group, checkpoint.metadata)
        else:
            root = Dict(node for pair in group.items() for node in pair)
            files[name] = plan_archive(Checkpoint("zip", {"data": Pickle(root, 3)}), clamp)

    index: dict[str, Any] = dict(shards.index) if shards else {}
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    index["metadata"] = metadata | {"total_size": sum(map(_size, held.values()))}
    if len(weight_map) < len(index.get("weight_map", ())):  # only the model's code can recount
        index["metadata"].pop("total_parameters", None)
    index["weight_map"] = weight_map
    files[index_name] = _json(index)
    return files
