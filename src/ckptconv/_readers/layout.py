"""Which of a folder's files its library loads, going by their names."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from .._checkpoint.model import WeightsName
from .._errors import OptionError
from .._streaming.files import Files
from .._tables import libraries
from .._tables.targets import TARGETS
from .._trees.source import Source
from .._trees.tree import Entry, Kind
from .parts import is_named_as_checkpoint

_OURS = ".report.json"
_MODULES_WITH_WEIGHTS = ("Transformer", "Dense")  # of sentence-transformers


class Copy(NamedTuple):
    """One file, or one index, of a set of weights."""

    name: str
    weights: WeightsName


def has_library_stem(name: str) -> bool:
    """Whether a file is named as weights, a shard of them or their index."""
    base = posixpath.basename(name)
    stem = base.partition(".")[0].partition("-")[0]
    is_known = stem in libraries.STEMS or stem in libraries.STEMS.values()
    return is_known and bool({"bin", "safetensors"} & set(base.split(".")))


def is_copy_of_weights(name: str) -> bool:
    """Whether a file is a library's weights, a shard or an index, and not `model-extra.bin`."""
    whole = re.sub(r"-\d+-of-\d+(?=\.\w+$)", "", name)
    return has_library_stem(name) and WeightsName.of(whole) is not None


def implied_indexes(names: Collection[str]) -> dict[str, list[str]]:
    """For a library's shards that are its only weights: their missing index, and each name."""
    present = {weights.identity for name in names if (weights := WeightsName.of(name))}
    found = {}
    for shard in filter(None, (re.fullmatch(libraries.SHARD, name) for name in names)):
        stem, number, count, suffix = shard.groups()
        weights = WeightsName.of(stem + suffix)
        if weights is not None and weights.identity not in present:
            variant = f".{weights.variant}" if weights.variant else ""
            index = posixpath.join(weights.folder, f"{weights.stem}{suffix}.index{variant}.json")
            if index not in found:
                numbers = range(1, int(count) + 1)
                found[index] = [f"{stem}-{n:0{len(number)}}-of-{count}{suffix}" for n in numbers]
    return found


def for_other_runtimes(names: Collection[str], folders: Collection[str]) -> set[str]:
    """The exports of the weights in `folders`. A network with a name of its own is none."""

    def is_export(name: str, folder: str) -> bool:
        return re.fullmatch(libraries.OTHER_RUNTIMES, name.removeprefix(folder)) is not None

    found = set()
    for top in (posixpath.join(folder, "") for folder in folders):
        found |= {name for name in names if name.startswith(top) and is_export(name, top)}
        for own in (f"{top}{runtime}/" for runtime in libraries.RUNTIME_FOLDERS):
            inside = {name for name in names if name.startswith(own)}
            exports = {name for name in inside if is_export(posixpath.basename(name), "")}
            has_others = any(name.endswith(".onnx") for name in inside - exports)
            found |= exports if has_others else inside
    return found


def is_named_as_a_copy(name: str) -> bool:
    """Whether the name alone shows that a file is another copy of the main weights."""
    return re.fullmatch(libraries.OTHER_COPIES, name) is not None


def may_be_a_copy(name: str, in_pipeline: bool) -> bool:
    """Whether a file seems to repeat the weights: by name, in `original/` or atop a pipeline."""
    in_one_file = in_pipeline and "/" not in name and name.endswith((".ckpt", ".safetensors"))
    is_placed_so = in_one_file or name.partition("/")[0] in libraries.NEVER_LOADED
    is_another = re.search(libraries.SECOND_NETWORK, posixpath.basename(name))
    return is_named_as_a_copy(name) or (is_placed_so and not is_another)


def is_needed(name: str) -> bool:
    """Whether a model may not run without this file, as far as its name shows."""
    is_state = re.fullmatch(libraries.TRAINING_STATE, posixpath.basename(name))
    if is_state or re.fullmatch(libraries.DISTRIBUTED_STATE, name):
        return False
    return is_named_as_checkpoint(name) or re.fullmatch(libraries.NEEDED, name) is not None


def configs_beside(source: Source, files: Files) -> list[Entry]:
    """The configs that say how a single file is quantized, if it is named as weights."""
    has_other_stem = re.match(rf"({libraries.OTHER_STEMS})[.-]", source.name)
    if not has_library_stem(source.name) and not has_other_stem:
        return []
    found = (source.beside(name, files) for name in libraries.QUANTIZATION_CONFIGS)
    return [entry for entry in found if entry is not None and entry.kind is Kind.FILE]


def named_folders(pipeline: Any, modules: Any, names: Collection[str]) -> dict[str, bool]:
    """The folders in model_index.json and modules.json, and whether each should hold weights."""
    found = _pipeline_folders(pipeline, names) if isinstance(pipeline, dict) else {}
    return found | _module_folders(modules) if isinstance(modules, list) else found


def _pipeline_folders(pipeline: dict[str, Any], names: Collection[str]) -> dict[str, bool]:
    found = {}
    for folder, kind in pipeline.items():
        if isinstance(kind, list) and len(kind) == 2 and isinstance(kind[1], str):
            is_model = bool(re.search("Model|Autoencoder|Checker", kind[1]))
            found[folder] = is_model or f"{folder}/{libraries.CONFIG}" in names
    return found


def _module_folders(modules: list[Any]) -> dict[str, bool]:
    found = {}
    for module in modules:
        if isinstance(module, dict) and isinstance(module.get("path"), str):
            kind = str(module.get("type"))
            if not kind.endswith("Normalize"):  # which has no files
                found[module["path"].strip("./")] = kind.endswith(_MODULES_WITH_WEIGHTS)
    return found


def loaded_folders(names: Collection[str], named: Collection[str]) -> set[str]:
    """A folder with a config of its own can be loaded with `subfolder=`, or as an adapter."""
    marked = (posixpath.dirname(n) for n in names if posixpath.basename(n) in libraries.MARKERS)
    own = {folder for folder in marked if set(folder.split("/")).isdisjoint(libraries.NEVER_LOADED)}
    folders = map(posixpath.dirname, names) if libraries.MODULES in names else ()
    return {"", *named, *own, *filter(re.compile(libraries.MODULE_FOLDER).fullmatch, folders)}


def earlier_outputs(names: Collection[str]) -> set[str]:
    """What converting the folder file by file has left in it. Those would pass for variants."""
    outputs = [name.removesuffix(_OURS) for name in names if name.endswith(_OURS)]
    tagged = {name for name in outputs if not TARGETS.keys().isdisjoint(name.split(".")[1:])}
    inside = tuple(f"{name}/" for name in tagged)
    return {n for n in names if n.removesuffix(_OURS) in tagged or n.startswith(inside)}


def sets_of_weights(
    names: Collection[str], folders: set[str], index: str | None
) -> list[list[Copy]]:
    """Each set's copies, the best first. The root's main set leads. `index` is one to insist on."""
    found = [Copy(n, w) for n in names if (w := WeightsName.of(n)) and w.folder in folders]
    known = [copy for copy in found if copy.weights.family in libraries.STEMS]
    if index is not None:
        stem = index.split(".index.")[0].rsplit(".", 1)[0]
        odd = WeightsName("", stem, "", is_safetensors=False, is_index=True)
        known = [Copy(index, WeightsName.of(index) or odd), *(c for c in known if c.weights.folder)]
    elif not any(copy.weights.folder == "" for copy in known):
        known += [copy for copy in found if copy.weights.folder == ""][:1]
    sets: dict[tuple[str, str, str], list[Copy]] = {}
    for copy in sorted(known, key=_preference):
        sets.setdefault(copy.weights.identity, []).append(copy)
    return list(sets.values())


def _preference(copy: Copy) -> tuple[object, ...]:
    weights, stems = copy.weights, [*libraries.STEMS, copy.weights.family]
    kind = not weights.is_safetensors, not weights.is_index, weights.stem != weights.family
    return weights.folder, stems.index(weights.family), weights.variant, kind


def keep_variant(sets: list[list[Copy]], variant: str) -> list[list[Copy]]:
    """As diffusers does, a part that lacks the variant gives its plain weights."""
    wanted = "" if variant == libraries.PLAIN_VARIANT else variant
    present = {copies[0].weights.identity for copies in sets}
    if wanted not in (name for _, _, name in present):
        names = sorted({name or libraries.PLAIN_VARIANT for _, _, name in present})
        raise OptionError(
            "no-match", f"The model has no variant {variant}. It has: {', '.join(names) or 'none'}."
        )

    def is_kept(folder: str, family: str, own: str) -> bool:
        best = next((v for v in (wanted, "") if (folder, family, v) in present), own)
        return own == best

    return [copies for copies in sets if is_kept(*copies[0].weights.identity)]
