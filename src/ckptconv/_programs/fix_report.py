"""What `fix` did and left, by the lines of the files as they stand on the disk."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from .._results import ProgramFinding, Rehearsal
from .._tables.findings import NOTE
from .edits import notes
from .findings.places import Place
from .fixing import Fix, Trial
from .launch import Outcome

_PLACE = re.compile(r"(?<=at )([^\n:]+):(\d+)")  # another line, in a message


def as_on_disk(trial: Trial, is_written: bool) -> Outcome:
    """Its outcome, with its edits for repairs."""
    outcome = trial.outcome
    result = replace(outcome.result, repairs=_edits(trial, is_written))
    if is_written:
        return outcome._replace(result=result)
    result.findings = [_unedited(trial, finding) for finding in result.findings]
    failure = outcome.failure
    if failure is not None:
        place = trial.origin(*failure.place)
        failure = failure._replace(place=place, source=place.source)
    return outcome._replace(result=result, failure=failure)


def report_of(fix: Fix, is_written: bool) -> Rehearsal:
    result = as_on_disk(fix.trial, is_written).result
    return replace(result, ready=fix.code == 0, repairs=result.repairs if fix.changes else [])


def _edits(trial: Trial, is_written: bool) -> list[ProgramFinding]:
    found = []
    for path, source in sorted(trial.program.files.items()):
        for origin, note in sorted(source.notes):
            later = (at for at, each in enumerate(source.origins, 1) if each >= origin)
            line = next(later, origin) if is_written else origin
            if note is not notes.DEFINITION:
                text = Place(path, line).source
                found.append(ProgramFinding(note.code, NOTE, path, line, note.message, "", 1, text))
    return found


def _unedited(trial: Trial, finding: ProgramFinding) -> ProgramFinding:
    def renumbered(found: re.Match[str]) -> str:
        return f"{found[1]}:{trial.origin(os.path.abspath(found[1]), int(found[2])).line}"

    place = trial.origin(finding.file, finding.line)
    return replace(
        finding,
        line=place.line,
        source=place.source,
        message=_PLACE.sub(renumbered, finding.message),
        cause=_PLACE.sub(renumbered, f"at {finding.cause}").removeprefix("at "),
    )
