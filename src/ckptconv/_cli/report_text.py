"""A report as a screen of text."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from pathlib import Path

from .._report import Change, Report, Snippet
from .._tables.findings import CHANGES
from .._tables.formats import LEGACY, MODEL_FOLDER, SHARDED_PT
from .findings_text import findings_text
from .terminal import Line, count, size, some, table

_ROWS = 5
_KINDS_OF_CHANGE = 12
_FOLDERS = (MODEL_FOLDER.name, SHARDED_PT.name)
_LABELS = {"prefix": "prefix removed", "rename": "renamed"}
_NO_TENSORS = (
    "It holds no tensors. If you expected a model's weights, they are in another file or were "
    "left out; `ckptconv inspect` shows what is here."
)
_IN_THE_CODE = (
    " If you still get a float64 or device error, it comes from the code or its inputs (numpy "
    "arrays are float64 unless told otherwise). To find the line, run `ckptconv rehearse SCRIPT`."
)
_SHARED = (
    " It shares {} of data with its source, so it takes that much less disk than Finder shows. "
    "Either can be deleted safely."
)
_ONLY_OLD = "That is only because of its age: converting gives a file that loads by default."
_ARRAYS = " If its numpy arrays are the weights, --state-dict takes them."
_ALWAYS_THERE = ("torch.", "numpy.", "builtins.", "collections.", "copyreg.", "pathlib.")
_ARRAY_MAKERS = ("._reconstruct", "._frombuffer")


def _error_text(change: Change) -> str:
    if change.overflow:
        return "overflows"
    if change.max_abs_error is None:
        return ""
    return f"max error {change.max_abs_error:.2g}" if change.max_abs_error else "exact"


def _dtype_rows(changes: list[Change]) -> list[Line]:
    rows = []
    for change in heapq.nlargest(_ROWS, changes, key=lambda c: c.max_abs_error or 0):
        tied = f"tied to {some(list(change.aliases), 1)}" if change.aliases else ""
        rows.append([change.path, str(list(change.shape or ())), _error_text(change), tied])
    more = [Line(f"    and {len(changes) - _ROWS:,} more")] if len(changes) > _ROWS else []
    return table(rows, 4) + more


def _changes(changes: list[Change]) -> Iterator[Line]:
    groups: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        label = _LABELS.get(change.kind) or f"{change.from_} -> {change.to}"
        groups.setdefault((change.kind, label), []).append(change)
    for (kind, label), group in list(groups.items())[:_KINDS_OF_CHANGE]:
        if kind in ("dtype", "dequantize"):
            yield Line(f": {count(len(group), 'tensor')}", f"  {label}")
            yield from _dtype_rows(group)
            continue
        paths = [change.path for change in group if change.path != "."]
        where = f" ({some(paths, 1)})" if paths else ""
        yield Line(f": {count(len(group), CHANGES.get(kind, 'name'))}{where}", f"  {label}", wrap=4)
    if len(groups) > _KINDS_OF_CHANGE:
        yield Line(f"  and {len(groups) - _KINDS_OF_CHANGE:,} more kinds")


def _risk(report: Report) -> Iterator[Line]:
    """The model's own code is what people lack, so it is named first."""
    if report.weights_only:
        return
    names = sorted(report.imports, key=lambda name: name.startswith(_ALWAYS_THERE))
    imports = f" (it imports {some(names, 2)})" if names else ""
    text = f"Loading it can run code{imports}, so do that only if you trust its source"
    needs_code = names and not names[0].startswith(_ALWAYS_THERE)
    if needs_code and report.tensors and report.source_format not in _FOLDERS:
        text += "; --state-dict takes the weights alone"
    yield Line(f"{text}.", wrap=0)


def _nothing_to_fix(report: Report) -> Iterator[Line]:
    if report.changes or not report.convertible or not report.tensors:
        return
    what = "that was kept" if report.omitted else f"in this {_noun(report)}"
    advice = _IN_THE_CODE if report.target == "mps" and not report.omitted else ""
    yield from (Line(advice, f"Nothing {what} needed fixing.", wrap=0), Line())


def _noun(report: Report) -> str:
    return "model" if report.source_format in _FOLDERS else "file"


def _body(report: Report, title: str) -> Iterator[Line]:
    if report.changes:
        yield from (Line(), Line(title), *_changes(report.changes))
    if not report.tensors:
        has_arrays = any(name.endswith(_ARRAY_MAKERS) for name in report.imports)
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
        yield from _judged(report, "Would change:", ". Nothing was written.")
        return
    yield from _nothing_to_fix(report)
    verb = "Converted" if report.written else "Would convert"
    sizes = f"{size(report.source_size or 0)} -> {size(report.output_size or 0)}"
    yield Line(f" {report.source} -> {report.output} ({sizes})", verb, "green")
    yield from _body(report, "Changed:" if report.written else "Would change:")
    yield Line()
    if report_path and report.written:
        yield Line(f"Full report: {report_path}", wrap=None)
    yield from _risk(report)
    yield from _closing(report)


def _closing(report: Report) -> Iterator[Line]:
    """The code is not indented, because Python would refuse that when it is pasted."""
    snippet = report._snippet if report.written else Snippet()
    if snippet.lines and snippet.remark:
        yield Line(snippet.remark, wrap=0)
    details = " Verified with torch." if report.verified else ""
    if report._shared_size:
        details += _SHARED.format(size(report._shared_size))
    if not report.written:
        details += " This was a dry run: nothing was written or verified."
    else:
        details += " Load it with:" if snippet.lines else f" {snippet.remark}"
    verdict = f"{'Ready' if report.ready else 'Not ready'} for {report.target}."
    yield Line(details, verdict, "green" if report.ready else "red", wrap=0)
    yield from (Line(code, wrap=None) for code in snippet.lines)


def _judged(report: Report, title: str, outcome: str = "") -> Iterator[Line]:
    """For a source that has no output."""
    yield from _nothing_to_fix(report)
    if body := list(_body(report, title)):
        yield from (*body[1:], Line())
    if report.convertible:
        yield from _risk(report)
    if report.ready and report.source_format == LEGACY.name and _is_only_old(report):
        yield Line(_ONLY_OLD, wrap=0)
    verdict = f"{'Ready' if report.ready else 'Not ready'} for {report.target}:"
    yield Line(f" {report.source}{outcome}", verdict, "green" if report.ready else "red")
    yield from way_out(report)


def _is_only_old(report: Report) -> bool:
    return not (report.weights_only or report.imports)


def way_out(report: Report) -> Iterator[Line]:
    for command in report._snippet.lines:
        yield from (Line(f"{report._snippet.remark}:"), Line(f"  {command}", wrap=None))


def check_text(report: Report) -> Iterator[Line]:
    return _judged(report, "Needs:")


def summary_row(report: Report, checking: bool) -> list[str]:
    """One line of a batch's closing table."""
    if not report.convertible:
        status = "best effort" if report.output else "blocked"
    elif checking:
        status = "ready" if report.ready else "not ready"
    elif report.up_to_date:
        status = "up to date"
    else:
        status = "converted" if report.written else "dry run"
    codes = dict.fromkeys(f.code for f in report.findings if f.severity != "note")
    empty = [] if report.tensors else ["no tensors"]
    shared = [f"shares {size(report._shared_size)} with its source"] if report._shared_size else []
    detail = ", ".join([count(len(report.changes), "change"), *empty, *codes, *shared])
    return [status, report.source, detail, f"-> {report.output}" if report.output else ""]
