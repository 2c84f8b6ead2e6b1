"""A report as a screen of text."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from .._report import Change, Finding, Report
from .._tables.findings import CHANGES, FINDINGS
from .terminal import Line, count, some, table

_ROWS = 5
_COLOURS = {"blocker": "red", "warning": "yellow", "note": "blue"}
_ALWAYS_THERE = ("torch.", "numpy.", "builtins.", "collections.", "copyreg.", "pathlib.")


def _dtype_rows(changes: list[Change]) -> list[Line]:
    rows = []
    for change in sorted(changes, key=lambda c: -(c.max_abs_error or 0))[:_ROWS]:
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
        label = "prefix removed" if change.kind == "prefix" else f"{change.from_} -> {change.to}"
        groups.setdefault((change.kind, label), []).append(change)
    for (kind, label), group in list(groups.items())[:12]:
        if kind == "dtype":
            yield Line(f": {count(len(group), 'tensor')}", f"  {label}")
            yield from _dtype_rows(group)
            continue
        paths = [change.path for change in group if change.path != "."]
        where = f" ({some(paths, 1)})" if paths else ""
        yield Line(f": {count(len(group), CHANGES.get(kind, 'name'))}{where}", f"  {label}", wrap=4)
    if len(groups) > 12:
        yield Line(f"  and {len(groups) - 12:,} more kinds")


def findings_text(findings: list[Finding]) -> Iterator[Line]:
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        message = "" if FINDINGS[finding.code].varies else finding.message
        groups.setdefault((finding.severity, finding.code, message), []).append(finding)
    for (severity, code, _), group in list(groups.items())[:20]:
        first, head = group[0], f"{severity}[{code}]"
        yield Line()
        yield Line(f": {first.message}", head, _COLOURS[severity], wrap=2)
        alike = [f.path for f in group if f.message == first.message and f.path != "."]
        others = [f.path for f in group if f.message != first.message]
        most = len(group) if code == "overflow" and severity == "blocker" else 3
        for label, paths in (("at", alike), ("likewise", others)):
            for start in range(0, min(len(paths), most), 10):
                shown = some(paths, most) if most == 3 else ", ".join(paths[start : start + 10])
                yield Line(f"  {label}: {shown}", wrap=6)
        yield Line(f"  help: {first.help}", wrap=8)


def _load_line(report: Report) -> str:
    from .._writers import writer_named
    from .._writers.writer import Loading

    path = json.dumps(report.output, ensure_ascii=False)
    on_cpu = report.target == "cpu" or any(f.code == "rng-state" for f in report.findings)
    loading = Loading(path, None if on_cpu else report.target, report.ready, report.weights_only)
    return writer_named(str(report.output_format)).load_line(loading)


def _needs(report: Report) -> Iterator[Line]:
    """What loading takes. The model's own code is what people lack, so it comes first."""
    names = sorted(report.imports, key=lambda name: name.startswith(_ALWAYS_THERE))
    sentences = [f"Loading it imports {some(names, 2)}."] if names else []
    if not report.weights_only:
        sentences.append("It can run code as it loads, so load it only if you trust its source.")
    if names and report.tensors and not names[0].startswith(_ALWAYS_THERE):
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
            "(numpy arrays are float64 unless told otherwise)."
        )
    return Line(f"Nothing in this file needed fixing.{advice}", wrap=0)


def _body(report: Report, title: str) -> Iterator[Line]:
    if report.changes:
        yield from (Line(), Line(title), *_changes(report.changes))
    elif report.convertible:
        yield from (Line(), _nothing_to_fix(report))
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
        yield Line(f" {report.source} -> {report.output}", verb, "green")
    yield from _body(report, "Changed:" if report.written else "Would change:")
    if report.output is None:
        return
    yield Line()
    verdict = f"{'Ready' if report.ready else 'Not ready'} for {report.target}."
    details = " Verified with torch." if report.verified else ""
    details += f" Full report: {report_path}" if report_path and report.written else ""
    details += "" if report.written else " This was a dry run: nothing was written or verified."
    yield Line(details, verdict, "green" if report.ready else "red")
    yield from _needs(report)
    if report.written:
        yield from (Line("Load it with:"), Line(f"  {_load_line(report)}"))


def check_text(report: Report) -> Iterator[Line]:
    verdict = f"{'Ready' if report.ready else 'Not ready'} for {report.target}:"
    yield Line(f" {report.source}", verdict, "green" if report.ready else "red")
    yield from _body(report, "Needs:")
    if needs := list(_needs(report)):
        yield from (Line(), *needs)
    if report.convertible and not report.ready:
        command = f"ckptconv convert {shlex.quote(report.source)} --target {report.target}"
        yield from (Line(), Line("To fix it:"), Line(f"  {command}"))


def summary_row(report: Report, checking: bool) -> list[str]:
    """One line of a batch's closing table."""
    if not report.convertible:
        status = "best effort" if report.output else "blocked"
    elif checking:
        status = "ready" if report.ready else "not ready"
    else:
        status = "up to date" if report.up_to_date else "converted" if report.written else "dry run"
    codes = dict.fromkeys(f.code for f in report.findings if f.severity != "note")
    detail = ", ".join([count(len(report.changes), "change"), *codes])
    return [status, report.source, detail, f"-> {report.output}" if report.output else ""]
