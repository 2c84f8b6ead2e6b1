"""Keeps one entry for each code and line."""

from __future__ import annotations

import os
import shlex
import threading

from ..._results import ProgramFinding
from ..._tables.findings import BLOCKER, NOTE, WARNING
from . import places
from .faults import Fault
from .places import Owner, Place

_MOST_NAMED = 5  # other lines of one kind, in a message
_MADE = "The CPU tensor was made at", "Another was made at"  # the first, and later ones
_CALLED = "Your code led here from", "It also led here from"
_CAUGHT = "The program catches that error."
_LOADERS = {"load": "f", "load_file": "filename"}  # of torch and safetensors, and their file


class Ledger:
    def __init__(self, entries: list[ProgramFinding] | None = None) -> None:
        self.entries = [] if entries is None else entries
        self._entries: dict[tuple[str, Place], ProgramFinding] = {}
        self._named: dict[tuple[object, ...], set[Place]] = {}
        self._lock = threading.Lock()
        self._start = os.getcwd()

    def shown(self, place: Place) -> str:
        return f"{place.file.removeprefix(os.path.join(self._start, ''))}:{place.line}"

    def add(
        self, fault: Fault, place: Place, severity: str = BLOCKER, made: Place | None = None
    ) -> None:
        key = fault.code, place
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                entry = self._entries[key] = _new_entry(fault, place, severity)
                self.entries.append(entry)
            elif severity == BLOCKER and entry.severity == WARNING:  # this time nothing catches it
                entry.severity, entry.message = BLOCKER, entry.message.replace(f" {_CAUGHT}", "")
            entry.count += 1
            for leads, other in (_MADE, made), (_CALLED, _own_caller(place)):
                named = self._named.setdefault((*key, leads), set())
                if other and other.file and other not in named and len(named) < _MOST_NAMED:
                    _extend(entry, f"{leads[bool(named)]} {self.shown(other)}: {other.source}")
                    named.add(other)

    def add_repair(self, fault: Fault, made: Place | None = None) -> None:
        self.add(fault, places.place_of(places.outside_torch()), NOTE, made)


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
    for frame in places.frames() if fault.code in ("cuda", "float64") else ():
        name = _LOADERS.get(frame.f_code.co_name)
        is_loader = str(frame.f_globals.get("__name__")).startswith(("ckptconv.", "safetensors."))
        file = frame.f_locals.get(name) if name and is_loader else None
        file = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        if isinstance(file, str | os.PathLike):
            return f" Or fix the file: ckptconv convert {shlex.quote(os.fsdecode(file))}"
    return ""
