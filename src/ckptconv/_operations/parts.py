"""Starts a conversion for each part of a model, with the options and writer that fit it."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace

from .._checkpoint.dialect import Context
from .._checkpoint.inventory import Inventory
from .._checkpoint.model import Model, Part
from .._checkpoint.patterns import Matches
from .._checkpoint.tensors import Tensor
from .._errors import bad_option
from .._options import Options
from .._passes.conversion import Conversion, WholeConversion
from .._readers.embedded import open_embedded
from .._readers.json_file import object_or_empty
from .._tables.libraries import CONFIG, KEEPS_DTYPE, SHARD_READERS, TRAINING_STATE
from .._trees.source import is_index_name
from .._writers import Request, choose_writer


def add_parts(whole: WholeConversion, context: Context, flag: str | None, writes: bool) -> None:
    """`flag` is the format asked of a source that becomes one checkpoint."""
    model, matches = whole.model, Matches()
    if whole.options.variant and not model.format.is_folder:
        raise bad_option(
            "--variant chooses among the weights in a model's folder. Name the folder."
        )
    for part in model.parts:
        budget = part.budget or context.budget
        inventory = open_embedded(part.checkpoint, context._replace(budget=budget))
        _name_tensors(inventory, f"{part.label}:" if part.label else "")
        options = _options_for(part, model, whole.options) if model.is_whole else whole.options
        if model.is_whole and writes:
            request = _request_for(part, options)
        else:
            in_shards = bool(options.max_shard_size)
            request = Request(part.checkpoint.format, flag, in_shards, options.state_dict)
        writer = choose_writer(request)
        conversion = Conversion(
            whole.source, model, part, options, writer, whole.files, budget, inventory, matches
        )
        whole.parts.append(conversion)
    if model.is_whole and writes:
        _refuse_unused_options(whole)


def _request_for(part: Part, options: Options) -> Request:
    """In a whole model, only a library's weights may change their format."""
    kind = part.shards.format if part.shards else part.checkpoint.format
    if part.weights is None or kind.has_code:
        return Request(kind, kind.flag)
    flag = options.format or ("safetensors" if options.max_shard_size else kind.flag)
    return Request(kind, flag, in_shards=bool(part.shards or options.max_shard_size))


def _options_for(part: Part, model: Model, options: Options) -> Options:
    options = replace(options, drop=tuple(p for p in options.drop if p not in model.patterns_used))
    if part.weights is None:
        return _for_other_file(part, model, options)
    folder = part.weights.folder
    config = object_or_empty(model.files.get(posixpath.join(folder, CONFIG)))
    is_pinned = config.get("transformers_weights") == part.name  # so its name must stay
    may_shard = part.shards or (not is_pinned and any(key in config for key in SHARD_READERS))
    return replace(
        options,
        format=None if is_pinned else options.format,
        select=None if folder else options.select,
        max_shard_size=options.max_shard_size if may_shard else None,
    )


def _for_other_file(part: Part, model: Model, options: Options) -> Options:
    """Files that a library does not name, and an archive's members, keep their shape."""
    options = replace(options, format=None, select=None, state_dict=False, max_shard_size=None)
    if part.name in KEEPS_DTYPE:
        options = replace(options, dtype=None, keep=())
    if re.fullmatch(TRAINING_STATE, posixpath.basename(part.name)):
        options = replace(options, dequantize=False)
    if model.parts[0].weights is not None:
        options = replace(options, rename=(), strip_prefix=False, tied="all")
    return options


def _refuse_unused_options(whole: WholeConversion) -> None:
    options = whole.options
    changes_keys = options.rename or options.strip_prefix or options.dequantize or options.drop
    if changes_keys and whole.model.packing and any(map(is_index_name, whole.model.files)):
        raise bad_option(
            "The index of the shards in this archive would become untrue. Unpack it first."
        )
    for name in ("select", "max_shard_size", "state_dict", "format"):
        asked = getattr(whole.options, name)
        if asked and asked != "pt" and not any(getattr(c.options, name) for c in whole.parts):
            raise bad_option(
                f"--{name.replace('_', '-')} fits no part of this model, whose library would not "
                "load the result. Leave it out, or name one of the model's files."
            )


def _name_tensors(inventory: Inventory, label: str) -> None:
    """Give each tensor its path, so that an error in reading it can name it."""
    for tensor, paths in inventory.tensors.items():
        if type(tensor) is Tensor:
            tensor.path, checksum = label + paths[0], tensor.storage.blob.checksum
            if checksum is not None and checksum.size == tensor.storage.size:
                checksum.tensor = checksum.tensor or tensor.path
