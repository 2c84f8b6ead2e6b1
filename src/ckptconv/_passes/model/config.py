"""A model's config.json sets the dtype and device at loading, so it must follow the weights."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._readers.json_file import object_or_empty, read_json
from ..._readers.layout import has_library_stem
from ..._streaming.blobs import Blob
from ..._streaming.files import reading
from ..._tables.libraries import CONFIG
from ..._tables.words import GPU, means_device
from ..._trees.tree import Kind
from ..conversion import Conversion, WholeConversion
from ..portable.devices import is_home
from .left_out import note_part_of_model

_LONGEST_PATH = 200  # sections that lie deeper are not searched


class _Edit(NamedTuple):
    path: str
    old: str
    new: str


def update_configs(whole: WholeConversion) -> None:
    model = whole.model
    if not model.is_whole:
        return
    for name in model.files:
        folder, base = posixpath.split(name)
        if base != CONFIG:
            continue
        beside = [c for c in whole.parts if posixpath.dirname(c.part.name) == folder]
        is_loaded = any(each.part.weights for each in beside)
        blob = model.files[name]
        config = read_json(blob, name) if is_loaded else object_or_empty(blob)
        parts = beside or whole.parts
        if edits := _retype(name, config, parts) + _move_devices(name, config, parts[0]):
            model.files[name] = as_json(config)
        for edit in edits:
            whole.change("config", *edit)


def as_json(config: dict[str, Any]) -> Blob:
    return Blob.of(json.dumps(config, indent=2).encode() + b"\n")


def check_config_beside(whole: WholeConversion) -> None:
    """A model's one file, converted as a file, leaves its config.json as it is."""
    source = whole.source
    if whole.model.format.is_folder or not has_library_stem(source.name):
        return
    with reading(wants_data=False) as files:
        beside = source.beside(CONFIG, files)
        blob = beside.open(files) if beside and beside.kind is Kind.FILE else None
        config = object_or_empty(blob)
    if edits := _retype(CONFIG, config, whole.parts):
        old = edits[0].old
        message = f"The {CONFIG} beside this file says {old}, so from_pretrained would cast back."
        note_part_of_model(whole, source.folder, message)


def _move_devices(name: str, config: dict[str, Any], part: Conversion) -> list[_Edit]:
    edits = []
    for path, section in _sections(f"{name}:", config):
        for key, value in section.items():
            is_gpu = isinstance(value, str) and GPU.fullmatch(value) and not is_home(part, value)
            if is_gpu and means_device(path + key):
                section[key] = part.home
                edits.append(_Edit(path + key, value, part.home))
    return edits


def _retype(name: str, config: dict[str, Any], parts: list[Conversion]) -> list[_Edit]:
    """Where --keep has spared all of the weights, only the target's casts apply."""
    wanted = parts[0].options.wanted_dtype
    is_cast = any(t.target is wanted for part in parts for t in part.inventory.tensors)
    chosen = parts[0].named_casts if is_cast else parts[0].target.casts
    casts = {old.name: new.name for old, new in chosen.items() if not old.is_float8}
    edits = []
    for path, section in _sections(f"{name}:", config):
        for key, value in section.items():
            old = value.removeprefix("torch.") if isinstance(value, str) else None
            if key in ("dtype", "torch_dtype") and old in casts:
                section[key] = casts[old]
                edits.append(_Edit(path + key, old, casts[old]))
    return edits


def _sections(path: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dict in a config, except a quantization's, whose dtypes are not the weights'."""
    if isinstance(value, dict):
        yield path, value
    inside = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in inside:
        is_searched = isinstance(item, dict | list) and "quantization" not in str(key)
        if is_searched and len(path) < _LONGEST_PATH:
            yield from _sections(f"{path}{key}.", item)
