"""Runs a script or a module as `python` would."""

from __future__ import annotations

import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from .._errors import ReadError
from .findings import places
from .findings.places import Place

INTERRUPTED = 130
_run_module = vars(runpy)["_run_module_as_main"]  # what `python -m` calls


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
        sys.argv = [self.name, *self.arguments]
        try:
            try:
                self._run_as_main()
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

    def _run_as_main(self) -> None:
        """It stays `__main__` afterwards, for threads and exit handlers that pickle its classes."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        if self.is_module:
            places.adopt(self.name)
            sys.path[:1] = [os.getcwd()]
            _run_module(self.name)
        elif pkgutil.get_importer(self.start.file) is not None:  # a folder, or a zip
            sys.path[:1] = [self.start.file]
            _run_module("__main__", alter_argv=False)
        else:
            sys.path[:1] = [os.path.dirname(os.path.realpath(self.name))]
            kind = SourcelessFileLoader if self.name.endswith(".pyc") else SourceFileLoader
            file, loader = self.start.file, kind("__main__", self.start.file)
            vars(main).update(__file__=file, __cached__=None, __loader__=loader)
            if kind is SourcelessFileLoader:
                loader.exec_module(main)
            else:  # which leaves no __pycache__ beside it
                exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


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
