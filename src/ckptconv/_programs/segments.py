"""Gives a say in the second run of a segment of torch.utils.checkpoint, which backward makes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch

from . import internals
from .patches import Patches

Replay: TypeAlias = Callable[[], AbstractContextManager[None]]


def torch_replays_mps() -> bool:
    """It restores a device's random state only if the device's module has this name."""
    return hasattr(torch.mps, "_initialized")


def around_replays(patches: Patches, prepare: Callable[[bool], Replay]) -> None:
    """`prepare` is called before the first run, and told whether random states are to be kept."""

    def replayed(func: Callable[..., Any], keeps_random: bool) -> Callable[..., Any]:
        replay, depth = prepare(keeps_random), internals.backward_id()

        def segment(*args: Any, **kwargs: Any) -> Any:
            if internals.backward_id() == depth:  # its first run
                return func(*args, **kwargs)
            with replay():
                return func(*args, **kwargs)

        return segment

    def reentrant(
        original: Callable[..., Any], ctx: Any, func: Any, keeps: bool, *args: Any
    ) -> Any:
        return original(ctx, replayed(func, keeps), keeps, *args)

    def plain(original: Callable[..., Any], func: Any, /, *args: Any, **kwargs: Any) -> Any:
        keeps = args[0] if type(args[0]) is bool else kwargs.get("preserve_rng_state", True)
        return original(replayed(func, keeps), *args, **kwargs)

    patches.wrap_static(*internals.REENTRANT_CHECKPOINT, reentrant)
    patches.wrap(*internals.PLAIN_CHECKPOINT, plain)
