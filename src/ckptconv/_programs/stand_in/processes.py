"""Holds child processes to a Mac's rules: they are spawned, and take no MPS tensor."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from multiprocessing import context, popen_fork, queues
from typing import Any

import torch

from .. import internals, spawning
from ..findings import faults, places
from ..loaded import tensors_inside
from ..patches import Patches
from .marks import MPS, mark_of_storage, on_mps
from .stage import Stage

_CANNOT_PICKLE = (pickle.PicklingError, AttributeError, TypeError)


def rehearse_processes(patches: Patches, stage: Stage) -> None:
    def spawn(original: Callable[..., Any], process: Any) -> Any:
        """After a fault the child is forked, so that the program can go on."""
        places.note_origin(process)
        if spawning.is_importing_the_script():
            stage.fault(faults.UNGUARDED, place=places.nearest_own())
        elif spawning.is_unguarded():
            stage.fault(faults.UNGUARDED, place=places.nearest_own())
            return popen_fork.Popen(process)
        try:
            return original(process)
        except _CANNOT_PICKLE as error:
            stage.fault(faults.saying(faults.UNPICKLABLE, error), place=places.nearest_own())
        return popen_fork.Popen(process)

    def fork(original: Callable[..., Any], process: Any) -> Any:
        """The child does all its work inside this call."""
        if any(ledger.facts.used_mps for ledger in stage.ledgers):
            stage.forked_from = os.getpid()
        try:
            return original(process)
        finally:
            stage.forked_from = None

    def share(original: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
        if mark_of_storage(storage) is MPS and not getattr(storage, "ckptconv_shared", False):
            stage.fault(faults.SENT, place=getattr(storage, "ckptconv_sent_from", None))
        return original(storage, *args, **kwargs)

    patches.wrap_static(context.SpawnProcess, "_Popen", spawn)
    patches.wrap_static(context.ForkProcess, "_Popen", fork)
    patches.wrap(queues.Queue, "put", _note_sender)
    for name in internals.SHARING:
        patches.wrap(torch.UntypedStorage, name, share)


def _note_sender(
    original: Callable[..., None], queue: Any, obj: Any, *args: Any, **kw: Any
) -> None:
    """A queue pickles later, in a thread of its own."""
    with internals.without_functions():
        for tensor in filter(on_mps, tensors_inside(obj)):
            internals.storage_of(tensor).ckptconv_sent_from = places.here()
    original(queue, obj, *args, **kw)
