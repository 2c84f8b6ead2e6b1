"""What `rehearse` and `run` print once the program has ended."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from .._programs.devices import Choice
from .._programs.findings.failures import Failure
from .._programs.launch import Command, Outcome
from .._results import ProgramFinding
from .._shell import path_word, word
from .._tables.findings import BLOCKER
from .findings_text import COLOURS
from .terminal import Line, count

STOPPED = {129: "lost its terminal", 130: "was interrupted", 143: "was terminated"}  # by exit code
_EDITED = {
    "cuda",
    "float64",
    "mixed-devices",
    "numpy",
    "generator-device",
    "tensor-type",
    "never-used-mps",
}


def rehearsal_text(outcome: Outcome) -> Iterator[Line]:
    yield from entries_text(outcome)
    result = outcome.result
    faults = count(sum(finding.severity == BLOCKER for finding in result.findings), "fault")
    repairs = _repairs(outcome) if result.repairs else ""
    if outcome.code:
        how = STOPPED.get(outcome.code, f"failed (exit {outcome.code})")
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


def run_text(outcome: Outcome, command: Command) -> Iterator[Line]:
    yield from entries_text(outcome)
    result = outcome.result
    yield from pointer_to_fix(result.repairs, command)
    yield device_line(Choice(result.device or "none", result.device_reason), _repairs(outcome))


def pointer_to_fix(entries: list[ProgramFinding], command: Command) -> Iterator[Line]:
    if not command.is_notebook and any(entry.code in _EDITED for entry in entries):
        yield Line("For a patch with the edits that are certain, run:")
        yield command_line("fix", command)


def command_line(verb: str, command: Command) -> Line:
    start = f"-m {word(command.name)}" if command.is_module else path_word(command.name)
    return Line(" ".join([f"  ckptconv {verb}", start, *map(word, command.arguments)]), wrap=None)


def device_line(choice: Choice, before: str = "") -> Line:
    why = f", because {choice.reason}" if choice.reason else ""
    end = "" if why.endswith((".", "'")) else "."  # a command may end it
    return Line(f"{before} The device is {choice.device}{why}{end}", "ckptconv run:")


def _repairs(outcome: Outcome) -> str:
    return f" {count(len(outcome.result.repairs), 'repair')}, and no file was edited."


def entries_text(outcome: Outcome) -> Iterator[Line]:
    for first, *others in _grouped(outcome.result.repairs, lambda each: (each.message, each.help)):
        yield from _entry(first, "repaired")
        yield from _listed("The same was done at", others)
    for first, *others in _grouped(outcome.result.findings, lambda each: each.cause or id(each)):
        yield from _entry(first, first.severity)
        yield from _listed(f"An edit at {first.cause} would cure", others)
    if outcome.failure is not None and outcome.code not in STOPPED:
        yield from failure_text(outcome.failure)
    yield Line()


def _grouped(
    entries: list[ProgramFinding], shared: Callable[[ProgramFinding], object]
) -> Iterable[list[ProgramFinding]]:
    groups: dict[object, list[ProgramFinding]] = {}
    for entry in entries:
        groups.setdefault((entry.code, entry.severity, shared(entry)), []).append(entry)
    return groups.values()


def _listed(lead: str, others: list[ProgramFinding]) -> Iterator[Line]:
    if others:
        yield Line(f"  {lead} {count(len(others), 'more line')}:")
    for other in others:
        yield Line(f"    {place_of(other)}: {other.source}", wrap=None)


def place_of(entry: ProgramFinding) -> str:
    cell = "" if entry.cell is None else f":cell {entry.cell}"
    return _shown(entry.file + cell, entry.line)


def _shown(file: str, line: int) -> str:
    return f"{file.removeprefix(os.path.join(os.getcwd(), ''))}:{line}"


def _entry(entry: ProgramFinding, label: str) -> Iterator[Line]:
    times = f" ({entry.count:,} times)" if entry.count > 1 else ""
    head, colour = f"{label}[{entry.code}]", COLOURS[entry.severity]
    yield Line()
    yield Line(f": {place_of(entry)}{times}", head, colour, wrap=None)
    if entry.source:
        yield Line(f"    {entry.source}", wrap=None)
    yield from (Line(f"  {entry.message}"), Line(f"  help: {entry.help}", wrap=8))


def failure_text(failure: Failure) -> Iterator[Line]:
    yield Line()
    if failure.place.file:
        yield Line(f" {_shown(*failure.place)}", "Stopped at:", "red", wrap=None)
        yield Line(f"    {failure.source}", wrap=None)
    if failure.our_line:
        yield Line(
            f"  This is a fault in ckptconv ({failure.our_line}), and not in the program. Please "
            "report it, with the traceback above."
        )
    elif failure.explanation:
        yield Line(f"  {failure.explanation}")
