"""Reads a model's folder: each of its files is converted, copied or left out."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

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
from . import layout, parts, sharded
from .json_file import json_or_none, object_or_empty, read_json
from .layout import Copy
from .reader import Reader

_SMALL = 100_000_000
_LINK = "This is a link to a folder or out of the model, or not a plain file, so it is left out."
_NOT_LOADED = (
    "This is not among the weights that the model's library is known to load, so it stays as it is."
)


def is_sharded(found: Input) -> bool:
    if found.folder is None or found.name:
        return found.folder is not None and is_index_name(found.name)
    names = (WeightsName.of(entry.name) for entry in found.folder.top() if not entry.is_finder_file)
    return any(name and name.is_index for name in names)


def is_model(folder: Tree, inside: str = "") -> bool:
    return any(folder.has_file(posixpath.join(inside, name)) for name in libraries.MARKERS)


def _sniff(found: Input, *_: object) -> Format:
    return SHARDED_PT if is_sharded(found) else MODEL_FOLDER


def _read(found: Input, context: Context) -> Model:
    assert found.folder is not None
    model = _Folder(found, found.folder, context).read()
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
        listed = tree.walk(enter=lambda name: not _is_hidden(name))
        # Those whose fate is not yet settled.
        self._rest = {e.name: e for e in listed if not e.is_finder_file and _counts(e)}
        pipeline, modules = map(self._peek, (libraries.PIPELINE, libraries.MODULES))
        self._named = layout.named_folders(
            json_or_none(pipeline), json_or_none(modules), self._rest
        )
        self._loaded = layout.loaded_folders(self._rest, self._named)

    def read(self) -> Model:
        model, wanted = self._model, self._context.wanted
        self._leave_out(layout.earlier_outputs(self._rest))
        for name in list(self._rest):
            if used := file_patterns(wanted.drop, name):
                model.patterns_used.update(used)
                self._leave_out([name])
        sets = self._sets_of_weights()
        if sets:
            self._leave_out(n for n in self._rest if re.fullmatch(libraries.OTHER_FRAMEWORKS, n))
        if not model.is_whole:
            return self._read_main_weights(sets)
        self._fetch_small_files()
        for copies in sets:
            self._add_weights(copies)
        self._leave_out_other_copies()
        self._add_other_files(converts_all=not sets)
        return self._finished()

    def _peek(self, name: str) -> Blob | None:
        entry = self._rest.get(name)
        return entry.open(self._context.files) if entry and entry.kind is Kind.FILE else None

    def _leave_out(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            del self._rest[name]
            self._model.left_out.append(name)

    def _sets_of_weights(self) -> list[list[Copy]]:
        sets = layout.sets_of_weights(self._rest, self._loaded, self._found.name or None)
        own = object_or_empty(self._peek(libraries.CONFIG)).get("transformers_weights")
        if isinstance(own, str) and own in self._rest and "/" not in own and not self._found.name:
            weights = WeightsName.of(own) or WeightsName(
                "", own.rpartition(".")[0], "", True, False
            )
            sets = [[Copy(own, weights)], *(s for s in sets if own not in dict(s))]
        variant = self._context.wanted.variant
        return layout.keep_variant(sets, variant) if variant else sets

    def _fetch_small_files(self) -> None:
        """Before the weights, so that a cache that has those has the rest too."""
        for name, entry in self._rest.items() if self._context.files.wants_data else ():
            is_small = isinstance(entry.content, Blob) and entry.content.size < _SMALL
            if is_small and not parts.is_named_as_checkpoint(name):
                entry.open(self._context.files).fetch()

    def _read_main_weights(self, sets: list[list[Copy]]) -> Model:
        if not sets or sets[0][0].weights.folder:
            held = [name for name in self._rest if parts.is_named_as_checkpoint(name)]
            if not held:
                raise _no_checkpoint(self._rest)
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
            is_extra = folder in read or ("" in read and folder not in self._named)
            if not is_extra or error.code != "not-a-checkpoint":
                raise
            self._leave_out(copy.name for copy in copies)
            message = f"This was left out. {error.message}"
            self._model.remarks.append(Remark("missing-part", copies[0].name, message))

    def _read_best(self, copies: list[Copy]) -> Part:
        (name, weights), others = copies[0], copies[1:]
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
            part = sharded.read_shards(self._tree, name, index, shards, weights, self._context)
            for shard in shards:
                self._rest.pop(shard, None)
        self._rest.pop(entry.name, None)
        return part

    def _leave_out_other_copies(self) -> None:
        """The library might open these unconverted weights in place of ours."""
        folders = {part.weights.folder for part in self._model.parts if part.weights}
        others = [n for n in self._rest if posixpath.dirname(n) in folders]
        self._leave_out(filter(layout.is_copy_of_weights, others))

    def _add_other_files(self, converts_all: bool) -> None:
        """With no weights under a library's name, only the model's own code knows what it loads."""
        model = self._model
        for name, entry in self._rest.items():
            if entry.kind is not Kind.FILE or not _is_ours(entry, self._found.real):
                model.left_out.append(name)
                model.remarks.append(Remark("link-left-out", name, _LINK))
                continue
            blob, is_checkpoint = (
                entry.open(self._context.files),
                parts.is_named_as_checkpoint(name),
            )
            folder, base = posixpath.split(name)
            is_state = folder in self._loaded and re.fullmatch(libraries.TRAINING_STATE, base)
            is_pointer = is_state and not converts_all and blob.read(0, 16) == b"version https://"
            if is_pointer:
                model.remarks.append(
                    Remark("missing-part", name, "This is only a Git LFS pointer.")
                )
            elif is_checkpoint and (is_state or converts_all):
                if (part := parts.part_or_none(blob, name, self._context)) is not None:
                    model.parts.append(part)
                    continue
            elif _is_container(name) or (is_checkpoint and not name.endswith(".model")):
                model.remarks.append(Remark("not-converted", name, _NOT_LOADED))
            model.files[name] = blob

    def _finished(self) -> Model:
        model = self._model
        is_only_state = all(
            re.fullmatch(libraries.TRAINING_STATE, part.name) for part in model.parts
        )
        if not model.parts or (is_only_state and any(map(_is_container, model.files))):
            raise _no_checkpoint(model.files)
        main = model.parts[0]
        if (main.weights and not main.weights.folder) or len(model.parts) == 1:
            main.label = ""
        if model.is_whole:
            model.remarks += self._missing_parts()
        return model

    def _missing_parts(self) -> list[Remark]:
        held = {posixpath.dirname(part.name) for part in self._model.parts}
        empty = [
            folder
            for folder, has_weights in self._named.items()
            if has_weights and folder not in held
        ]
        remarks = [
            Remark("missing-part", f, "The model names this part, but has no weights for it.")
            for f in empty
        ]
        for part in self._model.parts:
            if part.weights is None and re.search(r"-0*1-of-\d+\.", part.name):
                remarks.append(
                    Remark("missing-part", part.name, "This is a shard, but its index is missing.")
                )
        return remarks


def _outranks(copy: Copy, shards: list[str]) -> bool:
    """Transformers takes a single file before an index. diffusers takes the index."""
    is_alike = copy.weights.is_safetensors == shards[0].endswith(".safetensors")
    return is_alike and copy.weights.family == "model" and copy.name not in shards


def _is_container(name: str) -> bool:
    return bool(libraries.archive_suffix(name)) or posixpath.basename(name) == ".metadata"


def _no_checkpoint(names: Iterable[str]) -> ReadError:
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


def _is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".")


def _counts(entry: Entry) -> bool:
    """A real folder is only its files."""
    return entry.kind is not Kind.FOLDER or (entry.link is not None and not _is_hidden(entry.name))


def _is_ours(entry: Entry, inside: Path | None) -> bool:
    """The Hub's cache links each file to its blobs folder. Any other link that leaves the model
    could copy a private file into an output that is then shared.
    """
    link = entry.link
    if link is None or inside is None or inside in link.parents:
        return True
    if link.parent.name == "blobs" and link.parent.parent.name.startswith("models--"):
        return True
    caches = (p.parent for p in inside.parents if p.name.startswith("models--"))
    return any(cache / "blobs" in link.parents for cache in caches)


SHARDED = Reader(is_sharded, _read, _sniff)
READER = Reader(
    lambda found: found.folder is not None and (found.is_repository or is_model(found.folder)),
    _read,
    _sniff,
)
