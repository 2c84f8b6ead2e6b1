"""Puts the stand-in for a Mac in place, and takes it away again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._tables.releases import NEVER
from .. import calls, internals
from ..calls import tensors_in
from ..express import open_express
from ..findings.ledger import Ledger
from ..patches import Patches
from ..segments import around_replays, torch_replays_mps
from . import gradients, kernels, mac
from .distributed import rehearse_distributed
from .files import rehearse_files
from .functions import Functions
from .marks import MPS, mark, on_mps
from .operators import Operators
from .processes import rehearse_processes
from .stage import Stage, ThreadState

_stages: list[Stage] = []  # the one that is in place, if any


@contextmanager
def stand_in(ledger: Ledger, has_limits: bool = True) -> Iterator[Stage]:
    with Patches() as patches:
        if not _stages:
            _install(patches, Stage(has_limits))
        stage = _stages[0]
        stage.ledgers.append(ledger)
        patches.callback(stage.ledgers.remove, ledger)
        yield stage


def _install(patches: Patches, stage: Stage) -> None:
    local = threading.local()
    if stage.has_limits:
        kernels.table()
        rehearse_processes(patches, stage)
    else:
        _allow_everything(patches)
    internals.import_compiler()
    _stages.append(stage)
    patches.callback(_stages.clear)
    patches.callback(_restore_default_device, internals.default_device())

    def state() -> ThreadState:
        found: ThreadState = local.__dict__.setdefault("state", ThreadState())
        return found

    @contextmanager
    def modes() -> Iterator[None]:
        with Functions(stage, state()), Operators(stage, state()):
            yield

    def run_script(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Its code asks C++ for devices, which cannot be pretended."""
        own = state()
        outer, own.is_scripted = own.is_scripted, True
        try:
            result = original(*args, **kwargs)
        finally:
            own.is_scripted = outer
        if own.is_tracing and any(map(on_mps, tensors_in(args))):
            for tensor in tensors_in([result]):
                mark(tensor, MPS)
        return result

    def trace(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Under any dispatch mode, torch's tracer takes results for constants."""
        own = state()
        outer, own.is_tracing = own.is_tracing, True
        try:
            with internals.without_operators():
                return original(*args, **kwargs)
        finally:
            own.is_tracing = outer

    mac.pretend(patches, stage)
    rehearse_files(patches, stage, state)
    gradients.check_own_functions(patches, stage)
    rehearse_distributed(patches, stage)
    if not torch_replays_mps():
        around_replays(patches, stage.randomness.prepare_replay)
    patches.wrap(*internals.FAKING, _refuse_to_fake)
    for owner, name in internals.SCRIPT_CALLS:
        patches.wrap(owner, name, run_script)
    for owner, name in internals.TRACERS:
        patches.wrap(owner, name, trace)
    # Checkpointing notes a device where the pretence is off, and compares it where it is on.
    checks = getattr(*internals.CHECKPOINT_CHECKS) | {"default": lambda t: (t.shape, t.dtype)}
    patches.set(*internals.CHECKPOINT_CHECKS, checks)
    open_express(patches, modes=1, has_lower_half=True)
    patches.in_every_thread(modes)


def _allow_everything(patches: Patches) -> None:
    """The repairs go by these too, and so have less to repair."""
    patches.callback(calls.NARROWER.update, dict(calls.NARROWER))
    calls.NARROWER.clear()
    patches.set(calls, "NO_ATTENTION_DROPOUT", NEVER)


def _refuse_to_fake(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A fake tensor would take the pretended device into C++, which ends the process."""
    if any(tensor.is_mps for tensor in tensors_in(args)):
        raise RuntimeError(
            "ckptconv cannot rehearse torch.export or fake tensors on mps. Do this step on the CPU."
        )
    return original(*args, **kwargs)


def _restore_default_device(before: torch.device | None) -> None:
    """With "mps" left as the default, no tensor could be made after the rehearsal."""
    if internals.default_device() != before:
        torch.set_default_device(before)


def try_out() -> None:
    """Raises if the stand-in does not work on this torch."""
    if _stages:  # it does, and the trial's faults would be taken for the program's
        return
    ledger, expected = Ledger(), ["mixed-devices", "numpy"]
    with stand_in(ledger) as stage:
        stage.heeds_probes = False  # the program may be importing torch inside a `try`
        stray = torch.ones(2, dtype=torch.float32)
        (torch.nn.functional.relu(stray.to("mps")) + stray).numpy()
    if (found := [entry.code for entry in ledger.entries]) != expected:
        raise AssertionError(f"a trial gave the findings {found}, and not {expected}")
