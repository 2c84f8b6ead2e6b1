"""Reads a model's folder: each of its files is converted, copied or left out."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from typing import Any

from .._checkpoint.checkpoint import Remark
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model, Part, WeightsName
from .._checkpoint.patterns import file_patterns
from .._errors import ReadError, bad_option
from .._streaming.blobs import Blob
from .._tables import libraries, limits
from .._tables.formats import MODEL_FOLDER, SHARDED_PT, Format
from .._trees.source import Input, is_index_name
from .._trees.tree import Entry, Kind, Tree
from . import folder_listing, layout, parts, sharded
from .json_file import json_or_none, object_or_empty, read_json
from .layout import Copy
from .reader import Reader

_SMALL_BYTES = 100_000_000
_CONFIG_KEYS = ("model_type", "architectures", "architecture", "_class_name", "peft_type")


def is_sharded(found: Input) -> bool:
    if found.folder is None or found.name:
        return found.folder is not None and is_index_name(found.name)
    names = [entry.name for entry in found.folder.top() if not entry.is_finder_file]
    has_index = any(weights and weights.is_index for weights in map(WeightsName.of, names))
    return has_index or bool(layout.implied_indexes(names))


def is_model(folder: Tree) -> bool:
    markers = map(folder.get, libraries.MARKERS)
    return any(entry and entry.kind is not Kind.FOLDER for entry in markers)


def _sniff(found: Input, *_: object) -> Format:
    return SHARDED_PT if is_sharded(found) else MODEL_FOLDER


def _read(found: Input, context: Context) -> Model:
    assert found.folder is not None
    model = _Folder(found, found.folder, context).read()
    model.is_offline = found.is_offline
    if found.is_offline:
        message = "The Hub was not asked, so only the files in the cache were read."
        model.remarks.append(Remark("offline", "", message))
    return model


class _Folder:
    def __init__(self, found: Input, tree: Tree, context: Context) -> None:
        self._found = found
        self._tree = tree
        self._context = context
        self._model = Model(_sniff(found), [], is_whole=context.wanted.whole is not False)
        # `_rest` has the files that are not yet converted, copied or left out.
        self._rest, self._model.left_out = folder_listing.list_folder(tree)
        pipeline = json_or_none(self._peek(libraries.PIPELINE))
        modules = json_or_none(self._peek(libraries.MODULES))
        self._named = layout.named_folders(pipeline, modules, self._rest)
        folder_listing.enter_links(self._rest, found.real, self._named)
        self._implied: dict[str, list[str]] = {}
        self._loaded = layout.loaded_folders(self._rest, self._named)

    def read(self) -> Model:
        model, wanted = self._model, self._context.wanted
        self._leave_out(layout.earlier_outputs(self._rest))
        for name in list(self._rest):
            if used := file_patterns(wanted.drop, name):
                model.patterns_used.update(used)
                model.dropped.append(name)
                self._leave_out([name])
        sets = self._sets_of_weights()
        folders = {"", *(copies[0].weights.folder for copies in sets)} if sets else ()
        self._leave_out(layout.for_other_runtimes(self._rest, folders))
        if not model.is_whole:
            return self._read_main_weights(sets)
        if self._context.files.wants_data:
            self._fetch_small_files()
        for copies in sets:
            self._add_weights(copies)
        self._leave_out_other_copies()
        for entry in self._rest.values():
            self._add_other_file(entry)
        return self._finished()

    def _peek(self, name: str) -> Blob | None:
        entry = self._rest.get(name)
        return entry.open(self._context.files) if entry and entry.kind is Kind.FILE else None

    def _leave_out(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            del self._rest[name]
            self._model.left_out.append(name)

    def _sets_of_weights(self) -> list[list[Copy]]:
        self._implied = layout.implied_indexes(self._rest)
        names = [*self._rest, *self._implied]
        sets = layout.sets_of_weights(names, self._loaded, self._found.name or None)
        own = object_or_empty(self._peek(libraries.CONFIG)).get("transformers_weights")
        if isinstance(own, str) and own in self._rest and "/" not in own and not self._found.name:
            odd = WeightsName("", own.rpartition(".")[0], "", is_safetensors=True, is_index=False)
            weights = WeightsName.of(own) or odd
            sets = [[Copy(own, weights)], *(s for s in sets if own not in dict(s))]
        variant = self._context.wanted.variant
        return layout.keep_variant(sets, variant) if variant else sets

    def _fetch_small_files(self) -> None:
        """Before the weights, so that a cache that has those has the rest too."""
        for name, entry in self._rest.items():
            is_small = isinstance(entry.content, Blob) and entry.content.size < _SMALL_BYTES
            if is_small and not parts.is_named_as_checkpoint(name):
                entry.open(self._context.files).fetch()

    def _read_main_weights(self, sets: list[list[Copy]]) -> Model:
        if not sets or sets[0][0].weights.folder:
            held = [name for name in self._rest if parts.is_named_as_checkpoint(name)]
            if not held:
                raise _no_checkpoint(self._model, self._rest)
            raise bad_option(
                f"This model has no one set of weights to make a file of. Name one of its files, "
                f"such as {held[0]}, or give -o a folder's name."
            )
        self._add_weights(sets[0])
        for name in (*libraries.MARKERS, *libraries.QUANTIZATION_CONFIGS):
            if (blob := self._peek(name)) is not None:
                self._model.files[name] = blob
        self._leave_out(self._rest)
        return self._finished()

    def _add_weights(self, copies: list[Copy]) -> None:
        """Where a clone has fetched just the main weights, the others are only pointers."""
        try:
            self._model.parts.append(self._read_best(copies))
        except ReadError as error:
            folder = copies[0].weights.folder
            read = {part.weights.folder for part in self._model.parts if part.weights}
            is_main = copies[0].weights.family == self._main_family()
            is_extra = is_main and (folder in read or ("" in read and folder not in self._named))
            if not is_extra or error.code != "not-a-checkpoint":
                raise
            self._leave_out(copy.name for copy in copies if copy.name in self._rest)

    def _main_family(self) -> str:
        return next((part.weights.family for part in self._model.parts if part.weights), "")

    def _read_best(self, copies: list[Copy]) -> Part:
        (name, weights), others = copies[0], copies[1:]
        if name in self._implied:
            if self._model.is_whole:
                self._model.supplied.append(name)
            return self._read_shards(copies[0], {"weight_map": {}}, self._implied[name])
        entry = self._rest.get(name) or self._tree.get(name)
        assert entry is not None
        blob = entry.open(self._context.files)
        if not weights.is_index:
            part = parts.read_part(blob, name, self._context, weights)
        else:
            index = read_json(blob, name, limits.INDEX_BYTES)
            shards = sharded.shard_names(index, name)
            if others and (not any(map(self._tree.get, shards)) or _outranks(others[0], shards)):
                return self._read_best(others)
            part = self._read_shards(copies[0], index, shards)
        self._rest.pop(entry.name, None)
        return part

    def _read_shards(self, copy: Copy, index: dict[str, Any], shards: list[str]) -> Part:
        part = sharded.read_shards(
            self._tree, copy.name, index, shards, copy.weights, self._context
        )
        for shard in shards:
            self._rest.pop(shard, None)
        return part

    def _leave_out_other_copies(self) -> None:
        """The library might open these unconverted weights in place of ours."""
        folders = {part.weights.folder for part in self._model.parts if part.weights}
        others = [n for n in self._rest if posixpath.dirname(n) in folders]
        self._leave_out(filter(layout.is_copy_of_weights, others))

    def _add_other_file(self, entry: Entry) -> None:
        name, model = entry.name, self._model
        blob = entry.open(self._context.files) if entry.kind is Kind.FILE else None
        if blob is None or not self._may_follow(entry, blob):
            self._do_without(entry, parts.ONLY_A_LINK)
        elif parts.is_pointer(blob):
            self._do_without(entry, parts.ONLY_A_POINTER)
        elif re.fullmatch(libraries.DISTRIBUTED_STATE, name):
            model.files[name] = blob
        else:
            self._add_readable(name, blob)

    def _add_readable(self, name: str, blob: Blob) -> None:
        """Beside sound weights, a file that cannot be read is one that the user may do without."""
        model = self._model
        try:
            parts.add_file(model, name, blob, self._context)
        except ReadError as error:
            if not self._main_family() or error.code not in parts.UNREADABLE:
                raise
            if self._may_be_a_copy(name):
                model.left_out.append(name)
            else:
                model.files[name] = blob
                model.remarks.append(Remark("not-converted", name, error.message))

    def _may_follow(self, entry: Entry, blob: Blob) -> bool:
        """What is plainly a checkpoint or a model's config is no private file."""
        if folder_listing.stays_inside(entry, self._found.real):
            return True
        if entry.base_name in libraries.MARKERS:
            return not object_or_empty(blob).keys().isdisjoint(_CONFIG_KEYS)
        return parts.is_named_as_checkpoint(entry.name) and parts.starts_as_checkpoint(blob)

    def _may_be_a_copy(self, name: str) -> bool:
        in_pipeline = self._tree.has_file(libraries.PIPELINE)
        return bool(self._main_family()) and layout.may_be_a_copy(name, in_pipeline)

    def _do_without(self, entry: Entry, why: str) -> None:
        self._model.left_out.append(entry.name)
        names = folder_listing.names_behind(entry)
        if any(layout.is_needed(name) and not self._may_be_a_copy(name) for name in names):
            self._model.remarks.append(Remark("missing-part", entry.name, why))

    def _finished(self) -> Model:
        model = self._model
        names = [posixpath.basename(part.name) for part in model.parts]
        if all(re.fullmatch(libraries.TRAINING_STATE, name) for name in names):
            raise _no_checkpoint(model, model.files)
        main = model.parts[0]
        if (main.weights and not main.weights.folder) or len(model.parts) == 1:
            main.label = ""
        return model


def _outranks(copy: Copy, shards: list[str]) -> bool:
    """Transformers takes a single file before an index. diffusers takes the index."""
    is_alike = copy.weights.is_safetensors == shards[0].endswith(".safetensors")
    return is_alike and copy.weights.family == "model" and copy.name not in shards


def _is_container(name: str) -> bool:
    return parts.is_packed(name) or posixpath.basename(name) == ".metadata"


def _no_checkpoint(model: Model, names: Iterable[str]) -> ReadError:
    for remark in model.remarks:
        if parts.is_named_as_checkpoint(remark.path):
            return ReadError("not-a-checkpoint", f"{remark.path}: {remark.message}")
    if (other := next(filter(_is_container, names), None)) is not None:
        return ReadError(
            "no-checkpoint",
            f"This model has no weights under a library's name. If they are in "
            f"{other.removesuffix('/.metadata')}, add that to the path.",
        )
    return ReadError(
        "no-checkpoint",
        "This model has no PyTorch weights. If it is only in another format, such as ONNX or GGUF, "
        "use that format's own runtime.",
    )


SHARDED = Reader(is_sharded, _read, _sniff)
READER = Reader(
    lambda found: found.folder is not None and (found.is_repository or is_model(found.folder)),
    _read,
    _sniff,
)
