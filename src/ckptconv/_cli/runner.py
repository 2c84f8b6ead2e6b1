"""Runs a command over its sources: threads, the progress bar, the output and the exit code."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import typer

from .._errors import CheckpointError, NotReady
from .._report import Finding, Report
from .._results import Diff, Inspection
from .._tables.findings import FINDINGS, NOTE, SEVERITIES
from . import terminal
from .findings_text import findings_text
from .progress import Bar
from .report_text import summary_row, way_out
from .terminal import Line

if TYPE_CHECKING:
    from collections.abc import Generator

    from .._trees.source import Source

Progress = Callable[[int, int], None]
Outcome = Report | CheckpointError
_FILES_PER_JOB = 24  # four threads with four sources each, the outputs, and some to spare


def _tell(message: str) -> None:
    terminal.show([Line(message)], sys.stderr)


class Printer(NamedTuple):
    as_json: bool
    quiet: bool

    def source(self, given: str) -> Source:
        from .._trees.naming import source_named

        return source_named(given, None if self.quiet else _tell)

    def error(self, source: object, error: CheckpointError) -> None:
        if self.as_json:
            body = {"code": error.code, "message": error.message}
            terminal.write(json.dumps({"source": source and str(source), "error": body}) + "\n")
        where = f"{source}: " if source and str(source) not in error.message else ""
        terminal.show([Line(f" {where}{error.message}", "error:", "red", wrap=2)], sys.stderr)

    def result(self, result: Report | Inspection | Diff, text: Iterable[Line]) -> None:
        if self.as_json:
            terminal.write(result.to_json() + "\n")
        elif not self.quiet:
            terminal.show(text)

    def working(self) -> closing[Bar]:
        """For work that has no bytes to count."""
        return closing(Bar([], not self.quiet, counts=False))

    @contextmanager
    def failures(self, source: object) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.error(source, error)
            raise typer.Exit(2) from None


class Task(NamedTuple):
    source: Source
    run: Callable[[Progress], Report]
    text: Callable[[Report], Iterable[Line]]


def _affordable(jobs: int) -> int:
    """As many of the jobs as the limit on open files allows, which on a Mac is 256."""
    if sys.platform == "win32":
        return jobs
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return jobs if limit < 0 else max(min(jobs, limit // _FILES_PER_JOB), 1)


def _outcomes(tasks: Sequence[Task], jobs: int, bar: Bar) -> Generator[Outcome, None, None]:
    """Run the tasks, and yield their outcomes in order, however many run at once."""

    def attempt(number: int) -> Outcome:
        outcome: Outcome
        try:
            outcome = tasks[number].run(partial(bar.update, number))
        except NotReady as error:
            outcome = error.report
        except CheckpointError as error:
            outcome = type(error)(error.code, error.message)  # a traceback would keep the graph
        bar.update(number, 1, 1)
        return outcome

    if jobs == 1 or len(tasks) == 1:
        yield from map(attempt, range(len(tasks)))
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_affordable(jobs))
    try:
        yield from pool.map(attempt, range(len(tasks)))
    finally:
        bar.cancelled = True
        pool.shutdown(cancel_futures=True)


def run_tasks(
    tasks: Sequence[Task], jobs: int, printer: Printer, batch: bool, checking: bool
) -> int:
    """Returns the highest exit code."""
    rows, code = [], 0
    unexplained: list[Finding] = []
    bar = Bar([task.source for task in tasks], not printer.quiet, counts=batch or not checking)
    with closing(bar), closing(_outcomes(tasks, jobs, bar)) as outcomes:
        for task, outcome in zip(tasks, outcomes, strict=True):
            if not batch:
                bar.close()
            with bar.hidden():
                if isinstance(outcome, CheckpointError):
                    printer.error(task.source, outcome)
                    rows.append(["failed", str(task.source), outcome.code, ""])
                    code = 2
                    continue
                printer.result(outcome, () if batch else task.text(outcome))
                refused = not checking and outcome.output is None
                if refused and (batch or printer.quiet):
                    _explain(outcome)
            rows.append(summary_row(outcome, checking))
            if batch and not refused:
                unexplained += _serious(outcome)
            code = max(code, int(refused or (checking and not outcome.ready)))
    if batch and rows and not printer.as_json and not printer.quiet:
        terminal.show(_summary(rows, unexplained))
    return code


def _serious(report: Report) -> list[Finding]:
    """The report's blockers and warnings, each with the source's name in its path."""
    return [
        replace(f, path=report.source if f.path == "." else f"{report.source}:{f.path}")
        for f in report.findings
        if f.severity != NOTE or FINDINGS[f.code].in_batches
    ]


def _summary(rows: list[list[str]], findings: list[Finding]) -> Iterator[Line]:
    lines = terminal.table(rows, 0)
    if len(lines) > len(rows):  # the outputs do not fit
        lines = terminal.table([row[:-1] for row in rows], 0)
    yield from lines
    yield from findings_text(sorted(findings, key=lambda f: SEVERITIES.index(f.severity)))
    totals = Counter(row[0] for row in rows)
    yield Line()
    yield Line(head=", ".join(f"{n:,} {status}" for status, n in totals.items()) + ".")


def _explain(report: Report) -> None:
    """Why nothing was written, where the full text is not shown."""
    blockers = [finding for finding in report.findings if finding.severity == "blocker"]
    head = Line(f" {report.source}", f"Not ready for {report.target}:", "red")
    terminal.show([head, *list(findings_text(blockers))[1:], *way_out(report)], sys.stderr)
