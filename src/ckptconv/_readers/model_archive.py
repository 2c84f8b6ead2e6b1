"""Reads an archive as a whole model: its checkpoints are its parts, and the rest stays as it is."""

from __future__ import annotations

import stat

from .._checkpoint.dialect import Context
from .._checkpoint.model import Model, Packing
from .._checkpoint.patterns import file_patterns
from .._errors import bad_option
from .._streaming.blobs import Blob
from .._tables.formats import MODEL_ARCHIVE
from .._trees.tree import Entry, Kind
from . import parts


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
    if len(model.parts) == 1:
        model.parts[0].label = ""
    return model


def _add(model: Model, entry: Entry, blob: Blob, context: Context) -> None:
    is_link = stat.S_ISLNK(getattr(entry.header, "external_attr", 0) >> 16)
    if is_link or entry.is_litter:
        model.files[entry.name] = blob
    else:
        parts.add_file(model, entry.name, blob, context)
