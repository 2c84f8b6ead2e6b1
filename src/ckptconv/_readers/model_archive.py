"""Reads an archive as a whole model: its checkpoints are its parts, and the rest stays as it is."""

from __future__ import annotations

import re
import stat

from .._checkpoint.checkpoint import Remark
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model, Packing, Part
from .._checkpoint.patterns import file_patterns
from .._errors import bad_option
from .._streaming.blobs import Blob
from .._tables.formats import MODEL_ARCHIVE, SUFFIXES
from .._trees.tree import Entry, Kind
from . import parts

# How torch.save begins, since 1.6 and before it.
_TORCH = rb"PK\x03\x04.{26}[^/]+/data\.pkl|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46"
_PACKED = tuple(suffix + packing for suffix in SUFFIXES for packing in (".gz", ".zip"))
_STILL_PACKED = "This checkpoint is packed a second time, so it stays as it is."


def read(entries: list[Entry], container: str, context: Context) -> Model:
    model = Model(MODEL_ARCHIVE, [], is_whole=True, packing=Packing(container, []))
    assert model.packing is not None
    for entry in entries:
        if used := file_patterns(context.wanted.drop, entry.name.removeprefix("./")):
            model.patterns_used.update(used)
            model.left_out.append(entry.name)
            continue
        model.packing.entries.append(entry)
        if entry.kind is Kind.FILE:
            _add(model, entry, entry.open(context.files), context)
    for entry in model.packing.entries:
        if getattr(entry.header, "linkname", None) in model.left_out:
            raise bad_option(
                f"{entry.name} is a link to a member that --drop matches. Drop it too."
            )
    if len(model.parts) == 1:
        model.parts[0].label = ""
    return model


def _add(model: Model, entry: Entry, blob: Blob, context: Context) -> None:
    is_link = stat.S_ISLNK(getattr(entry.header, "external_attr", 0) >> 16)
    part = None if is_link or entry.is_litter else _as_part(entry.name, blob, context)
    is_packed = part is not None and {"zip", "tar", "gzip"} & set(part.checkpoint.wrapping)
    if is_packed or (entry.name.lower().endswith(_PACKED) and not entry.is_litter):
        model.remarks.append(Remark("not-converted", entry.name, _STILL_PACKED))
    if part is None or is_packed:
        model.files[entry.name] = blob
    else:
        model.parts.append(part)


def _as_part(name: str, blob: Blob, context: Context) -> Part | None:
    is_likely = parts.is_named_as_checkpoint(name)
    is_likely = is_likely or (
        not blob.is_far and re.match(_TORCH, blob.read(0, 512), re.DOTALL) is not None
    )
    return parts.part_or_none(blob, name, context) if is_likely else None
