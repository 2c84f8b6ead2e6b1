"""Gathers what the line that loads an output depends on."""

from __future__ import annotations

from pathlib import Path

from .._pickles.nodes import Node, Payload, Py2Str
from .._readers.json_file import object_or_empty
from .._report import Report, Snippet
from .._tables.formats import SAFETENSORS
from .._tables.libraries import CONFIG
from .._writers.whole import part_name
from .._writers.writer import Loading, quoted
from .steps import Work

_AS_BEFORE = Snippet(remark="Open it as you would the source: its files have the same names.")


def snippet_for(work: Work, report: Report, path: Path) -> Snippet:
    main, model = work.parts[0], work.model
    device = main.target.name if main.target.is_accelerator and report.ready else None
    if model.is_whole:
        if (snippet := _from_library(work, path, device)) is not None:
            return snippet
        if model.packing is not None or main.part.label:
            return _AS_BEFORE
        if not main.writer.format.is_folder:
            path /= part_name(main.part, main.writer)
    loading = Loading(
        path=str(path),
        device=None if any(finding.code == "rng-state" for finding in main.findings) else device,
        ready=report.ready,
        weights_only=report.weights_only,
        from_python_2=any(_is_undecoded(site.node) for site in main.inventory.strings),
        names=[file.name for file in work.output if file.format is not None],
    )
    return main.writer.snippet(loading)


def _from_library(work: Work, path: Path, device: str | None) -> Snippet | None:
    from .._writers.libraries import ARCHIVE_LIBRARIES, LIBRARIES, Whole

    files = work.model.files
    sets = [part.weights for part in work.model.parts if part.weights]
    if not sets and work.model.packing is None:
        return None
    plain = {weights.folder for weights in sets if not weights.variant}
    whole = Whole(
        quoted(str(path)),
        device,
        read=lambda name: object_or_empty(files.get(name)),
        variant=next((weights.variant for weights in sets if weights.folder not in plain), None),
        has_safetensors=any(file.format is SAFETENSORS for file in work.output),
        dtype=work.options.dtype,
    )
    if sets and sets[0].family == "adapter_model":  # any config.json is its base model's
        files = {name: blob for name, blob in files.items() if name != CONFIG}
    table = LIBRARIES if work.model.packing is None else ARCHIVE_LIBRARIES
    return next(filter(None, (make(whole) for name, make in table.items() if name in files)), None)


def _is_undecoded(node: Node) -> bool:
    """Python 2 kept binary data in its strings, numpy's above all."""
    if type(node) is Payload:
        return node.type is Py2Str
    return type(node) is Py2Str and not node.isascii()
