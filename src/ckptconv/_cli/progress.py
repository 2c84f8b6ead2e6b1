"""Shows on a terminal that work is going on."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from .._errors import CheckpointError
from .._streaming import activity
from . import terminal

if TYPE_CHECKING:
    from tqdm import tqdm

    from .._trees.source import Source

PATIENCE = 0.7  # seconds of silence before anything is shown
_TICK = 0.25


class _Cancelled(BaseException):
    """Stops the other threads' conversions when the main thread is interrupted."""


def _size(source: Source) -> int:
    try:
        return sum(stamp[0] for stamp in source.stamps().values())
    except CheckpointError:
        return 0  # its own task will report that


class Bar:
    """Says what is being done. If it `counts`, it also has one bar for all the sources' bytes."""

    def __init__(self, sources: Sequence[Source], visible: bool, counts: bool) -> None:
        self.cancelled = False
        self._lock = threading.Lock()
        self._bar: tqdm[NoReturn] | None = None
        visible = visible and sys.stderr is not None and sys.stderr.isatty()
        self._counts = visible and counts
        self._sizes = [*map(_size, sources)] if self._counts else []
        self._shown = [0] * len(sources)
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        if self._counts and all(source.is_local for source in sources):  # or downloads come first
            self._start()
        if visible:
            self._ticker.start()

    def _start(self) -> tqdm[NoReturn]:
        from tqdm import tqdm

        terminal.show_status("")
        tqdm.set_lock(threading.RLock())  # its default lock starts a helper process on a Mac
        self._bar = tqdm(total=sum(self._sizes), unit="B", unit_scale=True, leave=False)
        return self._bar

    def _tick(self) -> None:
        start, wait = time.monotonic(), PATIENCE
        while not self._closed.wait(wait):
            wait, doing = _TICK, activity.current()
            with self._lock:
                if self._bar is not None and doing:
                    self._bar.set_description(doing)
                elif doing:
                    terminal.show_status(f"{doing}... {time.monotonic() - start:.0f} s")

    def update(self, number: int, done: int, total: int) -> None:
        if self.cancelled:
            raise _Cancelled
        if self._counts:
            with self._lock:
                bar = self._start() if self._bar is None else self._bar
                now = self._sizes[number] * done // max(total, 1)
                bar.update(now - self._shown[number])
                self._shown[number] = now

    @contextmanager
    def hidden(self) -> Iterator[None]:
        with self._lock:
            if self._bar is not None:
                self._bar.clear()
            yield

    def close(self) -> None:
        self._closed.set()
        if self._ticker.is_alive():
            self._ticker.join()
        terminal.show_status("")
        if self._bar is not None:
            self._bar.close()
