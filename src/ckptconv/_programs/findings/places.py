"""Which line of the program is running."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import threading
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

# Homebrew reaches its standard library by two paths, so real ones are compared.
_STANDARD = os.path.join(os.path.dirname(os.path.realpath(threading.__file__)), "")
_INSTALLED = {"site-packages", "dist-packages"}
_HIDDEN_PACKAGES = ("torch", "ckptconv", "functorch")
CELL = re.compile(r"(?<=\.ipynb):cell (\d+)$", re.IGNORECASE)  # how a cell's "file" ends
_STARTERS = re.compile(
    r"from multiprocessing\.|ckptconv\._programs"
)  # of a child, or of a notebook
_MAIN = ("__main__", "__mp_main__")  # the second is the script, in a child that was spawned
_own_packages: set[str] = set()


class Owner(Enum):
    TORCH = auto()  # or Python itself, or ckptconv
    LIBRARY = auto()
    PROGRAM = auto()


class Place(NamedTuple):
    file: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def adopt(module: str) -> None:
    """The package that `-m` names is the program, wherever it is installed."""
    _own_packages.update({module.partition(".")[0]} - {"", *_HIDDEN_PACKAGES})
    owner_of_file.cache_clear()


@functools.cache
def is_installed(file: str) -> bool:
    return not _INSTALLED.isdisjoint(file.split(os.sep))


@functools.cache
def owner_of_file(file: str, module: str) -> Owner:
    package = module.partition(".")[0]
    if package in _HIDDEN_PACKAGES or file.startswith(("<frozen", "<eval_with_key")):
        return Owner.TORCH
    if file == "<string>" and _STARTERS.search(" ".join(sys.orig_argv)):
        return Owner.TORCH
    if is_installed(file):
        is_own = package in _own_packages or (module in _MAIN and not _is_torchs(file))
        return Owner.PROGRAM if is_own else Owner.LIBRARY
    return Owner.TORCH if os.path.realpath(file).startswith(_STANDARD) else Owner.PROGRAM


def _is_torchs(file: str) -> bool:
    return f"-packages{os.sep}torch{os.sep}" in file


def owner_of(frame: FrameType) -> Owner:
    return owner_of_file(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


def frames() -> Iterator[FrameType]:
    """From the innermost out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def outside_torch() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and owner_of(frame) is Owner.TORCH:
        frame = frame.f_back
    return frame


def place_of(frame: FrameType | None) -> Place:
    """What IPython's %time runs has no file, so its place is the cell that has it."""
    if frame and frame.f_code.co_filename.startswith(("<timed", "<magic")):
        frame = frame.f_back
        while frame and owner_of(frame) is not Owner.PROGRAM:
            frame = frame.f_back
        return place_of(frame)
    return Place(frame.f_code.co_filename, frame.f_lineno or 0) if frame else Place("", 0)


def here() -> Place:
    """The innermost line outside torch."""
    frame = outside_torch()
    return place_of(frame) if frame else _origin()


def nearest_own() -> Place:
    own = next((frame for frame in frames() if owner_of(frame) is Owner.PROGRAM), None)
    return place_of(own) if own else _origin()


def note_origin(worker: object) -> None:
    """Of a thread or a process that is being started, and may run no line of the program."""
    vars(worker)["ckptconv_origin"] = tuple(nearest_own())


def _origin() -> Place:
    processes = sys.modules.get("multiprocessing.process")
    workers = threading.current_thread(), processes and processes.current_process()
    known = (getattr(worker, "ckptconv_origin", None) for worker in workers)
    return Place(*next(filter(None, known), ("", 0)))


def direct_caller() -> Owner:
    """Of the function of ours that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_ours(frame):
        frame = frame.f_back
    return owner_of(frame) if frame else Owner.TORCH


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("ckptconv.")
