"""Finds what a model's own files say that it has, and it lacks."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from ..._checkpoint.model import Model, WeightsName
from ..._readers import layout
from ..._readers.json_file import json_or_none, object_or_empty
from ..._tables import libraries
from ..._tables.findings import WARNING
from ..._trees.source import is_index_name
from ..conversion import WholeConversion

_Gaps = Iterator[tuple[str, str]]  # each is a path and a message


def find_missing_parts(whole: WholeConversion) -> None:
    model = whole.model
    if not model.is_whole:
        return
    links = [entry.name for entry in model.packing.entries] if model.packing else []
    names = {*model.files, *links, *(part.name for part in model.parts)}
    said = {remark.path for remark in model.remarks}
    for find in (_named_parts, _main_weights, _own_code, _shards, _offline_config):
        for path, message in find(model, names):
            if any(f"{name}/".startswith(f"{path}/") for name in model.dropped):
                advice = "Give that part to the model as you load it."
                whole.find("missing-part", path, message, WARNING, advice)
            elif path not in said:
                whole.find("missing-part", path, message, ways=("best-effort",))


def _configs(model: Model, base_name: str) -> Iterator[tuple[str, Any]]:
    """Each file of that name, with its folder."""
    for name, blob in model.files.items():
        if posixpath.basename(name) == base_name:
            yield posixpath.dirname(name), json_or_none(blob)


def _with_weights(model: Model) -> set[str]:
    """The folders that hold weights under a name which a library looks for."""
    named = (p.name for p in model.parts if p.weights or layout.has_library_stem(p.name))
    return set(map(posixpath.dirname, named))


def _named_parts(model: Model, names: set[str]) -> _Gaps:
    filled = {posixpath.dirname(name) for name in names}
    pipelines = [(top, index, None) for top, index in _configs(model, libraries.PIPELINE)]
    stacks = [(top, None, modules) for top, modules in _configs(model, libraries.MODULES)]
    for top, pipeline, modules in pipelines + stacks:
        inside = {name.removeprefix(f"{top}/") for name in names}
        for own, has_weights in layout.named_folders(pipeline, modules, inside).items():
            folder = posixpath.join(top, own).rstrip("/")
            config = libraries.CONFIG if has_weights else libraries.PART_CONFIGS.get(own)
            if pipeline and folder not in filled and config in inside:
                folder = top  # diffusers looks there next
            if has_weights and folder not in _with_weights(model):
                yield folder, "The model names this part, but has no weights for it."
            elif folder not in filled:
                yield folder, "The model names this part, but has no files for it."
            elif config and (path := posixpath.join(folder, config)) not in names:
                yield path, "The model names this part, but has no config for it."


def _main_weights(model: Model, _: set[str]) -> _Gaps:
    """A model's own code may keep its main weights under any name, except that of a head."""
    others = (posixpath.basename(part.name) for part in model.parts)
    is_spare = re.compile(f"{libraries.SECOND_NETWORK}|{libraries.TRAINING_STATE}").search
    if not _with_weights(model) and all(map(is_spare, others)):
        for folder, config in _configs(model, libraries.CONFIG):
            if isinstance(config, dict) and "transformers_version" in config:
                yield folder, "This is a model of Transformers, but its main weights are not here."


def _own_code(model: Model, names: set[str]) -> _Gaps:
    """Missing files of the model's code. An `owner/name--module.Class` is in another repository."""
    for folder, config in _configs(model, libraries.CONFIG):
        if not isinstance(config, dict):
            continue
        is_native = str(config.get("model_type")) in libraries.NOW_IN_TRANSFORMERS
        mapped = None if is_native else config.get("auto_map")
        targets = mapped.items() if isinstance(mapped, dict) else ()
        modules = (
            match[1]
            for auto, target in targets
            if auto.startswith(("AutoConfig", "AutoModel"))
            and (match := re.fullmatch(r"(\w+)\.\w+", str(target)))
        )
        for name in dict.fromkeys(posixpath.join(folder, f"{module}.py") for module in modules):
            if name not in names:
                yield name, "The model's config names this file of its code, but it is not here."


def _shards(model: Model, names: set[str]) -> _Gaps:
    """Missing shards and indexes, where no reader has followed an index, as in an archive."""
    for name in filter(is_index_name, model.files):
        weights, listed = WeightsName.of(name), object_or_empty(model.files[name]).get("weight_map")
        shards = dict.fromkeys(map(str, listed.values())) if isinstance(listed, dict) else {}
        paths = [posixpath.join(posixpath.dirname(name), shard) for shard in shards]
        is_stale = names.isdisjoint(paths) and posixpath.dirname(name) in _with_weights(model)
        if weights and not is_stale and not layout.is_named_as_a_copy(name):
            yield from ((path, f"{name} lists this shard.") for path in paths if path not in names)
    loose = [part.name for part in model.parts if part.weights is None]
    for index in layout.implied_indexes([*model.files, *loose]):
        if not layout.is_named_as_a_copy(index):
            yield index, "The model's shards have no index, so its library cannot find them."


def _offline_config(model: Model, names: set[str]) -> _Gaps:
    if model.is_offline and model.parts[0].weights and names.isdisjoint(libraries.MARKERS):
        yield libraries.CONFIG, "The cache has these weights, but no config for them."
