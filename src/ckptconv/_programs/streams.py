"""Streams and events for a device that does everything in order."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any

import torch

from .patches import answer


class Event:
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timer, self._time = enable_timing, time.perf_counter()

    def record(self, *_: Any, **__: Any) -> None:
        if self._is_timer:
            torch.mps.synchronize()
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end._time - self._time) * 1000

    def synchronize(self) -> None:
        torch.mps.synchronize()

    query, wait = answer(True), answer()


class Stream(nullcontext[None]):
    device, device_index, stream_id = torch.device("mps", 0), 0, 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query, is_capturing = answer(True), answer(False)
    wait_event = wait_stream = answer()
