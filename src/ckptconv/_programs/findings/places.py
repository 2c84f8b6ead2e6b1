"""Which line of the program is running."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = {"site-packages", "dist-packages"}
_HIDDEN_PACKAGES = ("torch", "ckptconv", "functorch")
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
    _own_packages.add(module.partition(".")[0])
    _owner.cache_clear()


@functools.cache
def is_installed(file: str) -> bool:
    return not _INSTALLED.isdisjoint(file.split(os.sep))


@functools.cache
def _owner(file: str, module: str) -> Owner:
    package = module.partition(".")[0]
    if package in _HIDDEN_PACKAGES or file.startswith(("<frozen", "<eval_with_key")):
        return Owner.TORCH
    if is_installed(file):
        return Owner.PROGRAM if module == "__main__" or package in _own_packages else Owner.LIBRARY
    return Owner.TORCH if file.startswith(_STANDARD) else Owner.PROGRAM


def owner_of(frame: FrameType) -> Owner:
    return _owner(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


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
    return Place(frame.f_code.co_filename, frame.f_lineno or 0) if frame else Place("", 0)


def nearest_own() -> Place:
    return place_of(next((frame for frame in frames() if owner_of(frame) is Owner.PROGRAM), None))


def direct_caller() -> Owner:
    """Of the function of ours that is running."""
    callers = (f for f in frames() if not str(f.f_globals.get("__name__")).startswith("ckptconv."))
    return next(map(owner_of, callers), Owner.TORCH)
