"""The commands that run the user's program."""

from __future__ import annotations

import sys
from pathlib import Path

from .._errors import bad_option
from .._options import as_path
from .._programs.devices import Choice, choose_without_torch
from .._programs.launch import Command, launch
from .._results import Rehearsal
from .._streaming.atomic import Staged, check_writable
from .._tables.findings import BLOCKER
from . import terminal
from .program_text import STOPPED, device_line, pointer_to_fix, rehearsal_text, run_text


def named(words: list[str], is_module: bool) -> Command:
    program = Command(words[0], words[1:], is_module)
    program.check()
    return program


def rehearse(program: Command, report: str | None, repairs: bool) -> int:
    path = _report_path(report, program)
    outcome = launch(program, rehearses=True, choice=Choice("mps") if repairs else None)
    terminal.show(rehearsal_text(outcome), sys.stderr)
    blockers = [finding for finding in outcome.result.findings if finding.severity == BLOCKER]
    terminal.show(pointer_to_fix(blockers + outcome.result.repairs, program), sys.stderr)
    _write_report(path, outcome.result)
    if outcome.code in STOPPED:
        return outcome.code
    return 2 if outcome.code else int(not outcome.result.ready)


def run(program: Command, report: str | None, device: str) -> int:
    path = _report_path(report, program)
    choice = choose_without_torch(device)
    if choice.device == "cpu" != device:  # before hours are spent there
        terminal.show([device_line(choice)], sys.stderr)
    outcome = launch(program, rehearses=False, choice=choice)
    terminal.show(run_text(outcome, program), sys.stderr)
    _write_report(path, outcome.result)
    return outcome.code


def fix(program: Command, report: str | None, writes: bool) -> int:
    from .._programs.edits import files
    from .._programs.fix_report import report_of
    from .._programs.fixing import Fixer
    from .fix_text import announce, fix_text, show_patch

    path = _report_path(report, program)
    result = Fixer(program, announce).fix()
    is_written = writes and bool(result.changes)
    if is_written:
        files.write(result.changes)
    else:
        show_patch(result.changes)
    terminal.show(fix_text(result, program, is_written), sys.stderr)
    _write_report(path, report_of(result, is_written))
    return result.code


def _report_path(report: str | None, program: Command) -> Path | None:
    if report is None:
        return None
    path = as_path(report).absolute()
    if path.is_dir() or path.suffix == ".py" or path.resolve() == Path(program.name).resolve():
        raise bad_option(
            f"--report cannot be {report}. Name a file for the JSON, such as report.json."
        )
    check_writable(path)
    return path


def _write_report(path: Path | None, result: Rehearsal) -> None:
    if path is None:
        return
    with Staged(path) as staged:
        with staged.create() as file:
            file.write(result.to_json().encode() + b"\n")
        staged.commit()
