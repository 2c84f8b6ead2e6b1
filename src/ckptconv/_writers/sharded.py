"""Plans a folder of shards that `from_pretrained` opens."""

from __future__ import annotations

import glob
import json
import math
import os
import posixpath
from collections import defaultdict
from functools import partial
from typing import Any

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.model import Shards, WeightsName
from .._checkpoint.structure import entries, tensor_in, values_of
from .._errors import bad_option
from .._pickles.nodes import Dict, Node, Pickle
from .._report import Snippet
from .._streaming import activity
from .._tables import limits
from .._tables.formats import SAFETENSORS, SHARDED_PT, SHARDED_SAFETENSORS, ZIP, Format
from . import safetensors, torch_zip
from .pickled import plan_archive
from .storages import plan_storages
from .writer import Contents, Loading, OutputFile, Writer, quoted


def _size(node: Node) -> int:
    tensor = tensor_in(node)
    return math.prod(tensor.shape) * tensor.target.size if tensor else 0


def _split(held: dict[str, Node], limit: int | None) -> list[Dict]:
    """Group the tensors into shards of `limit` bytes, or without one, as the source had them."""
    groups: dict[object, Dict] = defaultdict(Dict)
    room = 0
    for name, node in held.items():
        key: object
        if limit is None:
            tensor = tensor_in(node)
            key = tensor.shard if tensor else ""
        else:
            if not groups or _size(node) > room:
                groups[len(groups)], room = Dict(), limit
            key, room = len(groups) - 1, room - _size(node)
        groups[key] += name, node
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
    groups = _split(values_of(checkpoint.root), contents.options.max_shard_size)
    if not groups:
        raise bad_option("No weights are left to write. Drop fewer of them.")
    if kind is not SAFETENSORS:
        plan_storages(contents.tensors, contents.reshaped)
    stem, suffix, index_name = _names(contents.part.weights, kind)
    files = []
    for number, group in enumerate(groups, 1):
        activity.note(f"Planning shard {number:,} of {len(groups):,}")
        files.append(_plan_shard(kind, group, contents))
        files[-1].name = f"{stem}-{number:05}-of-{len(groups):05}.{suffix}"
    index = _index(shards, groups, files)
    if len(index) > limits.INDEX_BYTES:
        raise limits.unreadable(f"its index would be over {limits.INDEX_BYTES // limits.MIB} MiB")
    return [*files, OutputFile([contents.files.kept(index)], index_name)]


def _plan_shard(kind: Format, group: Dict, contents: Contents) -> OutputFile:
    if kind is SAFETENSORS:
        return safetensors.plan_file(values_of(group), contents)
    return plan_archive(Checkpoint(ZIP, {"data": Pickle(group, 3)}), contents)


def _index(shards: Shards | None, groups: list[Dict], files: list[OutputFile]) -> bytes:
    weight_map: dict[str, str] = {}
    for group, file in zip(groups, files, strict=True):
        weight_map |= dict.fromkeys(group[::2], posixpath.basename(file.name))
    index: dict[str, Any] = dict(shards.index) if shards else {}
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    size = sum(_size(node) for group in groups for node in group[1::2])
    index["metadata"] = metadata | {"total_size": size}
    if shards and len(weight_map) < shards.listed:  # only the model's code can count them again
        index["metadata"].pop("total_parameters", None)
    return json.dumps(index | {"weight_map": weight_map}, indent=2).encode() + b"\n"


def _snippet(kind: Format, loading: Loading) -> Snippet:
    """For shards that no library claims."""
    module = "safetensors.torch" if kind is SAFETENSORS else "torch"
    writer = safetensors if kind is SAFETENSORS else torch_zip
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
