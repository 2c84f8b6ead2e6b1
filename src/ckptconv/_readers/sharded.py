"""Reads a sharded Hugging Face model as one flat state dict."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model, Part, Shards
from .._checkpoint.structure import entries, fields, tensor_in, values_of
from .._errors import ReadError
from .._pickles.nodes import Dict, Pickle
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._tables import limits
from .._tables.formats import SAFETENSORS, SHARDED_PT, SHARDED_SAFETENSORS, ZIP, Format
from .._trees.source import HEAD_BYTES, Input, is_index_name
from .._trees.tree import Entry, Kind, Tree
from . import foreign
from .reader import Reader

CONFIG = "config.json"
_INDEX = re.compile(r".*\.(safetensors|bin)\.index.*\.json")
_WEIGHT_PREFIXES = ("model", "pytorch_model", "diffusion_pytorch_model")


def _index_name(found: Input) -> str | None:
    """Like `from_pretrained`, prefer safetensors, and the plain model to a variant."""
    if found.folder is None or found.name:
        return found.name if is_index_name(found.name) else None
    names = [
        e.name for e in found.folder.top() if _INDEX.fullmatch(e.name) and not e.is_finder_file
    ]
    return min(names, key=lambda name: (".bin." in name, len(name), name), default=None)


def _sniff(found: Input, *_: object) -> Format:
    return SHARDED_SAFETENSORS if ".safetensors." in (_index_name(found) or "") else SHARDED_PT


def read_json(blob: Blob, name: str) -> dict[str, Any]:
    data = blob.read_all(limits.DIRECTORY_BYTES, name)
    if data.count(b"[") + data.count(b"{") > limits.PICKLE_OBJECTS // 2:
        raise limits.exceeded(f"{name} has too many entries")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        if data and (refusal := foreign.refusal_by_head(data[:HEAD_BYTES])) is not None:
            raise ReadError(refusal.code, f"{name}: {refusal.message}") from None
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


def _read(found: Input, context: Context) -> Model:
    folder, index_name = found.folder, _index_name(found)
    assert folder is not None and index_name is not None
    listed = folder.get(index_name) or next(e for e in folder.top() if e.name == index_name)
    index = read_json(listed.open(context.files), index_name)
    names = _shard_names(index, index_name)
    _check_index_fits(folder, index_name, names)
    part = _scan(folder, Shards(index_name, index, SAFETENSORS, {}), names, context)
    held = fields(part.checkpoint.root)
    for key, name in index["weight_map"].items():
        if key not in held:
            raise _invalid(f"{name} lacks {key}, which {index_name} lists")
    model = Model(_sniff(found), [part])
    for entry in folder.walk(enter=lambda name: not _is_hidden(name)):
        if entry.name != index_name and entry.name not in names and not entry.is_finder_file:
            _add_other_file(model, entry, found.real, context.files)
    return model


def _check_index_fits(folder: Tree, index_name: str, names: list[str]) -> None:
    """When a model is uploaded again in other shards, its old index is often left behind."""
    if any(map(folder.get, names)):
        return
    suffix = Path(names[0]).suffix
    held = [e.name for e in folder.top() if e.name.endswith(suffix) and is_other_copy(e.name)]
    if held:
        raise ReadError(
            "damaged",
            f"{index_name} belongs to another copy of this model: {names[0]} is missing, and the "
            f"folder holds {held[0]} instead. If the original is like this, tell its publisher. "
            "To convert the files that are here, move the index out of the folder.",
        )


def _scan(folder: Tree, shards: Shards, names: list[str], context: Context) -> Part:
    """Gather every shard's tensors into one flat state dict."""
    merged = Pickle(Dict())
    checkpoint = Checkpoint(ZIP, {"data": merged})
    owners: dict[str, str] = {}
    for name in names:
        shard = _read_shard(folder, name, context)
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
    return Part(checkpoint, shards)


def _open(folder: Tree, name: str, files: Files) -> Blob:
    if (entry := folder.get(name)) is None:
        raise _invalid(f"the shard {name} is missing")
    return entry.open(files)


def _read_shard(folder: Tree, name: str, context: Context) -> Checkpoint:
    own = context._replace(budget=limits.Budget())
    blob = _open(folder, name, context.files)
    with _naming(name):
        shard = own.open_nested(blob)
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


def _is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".")


def _add_other_file(model: Model, entry: Entry, inside: Path | None, files: Files) -> None:
    link = entry.link
    if entry.kind is Kind.FOLDER and (link is None or _is_hidden(entry.name)):
        return
    # The Hub's cache links each file to its blobs folder. Any other link that leaves the model
    # could copy a private file into an output that is then shared.
    ours = link is None or inside is None or inside in link.parents or _is_hub_blob(link, inside)
    if ours and entry.kind is Kind.FILE and not is_other_copy(entry.name):
        model.files[entry.name] = entry.open(files)
    else:
        model.left_out.append(entry.name)


READER = Reader(lambda found: bool(found.folder and _index_name(found)), _read, _sniff)
