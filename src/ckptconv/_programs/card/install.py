"""Repairs a program as it runs, where that is certain, with torch's public device calls."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import calls, internals
from ..cuda_habits import answer_habits
from ..express import open_express
from ..findings import faults
from ..findings.ledger import Ledger
from ..findings.places import Owner, direct_caller
from ..patches import Patches, answer, class_made_by
from .checkpoints import replay_random_numbers
from .repair_calls import RepairedCalls
from .repair_files import repair_files
from .repair_on_cpu import CudaOnTheCpu, keep_track


@contextmanager
def repairing(device: str, ledger: Ledger) -> Iterator[None]:
    with Patches() as patches:
        patches.enter_context(internals.without_compiling())
        _offer_cuda(patches, ledger)
        answer_habits(patches, device, ledger.add_repair)
        repair_files(patches, device, ledger)
        _redirect_generators(patches, device, ledger)
        _redirect_seeds(patches, device)
        _redirect_random_states(patches, device)
        _keep_half_autocast_off(patches, device, ledger)
        _note_fallbacks(patches, ledger)
        if device == "mps":
            replay_random_numbers(patches, ledger)
        else:
            keep_track(patches)
            patches.set(torch.backends.mps, "is_available", answer(False))
            patches.set(torch.mps, "is_available", answer(False))
        open_express(patches, has_lower_half=False)
        patches.in_every_thread(
            lambda: (CudaOnTheCpu if device == "cpu" else RepairedCalls)(ledger)
        )
        yield


def _offer_cuda(patches: Patches, ledger: Ledger) -> None:
    """torch and installed libraries would go on to call CUDA itself, so they are told the truth."""

    def is_available() -> bool:
        if direct_caller() is not Owner.PROGRAM:
            return False
        ledger.add_repair(faults.CUDA_ASKED)
        return True

    def device_count() -> int:
        return int(direct_caller() is Owner.PROGRAM)

    patches.set_all(torch.cuda, {"is_available": is_available, "device_count": device_count})


def _redirect_generators(patches: Patches, real_device: str, ledger: Ledger) -> None:
    beneath = torch.Generator

    def make(device: Any = "cpu") -> torch.Generator:
        if calls.device_type(device) != "cuda":
            return beneath(device)
        ledger.add_repair(faults.CUDA)
        return beneath(real_device)

    patches.set(torch, "Generator", class_made_by(make, beneath))


def _redirect_seeds(patches: Patches, device: str) -> None:
    """On the CPU one generator serves both, and torch.manual_seed comes first."""
    is_seeded = False

    def seed_device(seed: int) -> None:
        nonlocal is_seeded
        if direct_caller() is Owner.TORCH:  # torch.manual_seed, which seeds every device
            is_seeded = True
        elif device == "mps":
            torch.mps.manual_seed(int(seed))
        elif not is_seeded:
            torch.default_generator.manual_seed(int(seed))

    patches.set_all(torch.cuda, dict.fromkeys(("manual_seed", "manual_seed_all"), seed_device))


def _redirect_random_states(patches: Patches, device: str) -> None:
    """Without CUDA these would do nothing, and a program could not replay its random numbers."""
    owner: Any = torch.mps if device == "mps" else torch

    def set_state(new_state: torch.Tensor, *_: Any, **__: Any) -> None:
        if len(new_state) == len(owner.get_rng_state()):  # one that CUDA saved fits nothing else
            owner.set_rng_state(new_state)

    answers = {
        "set_rng_state": set_state,
        "get_rng_state_all": lambda: [owner.get_rng_state()],
        "set_rng_state_all": lambda new_states: set_state(new_states[0]) if new_states else None,
    }
    patches.set_all(torch.cuda, answers)


def _keep_half_autocast_off(patches: Patches, device: str, ledger: Ledger) -> None:
    """`autocast(x.device.type)` would turn it on, and small gradients would vanish unscaled."""

    def start(
        original: Callable[..., None],
        context: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        # Half is CUDA's default. But a "cpu" that is written out, and so interned, means the CPU.
        is_meant = device == "cpu" and device_type is sys.intern("cpu")
        is_half = device_type == device and (dtype is torch.half or not (dtype or is_meant))
        if enabled and is_half and any(entry.code == "cuda" for entry in ledger.entries):
            ledger.add_repair(faults.HALF_AUTOCAST)
            enabled = False
        original(context, device_type, dtype, enabled, cache_enabled)

    patches.wrap(torch.autocast, "__init__", start)


def _note_fallbacks(patches: Patches, ledger: Ledger) -> None:
    """torch does the falling back, and warns once for each operator."""

    def show(original: Callable[..., None], message: Any, *args: Any, **kwargs: Any) -> None:
        if faults.FALLBACK_WARNING in str(message):
            ledger.add_repair(faults.NO_KERNEL)
        else:
            original(message, *args, **kwargs)

    patches.wrap(warnings, "showwarning", show)
    patches.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("always", f".*{faults.FALLBACK_WARNING}")
