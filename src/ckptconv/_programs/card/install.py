"""Puts the repairs in place. They use only torch's public device calls, and only where certain."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .. import internals
from ..cuda_habits import answer_habits
from ..express import Shortcut, open_express
from ..findings import faults
from ..findings.ledger import Ledger
from ..findings.places import Owner, direct_caller
from ..imports import AfterImport
from ..patches import Patches, class_made_by
from .arrays import guard_arrays
from .checkpoints import replay_segments
from .children import mind_children
from .distributed import use_one_card
from .precision import mix_precision
from .repair_calls import RepairedCalls
from .repair_files import repair_files, save_for_the_cpu
from .view import Card, offer_cuda

_BUILDER = "torch.utils.cpp_extension"  # which is slow to import


@contextmanager
def repairing(device: str, ledger: Ledger, beneath: Shortcut | None = None) -> Iterator[None]:
    """`beneath` is the stand-in's, if that lies beneath, as it must for "cpu"."""
    card = Card(ledger)
    with Patches() as patches:
        patches.enter_context(internals.without_compiling())
        offer_cuda(patches, card)
        answer_habits(patches, partial(card.note, faults.CUDA_CALL), lambda: card.is_shown)
        repair_files(patches, card, save_for_the_cpu(patches) if device == "cpu" else {})
        mix_precision(patches, card)
        use_one_card(patches, card)
        mind_children(patches, card)
        replay_segments(patches, card, is_noted=device == "mps")
        guard_arrays(patches)
        _redirect_random_numbers(patches, card)
        _note_fallbacks(patches, card)
        _refuse_to_build_for_cuda(patches)
        open_express(patches, modes=2 if beneath else 1, has_lower_half=beneath is not None)
        patches.in_every_thread(lambda: RepairedCalls(card, beneath))
        yield


def _redirect_random_numbers(patches: Patches, card: Card) -> None:
    """Without CUDA most of these would do nothing, and a program could not replay its numbers."""
    real = torch.Generator

    def generator(device: Any = "cpu") -> torch.Generator:
        return real(card.real_device(device))

    def seed(seed: int) -> None:
        if direct_caller() is not Owner.TORCH:  # torch.manual_seed seeds MPS by itself
            torch.mps.manual_seed(int(seed))

    def set_state(new_state: torch.Tensor, *_: Any, **__: Any) -> None:
        if len(new_state) == len(torch.mps.get_rng_state()):
            torch.mps.set_rng_state(new_state.cpu())
        else:
            card.note(faults.FOREIGN_RANDOM_STATE)

    def fork(original: Callable[..., Any], devices: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_type", "cuda") in ("cuda", None) and len(args) < 4:
            kwargs["device_type"] = "mps"
            devices = [0] if devices is None or list(devices) else []
        return original(devices, *args, **kwargs)

    answers = {
        **dict.fromkeys(("manual_seed", "manual_seed_all"), seed),
        "set_rng_state": set_state,
        "get_rng_state_all": lambda: [torch.mps.get_rng_state()],
        "set_rng_state_all": lambda new_states: set_state(new_states[0]) if new_states else None,
    }
    patches.set_all(torch.cuda, answers)
    patches.set(torch, "Generator", class_made_by(generator, real))
    patches.wrap(torch.random, "fork_rng", fork)


def _note_fallbacks(patches: Patches, card: Card) -> None:
    """torch does the falling back, and warns of it."""

    def show(original: Callable[..., None], message: Any, *args: Any, **kwargs: Any) -> None:
        if faults.FALLBACK_WARNING in str(message):
            card.note(faults.NO_KERNEL)
        else:
            original(message, *args, **kwargs)

    patches.wrap(warnings, "showwarning", show)
    patches.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("always", f".*{faults.FALLBACK_WARNING}")


def _refuse_to_build_for_cuda(patches: Patches) -> None:
    """At once, as a program may try again at each call before it takes its own way round."""

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        sources = kwargs.get("sources", args[1] if args[1:] else ())
        names = [sources] if isinstance(sources, str) else sources
        has_cuda_source = kwargs.get("cuda_sources") or (
            original.__name__ != "load" and any(args[2:3])
        )
        if kwargs.get("with_cuda") or has_cuda_source or any(str(n).endswith(".cu") for n in names):
            raise RuntimeError("A CUDA extension cannot be built without CUDA.")
        return original(*args, **kwargs)

    def wrap() -> None:
        for name in ("load", "load_inline"):
            patches.wrap(sys.modules[_BUILDER], name, load)

    patches.callback(AfterImport(_BUILDER, wrap).cancel)
