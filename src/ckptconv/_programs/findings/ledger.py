"""Keeps one entry for each code and line."""

from __future__ import annotations

import os
import re
import threading

from ..._results import ProgramFinding
from ..._shell import path_word
from ..._tables.findings import BLOCKER, NOTE, WARNING
from . import faults, places
from .faults import Fault
from .journal import Facts, Journal
from .places import Owner, Place

_MOST_NAMED = 5  # other lines of one kind, in a message
_MADE = "The CPU tensor was made at", "Another was made at"  # the first, and later ones
_CHOSEN = "The device was chosen at", "It was also chosen at"
_CALLED = "Your code led here from", "It also led here from"
_CAUGHT = "The program catches that error."
# These repairs are told even where their line has had another of the same code.
_CHANGE_NUMBERS = faults.AUTOCAST, faults.FOREIGN_RANDOM_STATE, faults.FLOAT64
_NAMES_CUDA = re.compile(r"""\.cuda\(|["']cuda""")
_LOADERS = {"load": "f", "load_file": "filename"}  # of torch and safetensors, and their file


class Ledger:
    """`kind` says whether its entries are "findings" or "repairs"."""

    def __init__(self, kind: str = "findings", journal: Journal | None = None) -> None:
        self.entries: list[ProgramFinding] = []
        self.facts = Facts()
        self._kind = kind
        self._journal = journal
        self._start = os.getcwd()
        self._begin()

    def _begin(self) -> None:
        """A forked child begins again, or it would count its parent's entries as its own."""
        self.entries.clear()
        self._entries: dict[tuple[str, Place], ProgramFinding] = {}
        self._named: dict[tuple[object, ...], set[Place]] = {}
        self._lock = threading.RLock()
        self._process, self._writer = os.getpid(), os.urandom(8).hex()

    def shown(self, place: Place) -> str:
        return f"{place.file.removeprefix(os.path.join(self._start, ''))}:{place.line}"

    def note(self, fact: str, value: object = True) -> None:
        if not getattr(self.facts, fact):
            setattr(self.facts, fact, value)
            if self._journal is not None:
                self._journal.note(fact, value)

    def add(
        self, fault: Fault, place: Place, severity: str = BLOCKER, made: Place | None = None
    ) -> None:
        if self._process != os.getpid():
            self._begin()
        if fault.code == "cuda" and (asker := _who_asked_for_cuda(place)) != place:
            fault, place = faults.CUDA if fault is faults.CUDA_CALL else fault, asker
        with self._lock:
            if (entry := self._entries.get((fault.code, place))) is None:
                entry = self._entries[fault.code, place] = _new_entry(fault, place, severity)
                self.entries.append(entry)
            before = entry.message
            if severity == BLOCKER and entry.severity == WARNING:  # this time nothing catches it
                entry.severity, entry.message = BLOCKER, entry.message.replace(f" {_CAUGHT}", "")
            if severity == NOTE and fault in _CHANGE_NUMBERS and fault.repair not in entry.message:
                _extend(entry, fault.repair)
            entry.count += 1
            self._name_other_line(entry, _CHOSEN if fault.code == "cuda" else _MADE, made)
            if made and made.file and entry.count == 1:
                entry.cause = self.shown(made)
            self._name_other_line(entry, _CALLED, _own_caller(place))
            if entry.message != before or entry.count.bit_count() == 1:  # 1, 2, 4, 8 and so on
                self._record(entry)

    def add_once(self, fault: Fault, place: Place) -> None:
        if (fault.code, place) not in self._entries:
            self.add(fault, place)

    def add_repair(self, fault: Fault, place: Place | None = None) -> None:
        self.add(fault, place or places.here(), NOTE)

    def record_counts(self) -> None:
        if self._process == os.getpid():
            for entry in self.entries:
                self._record(entry)

    def _record(self, entry: ProgramFinding) -> None:
        if self._journal is not None:
            self._journal.add_entry(self._kind, self._writer, entry)

    def _name_other_line(
        self, entry: ProgramFinding, leads: tuple[str, str], other: Place | None
    ) -> None:
        named = self._named.setdefault((id(entry), leads), set())
        if other and other.file and other not in named and len(named) < _MOST_NAMED:
            _extend(entry, f"{leads[bool(named)]} {self.shown(other)}: {other.source}")
            named.add(other)


def _who_asked_for_cuda(place: Place) -> Place:
    """A library uses CUDA because the program told it to, unless its own line insists on it."""
    own = _own_caller(place)
    insists = _NAMES_CUDA.search(place.source) and not (own and "cuda" in own.source)
    return own if own and own.file and not insists else place


def _new_entry(fault: Fault, place: Place, severity: str) -> ProgramFinding:
    message = fault.repair if severity == NOTE else fault.message
    advice = fault.help + _conversion(fault)
    entry = ProgramFinding(
        fault.code, severity, place.file, place.line, message, advice, 0, place.source
    )
    if severity == WARNING:
        _extend(entry, _CAUGHT)
    return entry


def _extend(entry: ProgramFinding, sentence: str) -> None:
    entry.message = f"{entry.message.rstrip('.!')}. {sentence}"


def _own_caller(place: Place) -> Place | None:
    """If that line is running, and is a library's, the nearest line of the program."""
    frame = places.outside_torch() if places.is_installed(place.file) else None
    if frame is None or places.place_of(frame) != place or places.owner_of(frame) is Owner.PROGRAM:
        return None
    return places.nearest_own()


def _conversion(fault: Fault) -> str:
    """If a checkpoint is being loaded, the command that fixes the file."""
    if fault.code not in ("cuda", "float64"):
        return ""
    for frame in places.frames():
        is_loader = str(frame.f_globals.get("__name__")).startswith(("ckptconv.", "safetensors."))
        if is_loader and frame.f_code.co_name in _LOADERS:
            file = frame.f_locals.get(_LOADERS[frame.f_code.co_name])
            path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
            if isinstance(path, str | os.PathLike):
                return f" Or fix the file: ckptconv convert {path_word(os.fsdecode(path))}"
    return ""
