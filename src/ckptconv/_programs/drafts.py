"""Runs edited copies in place of the program's files, which stay as they are on the disk.

The code keeps its file's name, so tracebacks, findings and `__file__` are those of the real file.
"""

from __future__ import annotations

import hashlib
import io
import os
import sys
import tokenize
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from .findings import places
from .findings.journal import Journal
from .patches import Patches

_RUN_SCRIPT = "__import__('importlib').import_module('ckptconv._programs.drafts').run_script()"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def draft_of(file: str, folder: str) -> Path:
    """Where its edited copy is, if it has one."""
    return Path(folder, digest(os.fsencode(os.path.realpath(file))))


def substitute(folder: str, journal: Journal) -> None:
    """From now on. Each file that is loaded, and is not installed, goes into the journal."""

    def record(file: str) -> None:
        if places.owner_of_file(file, "") is places.Owner.PROGRAM and os.path.isfile(file):
            journal.add_file(os.path.realpath(file), digest(Path(file).read_bytes()))

    def get_code(original: Callable[..., CodeType], loader: SourceFileLoader, name: str) -> Any:
        record(loader.path)
        if not places.is_installed(loader.path) and draft_of(loader.path, folder).exists():
            return loader.source_to_code(draft_of(loader.path, folder).read_bytes(), loader.path)
        return original(loader, name)  # only this reads or writes bytecode

    def open_source(original: Callable[..., Any], file: str) -> Any:
        draft = draft_of(file, folder)
        return original(str(draft) if draft.exists() else file)

    if os.path.isfile(sys.argv[0]):
        record(sys.argv[0])
        if draft_of(sys.argv[0], folder).exists():
            _start_again()
    patches = Patches()  # never closed
    patches.wrap(SourceFileLoader, "get_code", get_code)
    patches.wrap(io, "open_code", open_source)  # for runpy, and so for a child that is spawned
    patches.wrap(tokenize, "open", open_source)  # for linecache
    sys.excepthook = sys.__excepthook__ = traceback.print_exception  # Python's own reads the disk
    if "--assert=plain" not in (options := os.environ.get("PYTEST_ADDOPTS", "")):
        os.environ["PYTEST_ADDOPTS"] = f"{options} --assert=plain"  # or pytest reads files itself


def _start_again() -> None:
    """Python opens a script in C, where no patch reaches."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *options, "-c", _RUN_SCRIPT, *sys.argv])


def run_script() -> None:
    del sys.argv[0]
    file = os.path.abspath(sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    names = vars(sys.modules["__main__"])
    names.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    with io.open_code(file) as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    exec(code, names)
