"""Reads an archive as a whole model: its checkpoints are its parts, and the rest stays as it is."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Iterator

from .._checkpoint.checkpoint import Remark
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model, Packing
from .._checkpoint.patterns import file_patterns
from .._errors import bad_option
from .._streaming.blobs import Blob
from .._tables.formats import MODEL_ARCHIVE
from .._trees.tree import Entry, Kind
from . import layout, parts


def read(entries: list[Entry], container: str, context: Context) -> Model:
    model = Model(MODEL_ARCHIVE, [], is_whole=True, packing=Packing(container, []))
    assert model.packing is not None
    for entry in entries:
        if used := file_patterns(context.wanted.drop, entry.name.removeprefix("./")):
            model.patterns_used.update(used)
            model.dropped.append(entry.name)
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
    model.remarks += _only_stand_ins(model, model.packing.entries)
    if len(model.parts) == 1:
        model.parts[0].label = ""
    return model


def _add(model: Model, entry: Entry, blob: Blob, context: Context) -> None:
    if _is_zip_link(entry) or entry.is_litter or (parts.is_pointer(blob) and model.parts):
        model.files[entry.name] = blob
    else:
        parts.add_file(model, entry.name, blob, context)


def _is_zip_link(entry: Entry) -> bool:
    unix_mode = getattr(entry.header, "external_attr", 0) >> 16
    return stat.S_ISLNK(unix_mode)


def _only_stand_ins(model: Model, entries: list[Entry]) -> Iterator[Remark]:
    """The needed members that are pointers, or links to what the archive does not hold."""
    held = {posixpath.normpath(entry.name) for entry in entries}
    for entry in entries:
        name, blob = posixpath.normpath(entry.name), model.files.get(entry.name)
        if entry.is_litter or not layout.is_needed(name) or layout.is_named_as_a_copy(name):
            continue
        target = entry.header.linkname if entry.kind is Kind.OTHER and entry.header.issym() else ""
        if blob is not None and _is_zip_link(entry):
            target = os.fsdecode(blob.read(0, 4096))
        if target and posixpath.normpath(posixpath.join(name, "..", target)) not in held:
            yield Remark("missing-part", entry.name, parts.ONLY_A_LINK)
        elif blob is not None and parts.is_pointer(blob):
            yield Remark("missing-part", entry.name, parts.ONLY_A_POINTER)
