"""Replays MPS's random numbers in a checkpointed segment, as torch does only for other devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..findings import faults, places
from ..findings.ledger import Ledger
from ..patches import Patches
from ..segments import Replay, around_replays, torch_replays_mps


def replay_random_numbers(patches: Patches, ledger: Ledger) -> None:
    def prepare(keeps_random: bool) -> Replay:
        place, at_first = places.here(), torch.mps.get_rng_state()

        @contextmanager
        def replay() -> Iterator[None]:
            if not keeps_random:
                yield
                return
            now = torch.mps.get_rng_state()
            torch.mps.set_rng_state(at_first)
            try:
                yield
            finally:  # torch ends a replay early by raising
                if not torch.mps.get_rng_state().equal(at_first):
                    ledger.add_repair(faults.CHECKPOINT_RANDOM, place)
                torch.mps.set_rng_state(now)

        return replay

    if not torch_replays_mps():
        around_replays(patches, prepare)
