"""One round of edits: from what a rehearsal saw, and from what the text says."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..findings.clues import Clue, Seen
from . import moves, precision
from .cuda_calls import call_edits
from .devices import literal_edits, method_edits
from .guards import guard_edits
from .helpers import with_definitions
from .program import Program
from .sites import Site, sites_of
from .source import Edit, Source
from .tensor_types import type_edits

Pass = Callable[[Program], dict[str, list[Edit]]]
_DEEPEST = 4  # spellings that lie inside each other take a turn each


def _in_each_file(edits: Callable[[Source, Program], Iterator[Edit]]) -> Pass:
    return lambda program: {path: list(edits(f, program)) for path, f in program.files.items()}


# Guards come first, as what stays behind a test for CUDA needs no edit.
_BY_SPELLING: list[Pass] = [
    guard_edits,
    _in_each_file(literal_edits),
    _in_each_file(method_edits),
    type_edits,
    _in_each_file(call_edits),
]
_BY_CLUE: dict[Seen, Callable[[Site], Iterator[Edit]]] = {
    Seen.FLOAT64: precision.float64,
    Seen.FLOAT64_BACK: precision.way_back,
    Seen.TAG: precision.loaded,
    Seen.NUMPY: moves.numpy,
    Seen.TYPE_NAME: moves.type_name,
    Seen.GENERATOR: moves.generator,
    Seen.CUDA: moves.torchs_cuda,
}
# These may come of a test for CUDA that was false, so they wait until the guards have been edited.
_BY_LATE_CLUE: dict[Seen, Callable[[Site], Iterator[Edit]]] = {
    Seen.STRAY: moves.stray,
    Seen.DESTINATION: moves.destination,
    Seen.WANTED_ON_THE_CPU: moves.wanted_on_the_cpu,
    Seen.UNMOVED_PARALLEL: moves.unmoved_parallel,
}


def revised(program: Program, clues: list[Clue]) -> Program:
    """This very one, if there is nothing certain to do."""
    are_guards_done = program.edited(guard_edits(program)) is program
    table = _BY_CLUE | _BY_LATE_CLUE if are_guards_done else _BY_CLUE
    edits: dict[str, list[Edit]] = {}
    for site in sites_of(program, clues):
        found = (edit for seen in table if site.details(seen) for edit in table[seen](site))
        edits.setdefault(site.file.path, []).extend(edit for edit in found if edit.splices)
    draft = program.edited(edits)
    for find_edits in _BY_SPELLING:
        for _ in range(_DEEPEST):
            before, draft = draft, draft.edited(find_edits(draft))
            if draft is before:
                break
    if draft is program:
        return program
    files = {path: with_definitions(file, draft.names) for path, file in draft.files.items()}
    return replace(draft, files=files)
