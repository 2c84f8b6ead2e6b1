"""Pauses Python's garbage collector while a graph is alive."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()  # the pauses that turned the collector off


@contextmanager
def collector_paused() -> Iterator[None]:
    """A large graph is millions of new objects and no garbage: collecting would double the time.

    As a decorator it outlasts the function's locals, so the graph is gone before any collection.
    """
    pause = object()
    if gc.isenabled():
        _pauses.add(pause)
        gc.disable()
    try:
        yield
    finally:
        if pause in _pauses:
            gc.enable()
            _pauses.discard(pause)


def _resume_in_child() -> None:
    """The thread that would have ended the pause does not exist here."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
