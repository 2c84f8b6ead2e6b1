"""What `fix` prints: the patch, on stdout, and its summary."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .._programs.edits import files, notes
from .._programs.findings import faults
from .._programs.fix_report import as_on_disk
from .._programs.fixing import Fix
from .._programs.launch import Command, Outcome
from .._results import ProgramFinding
from .._shell import path_word
from .._tables.findings import BLOCKER
from . import terminal
from .program_text import STOPPED, command_line, entries_text, failure_text, place_of
from .terminal import Line, count

_COLOURS = {"---": "bold", "+++": "bold", "@@": "blue", "-": "red", "+": "green"}
_MOST_PLACES = 4
_IN_FULL = {each.message for each in (notes.FLOAT32, notes.GENERATOR)}


def announce(run: int) -> None:
    first = (
        "Rehearsing. This really runs the program, and then again with the edits. Ctrl-C ends a "
        "long run early."
    )
    text = first if run == 1 else f"Run {run}, to check the edits."
    terminal.show([Line(f" {text}", "ckptconv fix:")], sys.stderr)


def show_patch(changes: list[files.Change]) -> None:
    """A pipe gets the files' own bytes. A terminal gets text, which it must not obey."""
    lines = files.patch_lines(changes)
    if sys.stdout.isatty():
        texts = (line.decode(errors="replace").rstrip("\r\n").expandtabs(4) for line in lines)
        terminal.show(map(_coloured, texts))
    else:
        sys.stdout.reconfigure(encoding="latin-1", newline="")  # type: ignore[union-attr]
        terminal.write(b"".join(lines).decode("latin-1"))


def _coloured(text: str) -> Line:
    colour = next((colour for mark, colour in _COLOURS.items() if text.startswith(mark)), None)
    return Line(head=text, colour=colour, wrap=None) if colour else Line(text, wrap=None)


def fix_text(fix: Fix, command: Command, is_written: bool) -> Iterator[Line]:
    outcome = as_on_disk(fix.trial, is_written)
    edits, outcome.result.repairs = outcome.result.repairs, []
    yield from entries_text(outcome)
    if fix.code >= 2:
        how = STOPPED.get(fix.code, f"failed (exit {outcome.code}) for a reason of its own")
        yield Line(f" The program {how}, so there is no patch.", "Not finished:", "red")
        return
    yield from _edits(edits)
    yield from _reservations(fix, outcome, command)
    yield _verdict(fix, outcome)
    if fix.changes and not is_written:
        yield from _next_step(fix, command)


def _edits(edits: list[ProgramFinding]) -> Iterator[Line]:
    by_message: dict[str, list[str]] = {}
    for edit in edits:
        by_message.setdefault(edit.message, []).append(place_of(edit))
    for message, places in by_message.items():
        most = len(places) if message in _IN_FULL else _MOST_PLACES
        yield from (Line(message), Line(f"    {terminal.some(places, most)}", wrap=4))
    yield from [Line()] * bool(edits)


def _reservations(fix: Fix, outcome: Outcome, command: Command) -> Iterator[Line]:
    if fix.withdrawn is not None:
        yield Line("Some edits were left out, because with them the program failed.")
        if failure := as_on_disk(fix.withdrawn, is_written=False).failure:
            yield from (*failure_text(failure), Line())
    if fix.runs_only_once:
        yield Line(
            "Not checked: whatever follows the line where it stopped. Unedited, it stops there "
            "too on a second run, perhaps at what the first one left behind."
        )
    if fix.trial.was_cut_short:
        yield Line("Not checked: whatever the program would have done after it was interrupted.")
    if any(map(_is_distributed, outcome.result.findings)):
        yield Line("Distributed code is not edited. This repairs it as it runs:")
        yield command_line("run", command)


def _is_distributed(finding: ProgramFinding) -> bool:
    return finding.code == faults.COLLECTIVE.code or finding.help == faults.NCCL.help


def _verdict(fix: Fix, outcome: Outcome) -> Line:
    left = sum(finding.severity == BLOCKER for finding in outcome.result.findings)
    size = count(len(fix.changes), "file")
    if fix.code == 0 and not fix.changes:
        return Line(" The program rehearses clean, on the CPU.", "Nothing to fix.", "green")
    if fix.code == 0:
        text = (
            f" With the edits to {size}, it rehearses clean. That was on the CPU, not on a Mac, "
            "and checked only the lines that ran."
        )
        return Line(text, "Fixed:", "green")
    rest = f"{count(left, 'fault')} left, shown above" if left else "No fault was left so far"
    if fix.changes:
        return Line(
            f" The edits to {size} are the certain ones. {rest}.", "Partly fixed:", "yellow"
        )
    return Line(f" No edit was certain. {rest}.", "Not fixed:", "red")


def _next_step(fix: Fix, command: Command) -> Iterator[Line]:
    root = files.patch_root(fix.changes)
    where = "" if root == Path.cwd().resolve() else f" in {path_word(os.path.relpath(root))}"
    yield Line(f"No file was changed. Give the patch to `git apply`{where}, or run:")
    yield command_line("fix --write", command)
