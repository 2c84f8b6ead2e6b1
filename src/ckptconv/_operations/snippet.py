"""Gathers what the line that loads an output depends on."""

from __future__ import annotations

from pathlib import Path

from .._pickles.nodes import Node, Payload, Py2Str
from .._readers.sharded import CONFIG, read_json
from .._report import Report, Snippet
from .._writers.writer import Loading
from .steps import Work


def snippet_for(work: Work, report: Report, path: Path) -> Snippet:
    main, files = work.conversions[0], work.model.files
    stays_on_cpu = not report.ready or any(f.code == "rng-state" for f in report.findings)
    loading = Loading(
        path=str(path),
        device=main.target.name if main.target.is_accelerator and not stays_on_cpu else None,
        ready=report.ready,
        weights_only=report.weights_only,
        from_python_2=any(_is_undecoded(site.node) for site in main.inventory.strings),
        names=[file.name for file in work.output if file.format is not None],
        config=read_json(files[CONFIG], CONFIG)
        if main.writer.format.is_folder and CONFIG in files
        else {},
    )
    return main.writer.snippet(loading)


def _is_undecoded(node: Node) -> bool:
    """Python 2 kept binary data in its strings, numpy's above all."""
    if type(node) is Payload:
        return node.type is Py2Str
    return type(node) is Py2Str and not node.isascii()
