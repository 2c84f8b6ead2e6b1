"""In a checkpointed segment, replays what torch replays only for a real card."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..findings import faults, places
from ..findings.places import Place
from ..patches import Patches
from ..segments import Replay, around_replays, torch_replays_mps
from .view import Card


def replay_segments(patches: Patches, card: Card, is_noted: bool) -> None:
    """Their random numbers, and whether CUDA's autocast was on."""

    @contextmanager
    def drawing_again(at_first: Tensor, place: Place) -> Iterator[None]:
        now = torch.mps.get_rng_state()
        torch.mps.set_rng_state(at_first)
        try:
            yield
        finally:  # torch ends a replay early by raising
            if is_noted and not torch.mps.get_rng_state().equal(at_first):
                card.note(faults.CHECKPOINT_RANDOM, place)
            torch.mps.set_rng_state(now)

    def prepare(keeps_random: bool) -> Replay:
        place, at_first = places.here(), torch.mps.get_rng_state()
        was_autocast = torch.is_autocast_enabled("cuda")

        @contextmanager
        def replay() -> Iterator[None]:
            with ExitStack() as stack:
                if keeps_random and not torch_replays_mps():
                    stack.enter_context(drawing_again(at_first, place))
                stack.callback(
                    torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda")
                )
                torch.set_autocast_enabled("cuda", was_autocast)
                yield

        return replay

    around_replays(patches, prepare)
