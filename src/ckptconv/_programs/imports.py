"""Acts when the program imports something, and keeps our own imports out of its way."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `action` once that module has loaded, before its importer can use it."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        if name in sys.modules:
            action()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *args) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        original = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            original(module)
            if self in sys.meta_path:
                self.cancel()
                self._action()

        loader.exec_module = exec_module


@contextmanager
def apart_from(folders: list[str]) -> Iterator[None]:
    """A program's own profile.py must neither be run by our imports, nor be hidden by them."""
    path, known = sys.path[:], set(sys.modules)
    sys.path.sort(key=lambda folder: folder in folders)  # so they come last
    try:
        yield
    finally:
        sys.path[:] = path
        for name in {name for name in sys.modules.keys() - known if "." not in name}:
            own = PathFinder.find_spec(name, path) if PathFinder.find_spec(name, folders) else None
            if own and own.origin and own.origin != getattr(sys.modules[name], "__file__", None):
                del sys.modules[name]
