"""The commands that run the user's program, and what they print afterwards."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from .._errors import CheckpointError, bad_option
from .._options import as_path, check_choice
from .._programs import session
from .._programs.findings.explanations import explain
from .._programs.launch import INTERRUPTED, Ending, Program, at_first_import_of_torch
from .._results import ProgramFinding, Rehearsal
from .._streaming import activity
from .._streaming.atomic import Staged, check_writable
from .._tables.findings import BLOCKER
from . import terminal
from .findings_text import COLOURS
from .progress import Bar
from .terminal import Line, count


def launch(program: Program, report: str | None, rehearses: bool, device: str | None) -> int:
    """`device` is the one to repair for, or None for no repairs. Returns the exit code."""
    path = _report_path(report, program)
    if device is not None:
        check_choice("--device", device, ("auto", "mps", "cpu"))
        session.allow_fallback()
    program.check()
    activity.note("Starting torch")
    with closing(Bar([], visible=True, counts=False)):
        session.require_torch()
    own = session.Session(program.start)
    stack = ExitStack()
    atexit.register(stack.close)  # after the program's own handlers, which may use its tensors
    own.enter(stack, rehearses, device if rehearses or device is None else _chosen(device))
    if own.stage is not None:
        at_first_import_of_torch(own.stage.read_settings)
    start, process = os.getcwd(), os.getpid()
    ending = program.run()
    if os.getpid() != process:  # a child that the program forked
        return ending.code
    result = own.finish(succeeded=ending.code == 0)
    if sys.stdout is not None and not sys.stdout.closed:
        terminal.write("")
    terminal.show(_text(result, ending, rehearses, os.path.join(start, "")), sys.__stderr__)
    if path is not None:
        _write_report(path, result)
    if not rehearses or ending.code == INTERRUPTED:
        return ending.code
    return 2 if ending.code else int(not result.ready)


def _chosen(device: str) -> str:
    from .._runtime.loading import mps_works

    if device == "mps" and not mps_works():
        raise CheckpointError(
            "device-unavailable",
            "torch cannot use mps here, so nothing was run. Use --device cpu, or see what would "
            "happen on a Mac with `ckptconv rehearse --repair`.",
        )
    return device if device != "auto" else "mps" if mps_works() else "cpu"


def _report_path(report: str | None, program: Program) -> Path | None:
    if report is None:
        return None
    path = as_path(report).absolute()
    if path.is_dir() or path.suffix == ".py" or path.resolve() == Path(program.name).resolve():
        raise bad_option(
            f"--report cannot be {report}. Name a file for the JSON, such as report.json."
        )
    check_writable(path)
    return path


def _write_report(path: Path, result: Rehearsal) -> None:
    with Staged(path) as staged:
        with staged.create() as file:
            file.write(result.to_json().encode() + b"\n")
        staged.commit()


def _entry(entry: ProgramFinding, label: str, start: str) -> Iterator[Line]:
    times = f" ({entry.count:,} times)" if entry.count > 1 else ""
    place = f"{entry.file.removeprefix(start)}:{entry.line}"
    yield Line()
    yield Line(f": {place}{times}", f"{label}[{entry.code}]", COLOURS[entry.severity], wrap=None)
    if entry.source:
        yield Line(f"    {entry.source}", wrap=None)
    yield from (Line(f"  {entry.message}"), Line(f"  help: {entry.help}", wrap=8))


def _text(result: Rehearsal, ending: Ending, rehearses: bool, start: str) -> Iterator[Line]:
    for repair in result.repairs:
        yield from _entry(repair, "repaired", start)
    for finding in result.findings:
        yield from _entry(finding, finding.severity, start)
    if ending.error is not None and (found := explain(ending.error)) is not None:
        place, text = found
        yield from (
            Line(),
            Line(f" {place.file.removeprefix(start)}:{place.line}", "Stopped at:", "red"),
        )
        yield from (Line(f"    {place.source}", wrap=None), Line(f"  {text}"))
    yield Line()
    repairs = f" {count(len(result.repairs), 'repair')}, and no file was edited."
    if not rehearses:
        yield Line(repairs, "ckptconv run:")
        return
    faults = count(sum(finding.severity == BLOCKER for finding in result.findings), "fault")
    repairs = repairs if result.repairs else ""
    if ending.code:
        how = "was interrupted" if ending.code == INTERRUPTED else f"failed (exit {ending.code})"
        yield Line(f" The program {how}, with {faults} so far.{repairs}", "Not finished:", "red")
    elif result.ready:
        caught = f" The program caught {count(len(result.findings), 'error')}, shown above."
        yield Line(
            f"{caught if result.findings else ''} This was a rehearsal on the CPU, not a run on a "
            f"Mac.{repairs}",
            "No fault found.",
            "green",
        )
    else:
        yield Line(f" {faults}.{repairs}", "Not ready for mps:", "red")
