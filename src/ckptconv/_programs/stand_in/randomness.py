"""MPS's random numbers.

They come from the CPU's generator, so that a program gives the numbers of a run on the CPU. Only
once the program seeds the device apart from the CPU does the device have a stream of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..findings import places
from ..findings.places import Owner, Place

_CPU = torch.default_generator


class Randomness:
    def __init__(self, report_replay: Callable[[Place], None]) -> None:
        self.own_state: Tensor | None = None
        self._report_replay = report_replay
        self._replaying: Place | None = None  # the checkpoint whose segment is being run again
        self._is_restored = False  # whether the program has set the device's state for that

    def manual_seed(self, seed: int) -> None:
        state = torch.Generator().manual_seed(int(seed)).get_state()
        with internals.without_functions():
            is_with_the_cpu = places.direct_caller() is Owner.TORCH or state.equal(_CPU.get_state())
        self.own_state = None if is_with_the_cpu else state
        self._is_restored = internals.is_in_backward()

    def get_state(self, *_: Any, **__: Any) -> Tensor:
        return _CPU.get_state() if self.own_state is None else self.own_state.clone()

    def set_state(self, new_state: Tensor, *_: Any, **__: Any) -> None:
        """One that a real GPU saved is far shorter, and fits nothing here."""
        self._is_restored = internals.is_in_backward()
        if len(new_state) != len(_CPU.get_state()):
            return
        if self.own_state is None:
            _CPU.set_state(new_state)
        else:
            self.own_state = new_state.clone()

    @property
    def is_watched(self) -> bool:
        return self.own_state is not None or self._replaying is not None

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Around an operator on MPS that may draw."""
        of_the_cpu, before = _CPU.get_state(), self.get_state()
        _CPU.set_state(before)
        try:
            yield
        finally:
            after = _CPU.get_state()
            if self.own_state is not None:
                self.own_state = after
                _CPU.set_state(of_the_cpu)
        if self._replaying and not self._is_restored and not after.equal(before):
            place, self._replaying = self._replaying, None
            self._report_replay(place)

    def prepare_replay(self, keeps_random: bool) -> Callable[[], Any]:
        place = places.here() if keeps_random else None

        @contextmanager
        def replay() -> Iterator[None]:
            outer, self._replaying = self._replaying, place
            try:
                yield
            finally:
                self._replaying, self._is_restored = outer, False

        self._is_restored = self._is_restored and internals.is_in_backward()
        return replay
