"""Holds child processes to a Mac's rules: they are spawned, and take no MPS tensor."""

from __future__ import annotations

import multiprocessing
import pickle
from collections.abc import Callable
from multiprocessing import context, queues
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
            return _fork(process)
        try:
            return original(process)
        except _CANNOT_PICKLE as error:
            stage.fault(faults.saying(faults.UNPICKLABLE, error), place=places.nearest_own())
        return _fork(process)

    def share(original: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
        if mark_of_storage(storage) is MPS and not getattr(storage, "ckptconv_shared", False):
            stage.fault(faults.SENT, place=getattr(storage, "ckptconv_sent_from", None))
        return original(storage, *args, **kwargs)

    patches.wrap_static(context.SpawnProcess, "_Popen", spawn)
    patches.wrap(queues.Queue, "put", _note_sender)
    for name in internals.SHARING:
        patches.wrap(torch.UntypedStorage, name, share)


def _fork(process: Any) -> Any:
    return multiprocessing.get_context("fork").Process._Popen(process)


def _note_sender(
    original: Callable[..., None], queue: Any, obj: Any, *args: Any, **kw: Any
) -> None:
    """A queue pickles later, in a thread of its own."""
    with internals.without_functions():
        for tensor in filter(on_mps, tensors_inside(obj)):
            internals.storage_of(tensor).ckptconv_sent_from = places.here()
    original(queue, obj, *args, **kw)
