"""What the process is busy with. The command line shows it when that takes a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

_now = SimpleNamespace(text="Reading")


def note(text: str) -> None:
    _now.text = text


def current() -> str:
    return str(_now.text)


@contextmanager
def paused() -> Iterator[None]:
    """Nothing is shown, as a download has a bar of its own."""
    before, _now.text = _now.text, ""
    try:
        yield
    finally:
        _now.text = _now.text or before
