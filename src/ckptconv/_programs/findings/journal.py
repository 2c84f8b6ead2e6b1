"""The file in which each of the program's processes records a finding as soon as it has one.

So no ending loses any. It has a line of JSON for each record, and a process's later record of a
finding replaces its earlier one.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..._results import ProgramFinding
from ..._tables.findings import BLOCKER
from .clues import Clue
from .failures import Failure
from .places import Place

_open, _write, _close, _dumps = os.open, os.write, os.close, json.dumps  # a test may mock these


@dataclass
class Facts:
    """What is learnt of a program, besides its findings. The first to be noted stands."""

    has_started: bool = False
    was_interrupted: bool = False
    used_mps: bool = False
    cuda_asked: Place | None = None  # the first line that asked whether there is CUDA
    took_the_offer: bool = False  # whether it used CUDA, once it was told that there is some
    chosen: tuple[str, str] | None = None  # the device, and why it is not mps
    refusal: tuple[str, str] | None = None  # the code and message of an error of ours


class Journal:
    def __init__(self, path: str) -> None:
        self._path = path

    def note(self, fact: str, value: object) -> None:
        self._append("fact", [fact, value])

    def add_entry(self, kind: str, writer: str, entry: ProgramFinding) -> None:
        self._append(kind, [writer, dataclasses.asdict(entry)])

    def add_failure(self, failure: Failure) -> None:
        self._append("failure", failure._replace(source=failure.place.source, fault=None))

    def add_clue(self, clue: Clue) -> None:
        self._append("clue", clue)

    def add_file(self, path: str, digest: str) -> None:
        """A source file that the program has loaded."""
        self._append("file", [path, digest])

    def _append(self, kind: str, content: object) -> None:
        """It is opened each time, as a program may close every file, or outlive the command."""
        with suppress(FileNotFoundError):
            handle = _open(self._path, os.O_WRONLY | os.O_APPEND)
            try:
                _write(handle, f"\n{_dumps([kind, content])}\n".encode())
            finally:
                _close(handle)


@dataclass
class Records:
    facts: Facts = field(default_factory=Facts)
    findings: list[ProgramFinding] = field(default_factory=list)
    repairs: list[ProgramFinding] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    clues: list[Clue] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # from a real path to its bytes' digest


def read(lines: Iterable[bytes]) -> Records:
    records = Records()
    latest: dict[str, dict[object, ProgramFinding]] = {"findings": {}, "repairs": {}}
    for kind, content in _whole_records(lines):
        if kind == "fact":
            name, value = content
            setattr(records.facts, name, getattr(records.facts, name) or value)
        elif kind == "failure":
            records.failures.append(Failure(Place(*content[0]), *content[1:]))
        elif kind == "clue":
            records.clues.append(Clue.from_json(content))
        elif kind == "file":
            records.files.setdefault(*content)
        else:
            writer, entry = content[0], ProgramFinding(**content[1])
            latest[kind][writer, entry.code, entry.file, entry.line] = entry
    records.findings = _merged(latest["findings"].values())
    records.repairs = _merged(latest["repairs"].values())
    return records


def _whole_records(lines: Iterable[bytes]) -> Iterator[Any]:
    for line in lines:
        with suppress(ValueError):  # blank, or cut short as its process was killed
            yield json.loads(line)


def _merged(entries: Iterable[ProgramFinding]) -> list[ProgramFinding]:
    """One for each code and line, however many processes met it."""
    merged: dict[object, ProgramFinding] = {}
    for entry in entries:
        first = merged.setdefault((entry.code, entry.file, entry.line), entry)
        if first is not entry:
            first.count += entry.count
            if entry.severity == BLOCKER != first.severity:
                first.severity, first.message = BLOCKER, entry.message
    return list(merged.values())
