"""A report as a screen of text."""

from __future__ import annotations

import heapq
import shlex
from collections.abc import Iterator
from pathlib import Path

from .._report import Change, Report, Snippet
from .._tables.findings import CHANGES
from .._tables.formats import LEGACY, MODEL_FOLDER, SHARDED_PT
from .findings_text import findings_text
from .terminal import Line, count, size, some, table

_ROWS = 5
_LABELS = {"prefix": "prefix removed", "rename": "renamed"}
_NO_TENSORS = (
    "It holds no tensors. If you expected a model's weights, they are in another file or were "
    "left out; `ckptconv inspect` shows what is here."
)
_ARRAYS = " If its numpy arrays are the weights, --format safetensors takes them."
_ALWAYS_THERE = ("torch.", "numpy.", "builtins.", "collections.", "copyreg.", "pathlib.")


def _dtype_rows(changes: list[Change]) -> list[Line]:
    rows = []
    for change in heapq.nlargest(_ROWS, changes, key=lambda c: c.max_abs_error or 0):
        error = f"max error {change.max_abs_error:.2g}" if change.max_abs_error else "exact"
        if change.overflow or change.max_abs_error is None:
            error = "overflows" if change.overflow else ""
        tied = f"tied to {some(list(change.aliases), 1)}" if change.aliases else ""
        rows.append([change.path, str(list(change.shape or ())), error, tied])
    more = [Line(f"    and {len(changes) - _ROWS:,} more")] if len(changes) > _ROWS else []
    return table(rows, 4) + more


def _changes(changes: list[Change]) -> Iterator[Line]:
    groups: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        label = _LABELS.get(change.kind) or f"{change.from_} -> {change.to}"
        groups.setdefault((change.kind, label), []).append(change)
    for (kind, label), group in list(groups.items())[:12]:
        if kind in ("dtype", "dequantize"):
            yield Line(f": {count(len(group), 'tensor')}", f"  {label}")
            yield from _dtype_rows(group)
            continue
        paths = [change.path for change in group if change.path != "."]
        where = f" ({some(paths, 1)})" if paths else ""
        yield Line(f": {count(len(group), CHANGES.get(kind, 'name'))}{where}", f"  {label}", wrap=4)
    if len(groups) > 12:
        yield Line(f"  and {len(groups) - 12:,} more kinds")


def _needs(report: Report) -> Iterator[Line]:
    """What loading takes. The model's own code is what people lack, so it comes first."""
    names = sorted(report.imports, key=lambda name: name.startswith(_ALWAYS_THERE))
    sentences = [f"Loading it imports {some(names, 2)}."] if names else []
    if not report.weights_only:
        sentences.append("It can run code as it loads, so load it only if you trust its source.")
    is_one_file = report.source_format not in (MODEL_FOLDER.name, SHARDED_PT.name)
    if names and report.tensors and is_one_file and not names[0].startswith(_ALWAYS_THERE):
        sentences.append("For the weights alone, which need no code, use --format safetensors.")
    if sentences:
        yield Line(" ".join(sentences), wrap=0)


def _nothing_to_fix(report: Report) -> Line:
    if report.omitted:
        return Line("Nothing that was kept needed fixing.")
    advice = ""
    if report.target == "mps":
        advice = (
            " If you still get a float64 or device error, it comes from the code or its inputs "
            "(numpy arrays are float64 unless told otherwise). To find the line, run "
            "`ckptconv rehearse SCRIPT`."
        )
    return Line(f"Nothing in this file needed fixing.{advice}", wrap=0)


def _body(report: Report, title: str) -> Iterator[Line]:
    if report.changes:
        yield from (Line(), Line(title), *_changes(report.changes))
    elif report.convertible and report.tensors:
        yield from (Line(), _nothing_to_fix(report))
    if not report.tensors:
        has_arrays = any(
            name.endswith(("._reconstruct", "._frombuffer")) for name in report.imports
        )
        yield from (Line(), Line(_NO_TENSORS + (_ARRAYS if has_arrays else ""), wrap=0))
    if report.selected not in (None, ".") or report.omitted:
        yield Line()
    if report.selected not in (None, "."):
        yield Line(f"Took {report.selected} ({count(report.tensors, 'tensor')}).")
    if report.omitted:
        yield Line(f"Left out {some(report.omitted, 3)}.", wrap=2)
    yield from findings_text(report.findings)


def conversion_text(report: Report, report_path: Path | None) -> Iterator[Line]:
    if report.up_to_date:
        yield Line(f" {report.output}", "Up to date:", "green")
        return
    if report.output is None:
        yield Line(
            f" {report.source}. Nothing was written.", f"Not ready for {report.target}:", "red"
        )
    else:
        verb = "Converted" if report.written else "Would convert"
        sizes = f"{size(report.source_size or 0)} -> {size(report.output_size or 0)}"
        yield Line(f" {report.source} -> {report.output} ({sizes})", verb, "green")
    yield from _body(report, "Changed:" if report.written else "Would change:")
    if report.output is None:
        return
    yield Line()
    verdict = f"{'Ready' if report.ready else 'Not ready'} for {report.target}."
    details = " Verified with torch." if report.verified else ""
    details += f" Full report: {report_path}" if report_path and report.written else ""
    details += "" if report.written else " This was a dry run: nothing was written or verified."
    yield Line(details, verdict, "green" if report.ready else "red", wrap=0)
    yield from _needs(report)
    if report.written:
        yield from _loading(report._snippet)


def _loading(snippet: Snippet) -> Iterator[Line]:
    """Not indented, because Python would refuse that when it is pasted."""
    if snippet.remark:
        yield Line(snippet.remark, wrap=0)
    if snippet.lines:
        yield from (Line(), Line(head="Load it with:"))
    yield from (Line(code, wrap=None) for code in snippet.lines)


def check_text(report: Report) -> Iterator[Line]:
    verdict = f"{'Ready' if report.ready else 'Not ready'} for {report.target}:"
    yield Line(f" {report.source}", verdict, "green" if report.ready else "red")
    yield from _body(report, "Needs:")
    if needs := list(_needs(report)):
        yield from (Line(), *needs)
    if (
        report.ready
        and not (report.weights_only or report.imports)
        and report.source_format == LEGACY.name
    ):
        yield Line(
            "That is only because of its age: `ckptconv convert` writes one that loads by default.",
            wrap=0,
        )
    if report.convertible and not report.ready:
        command = f"ckptconv convert {shlex.quote(report.source)} --target {report.target}"
        yield from (Line(), Line("To fix it:"), Line(f"  {command}", wrap=None))


def summary_row(report: Report, checking: bool) -> list[str]:
    """One line of a batch's closing table."""
    if not report.convertible:
        status = "best effort" if report.output else "blocked"
    elif checking:
        status = "ready" if report.ready else "not ready"
    else:
        status = "up to date" if report.up_to_date else "converted" if report.written else "dry run"
    codes = dict.fromkeys(f.code for f in report.findings if f.severity != "note")
    empty = [] if report.tensors else ["no tensors"]
    detail = ", ".join([count(len(report.changes), "change"), *empty, *codes])
    return [status, report.source, detail, f"-> {report.output}" if report.output else ""]
