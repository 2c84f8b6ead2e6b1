"""Reads a sharded Hugging Face model as one flat state dict."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import _limits as limits
from .._checkpoint.dialect import Context
from .._checkpoint.model import Checkpoint, Shards
from .._checkpoint.structure import entries, tensor_in, values_of
from .._errors import ReadError
from .._pickles.nodes import Dict, Pickle
from .._streaming.blobs import Blob
from .._streaming.files import Files
from . import foreign

CONFIG = "config.json"
INDEX_SUFFIX = ".index.json"
_WEIGHT_PREFIXES = ("model", "pytorch_model", "diffusion_pytorch_model")


def find_index(folder: Path) -> Path | None:
    """Like `from_pretrained`, prefer safetensors, and the plain model to a variant."""
    found = [*folder.glob("*.safetensors.index*.json"), *folder.glob("*.bin.index*.json")]
    found = [path for path in found if not path.name.startswith("._")]
    return min(found, key=lambda p: (".bin." in p.name, len(p.name), p.name), default=None)


def read_json(blob: Blob, name: str) -> dict[str, Any]:
    data = blob.read_all(limits.DIRECTORY_BYTES, name)
    if data.count(b"[") + data.count(b"{") > limits.PICKLE_OBJECTS // 2:
        raise limits.exceeded(f"{name} has too many entries")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        with _naming(name):
            if data:
                foreign.refuse_head(data[:1024])
        raise ReadError(
            "damaged", f"{name} is not valid JSON ({error}). Correct it, or download it again."
        ) from None
    if not isinstance(value, dict):
        raise _invalid(f"{name} does not hold a JSON object")
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):  # json writes less deep than it reads
        contents = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list)]
    if level:
        raise limits.exceeded(f"{name} nests more than {limits.JSON_DEPTH} levels deep")
    return value


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Say which of the model's files an error is about."""
    try:
        yield
    except ReadError as error:
        raise ReadError(error.code, f"{name}: {error.message}") from None


def _invalid(what: str) -> ReadError:
    return ReadError("damaged", f"The sharded model is damaged: {what}. Download it again.")


def _shard_names(index: dict[str, Any], name: str) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise _invalid(f"{name} has no weight_map")
    for key, shard in weight_map.items():
        if not isinstance(shard, str) or not shard:
            raise _invalid(f"{name} gives no file name for {key}")
        if not shard.isprintable() or not shard.strip(".") or set(shard) & set("/\\:"):
            raise _invalid(f"{name} names a shard outside its own folder")
    return sorted(set(weight_map.values()))


def read(path: Path, context: Context) -> Checkpoint:
    """`path` is the index file."""
    index = read_json(context.files.open(path), path.name)
    names = _shard_names(index, path.name)
    merged = Pickle(Dict())
    checkpoint = Checkpoint("sharded", {"data": merged})
    owners: dict[str, str] = {}
    home, kinds = {}, set()
    for name in names:
        shard = _read_shard(path.parent / name, context)
        kinds.add(shard.format)
        checkpoint.metadata |= shard.metadata
        merged.names |= shard.names
        merged.basic &= shard.pickles["data"].basic
        items = entries(shard.root)
        held = values_of(items)
        if items is None or len(held) * 2 != len(items):
            raise _invalid(f"{name} is not a state dict")
        for key, value in held.items():
            if owners.setdefault(key, name) != name:
                raise _invalid(f"{key} is in both {owners[key]} and {name}")
            merged.root += key, value
            home[id(tensor_in(value))] = name
    for key, name in index["weight_map"].items():
        if key not in owners:
            raise _invalid(f"{name} lacks {key}, which {path.name} lists")

    kind = "safetensors" if kinds == {"safetensors"} else "pt"
    files, left_out = _other_files(path, {path.name, *names}, context.files)
    checkpoint.shards = Shards(path.name, index, kind, home, files, left_out)
    return checkpoint


def _read_shard(path: Path, context: Context) -> Checkpoint:
    if not os.path.exists(path):
        raise _invalid(f"the shard {path.name} is missing")
    own = replace(context, budget=limits.Budget())
    with _naming(path.name):
        shard = own.open_nested(context.files.open(path))
    context.budget.spend(steps=own.budget.steps // 4, objects=own.budget.objects // 4)
    return shard


def is_other_copy(name: str) -> bool:
    """`from_pretrained` might open these unconverted weights in place of ours."""
    stem = name.partition(".")[0].partition("-")[0]
    return stem in _WEIGHT_PREFIXES and bool({"bin", "safetensors"} & set(name.split(".")))


def _is_hub_blob(real: Path, folder: Path) -> bool:
    """Whether a link from `folder` ends in the store of a Hugging Face cache."""
    if real.parent.name == "blobs" and real.parent.parent.name.startswith("models--"):
        return True
    caches = (p.parent for p in folder.parents if p.name.startswith("models--"))
    return any(cache / "blobs" in real.parents for cache in caches)


def _other_files(index: Path, taken: set[str], files: Files) -> tuple[dict[str, Blob], list[str]]:
    folder = index.parent
    inside = folder.resolve()
    found, left_out = {}, []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in sorted(names + links):
            path = Path(parent, name)
            relative = path.relative_to(folder).as_posix()
            if relative in taken or name == ".DS_Store" or name.startswith("._"):
                continue
            # The Hub's cache links each file to its blobs folder. Any other link that leaves the
            # model could copy a private file into an output that is then shared.
            real = Path(os.path.realpath(path))
            ours = inside in real.parents or _is_hub_blob(real, inside)
            if ours and path.is_file() and not is_other_copy(relative):
                found[relative] = files.open(path)
            else:
                left_out.append(relative)
    return found, left_out
