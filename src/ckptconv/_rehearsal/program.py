"""Runs a script or a module as `python` would."""

from __future__ import annotations

import builtins
import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from .._errors import ReadError
from . import places
from .places import Place

INTERRUPTED = 130


class Ending(NamedTuple):
    code: int  # as Python would exit
    error: BaseException | None = None


class Program(NamedTuple):
    name: str
    arguments: list[str]
    is_module: bool

    @property
    def start(self) -> Place:
        return Place(self.name if self.is_module else os.path.abspath(self.name), 1)

    def check(self) -> None:
        """Raises ReadError if it is not there. Nothing of it runs."""
        top = self.name.partition(".")[0]
        if self.is_module and not (
            top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))
        ):
            raise ReadError(
                "not-found",
                f"Python finds no module named {self.name}. Check its name.",
            )
        if not self.is_module and not os.path.exists(self.name):
            raise ReadError(
                "not-found",
                f"There is no script at {self.name}. Leave out `python`; for a module, use -m.",
            )

    def run(self) -> Ending:
        if self.is_module:
            places.adopt(self.name)
        sys.path[:1] = [
            os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name))
        ]
        sys.argv = [self.name, *self.arguments]
        try:
            try:
                if self.is_module:
                    runpy.run_module(self.name, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(self.start.file, run_name="__main__")
                ending = Ending(0)
            except SystemExit as stop:
                ending = Ending(_exit_code(stop))
            except Exception as error:
                _print_traceback(error)
                ending = Ending(1, error)
            _wait_for_threads()
        except KeyboardInterrupt:
            return Ending(INTERRUPTED)
        return ending


def _exit_code(stop: SystemExit) -> int:
    if stop.code is None or isinstance(stop.code, int):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1


def _print_traceback(error: Exception) -> None:
    """Without our own frames, which say nothing about the program."""
    described = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(__file__), runpy.__file__, "<frozen runpy>"
    described.stack[:] = [frame for frame in described.stack if not frame.filename.startswith(ours)]
    print("".join(described.format()), end="", file=sys.stderr)


def _wait_for_threads() -> None:
    """As Python does before it exits. An idle pool's workers end only then, so are passed over."""
    for thread in threading.enumerate():
        is_pooled = str(
            getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
        ).startswith("concurrent.")
        if thread is not threading.current_thread() and not thread.daemon and not is_pooled:
            thread.join()


def at_first_import_of_torch(action: Callable[[], None]) -> None:
    """We have imported it already, but the program may set up its environment first."""
    original = builtins.__import__

    def watching(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == "torch" and places.direct_caller() is not places.Owner.TORCH:
            if builtins.__import__ is watching:
                builtins.__import__ = original
            action()
        return original(name, *args, **kwargs)

    builtins.__import__ = watching
