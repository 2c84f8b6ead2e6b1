"""`fix`: rehearses, edits, and rehearses the edits, until nothing certain is left to do."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from .._errors import bad_option
from .._tables.findings import BLOCKER, WARNING
from .drafts import digest, draft_of
from .edits import files, notes
from .edits.program import Program
from .edits.revise import revised
from .edits.source import Source
from .findings.places import Place
from .launch import Command, Outcome, launch

MOST_RUNS = 8
_SLACK = 1.2, 2  # after Ctrl-C, a check gets that many times the first run's time, and seconds
_ENDINGS = {signal.SIGTERM, signal.SIGHUP}


class Trial(NamedTuple):
    """A version of the program, and its rehearsal."""

    program: Program
    outcome: Outcome

    @property
    def was_cut_short(self) -> bool:
        return signal.SIGINT in self.outcome.signals or self.outcome.code == 128 + signal.SIGINT

    @property
    def has_failed(self) -> bool:
        return bool(self.outcome.code) and not self.was_cut_short

    @property
    def stop(self) -> Place | None:
        """Where it failed, if that is known."""
        failure = self.outcome.failure
        return self.origin(*failure.place) if failure and self.has_failed else None

    @property
    def failed_by_itself(self) -> bool:
        """And not at a fault that a Mac would have."""
        return self.has_failed and self.stop not in self.lines_with(BLOCKER)

    def origin(self, file: str, line: int) -> Place:
        """That line's place in the unedited program."""
        source = self.program.files.get(os.path.realpath(file))
        return Place(source.path, source.origin(line)) if source else Place(file, line)

    def lines_with(self, severity: str) -> dict[Place, set[str]]:
        """Each with the codes of its findings."""
        found: dict[Place, set[str]] = {}
        for each in self.outcome.result.findings:
            if each.severity == severity:
                found.setdefault(self.origin(each.file, each.line), set()).add(each.code)
        return found


@dataclass
class Fix:
    trial: Trial  # of the version that the patch gives
    changes: list[files.Change] = field(default_factory=list)
    withdrawn: Trial | None = None  # a version with more edits, which failed
    runs_only_once: bool = False  # whether the program, unedited, fails a second run

    @property
    def code(self) -> int:
        if stopped := _ENDINGS.intersection(self.trial.outcome.signals):
            return 128 + min(stopped)
        if self.trial.failed_by_itself and not self.runs_only_once:
            return 2
        return int(self.trial.was_cut_short or not self.trial.outcome.result.ready)


class Fixer:
    """`announce` is told the number of each run, before it starts."""

    def __init__(self, command: Command, announce: Callable[[int], None]) -> None:
        if command.is_notebook:
            raise bad_option("`fix` edits no notebook. `ckptconv run` repairs one as it runs.")
        self._command = command
        self._announce = announce
        self._runs = 0
        self._seconds: float | None = None
        self._originals: dict[str, Source] = {}

    def fix(self) -> Fix:
        first = self._rehearse(Program.of({}))
        result = Fix(first)
        # A line whose error the program catches is a probe, and an edit would change its answer.
        frozen = set(first.lines_with(WARNING))
        while self._may_go_on(result.trial):
            program = replace(result.trial.program, frozen=frozenset(frozen))
            if (draft := revised(program, result.trial.outcome.records.clues)) is program:
                break
            trial = self._rehearse(draft)
            if misfits := _misfits(trial, result.trial) - frozen:
                frozen |= misfits
            elif not _is_worse(trial, result.trial):
                result.trial = trial
            else:
                result.runs_only_once = self._rehearse(program).stop == trial.stop
                result.withdrawn = None if result.runs_only_once else trial
                result.trial = trial if result.runs_only_once else result.trial
                break
        if result.code < 2:
            result.changes = self._changes(result.trial.program)
        return result

    def _may_go_on(self, trial: Trial) -> bool:
        is_ended = _ENDINGS.intersection(trial.outcome.signals)
        is_clean = not trial.has_failed and not trial.lines_with(BLOCKER)
        return not is_ended and not is_clean and self._runs < MOST_RUNS

    def _rehearse(self, program: Program) -> Trial:
        self._runs += 1
        self._announce(self._runs)
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="ckptconv-") as folder:
            for source in program.files.values():
                if source.notes:
                    draft_of(source.path, folder).write_bytes(source.content)
            outcome = launch(self._command, True, None, folder, self._seconds)
        if self._seconds is None and signal.SIGINT in outcome.signals:
            self._seconds = (time.monotonic() - began) * _SLACK[0] + _SLACK[1]
        self._read(outcome.records.files)
        sources = {**self._originals, **program.files}
        return Trial(
            replace(program, files=sources) if program.files else Program.of(sources), outcome
        )

    def _read(self, loaded: dict[str, str]) -> None:
        script = Path(self._command.name).resolve()
        start = Path.cwd().resolve() if self._command.is_module else script.parent
        for name, known in loaded.items():
            path = Path(name)
            if name in self._originals or not path.is_file() or not files.is_own(path, start):
                continue
            if digest(content := path.read_bytes()) != known:
                raise files.changed_meanwhile(path)
            if (source := Source.decode(name, content)) is not None:
                self._originals[name] = source

    def _changes(self, program: Program) -> list[files.Change]:
        edited = (source for _, source in sorted(program.files.items()) if source.notes)
        found = [
            files.Change(Path(s.path), self._originals[s.path].content, s.content) for s in edited
        ]
        files.require_unchanged({change.path: change.before for change in found})
        return found


def _is_worse(trial: Trial, before: Trial) -> bool:
    """Whether it fails where the version before it got through."""
    return trial.failed_by_itself and not before.has_failed


def _misfits(trial: Trial, before: Trial) -> set[Place]:
    """The lines whose newest edits did not serve: the fault is still there, or it failed there."""
    faults, found = trial.lines_with(BLOCKER), set()
    for path, source in trial.program.files.items():
        earlier = before.program.files.get(path)
        for line, note in source.notes - (earlier.notes if earlier else set()):
            place = Place(path, line)
            is_broken = trial.failed_by_itself and place == trial.stop != before.stop
            is_uncured = note.code != notes.DEVICE.code and note.code in faults.get(place, ())
            if is_broken or is_uncured:
                found.add(place)
    return found
