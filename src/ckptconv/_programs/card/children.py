"""What a child process can have on Linux with CUDA, and cannot on a Mac."""

from __future__ import annotations

import multiprocessing
import pickle
from collections.abc import Callable
from functools import partial
from multiprocessing import queues
from multiprocessing.context import BaseContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .. import internals, spawning
from ..findings import faults
from ..loaded import tensors_inside
from ..patches import Patches
from .late_state import reads_late_state
from .settings import Settings
from .view import Card

_IN_THE_MAIN_PROCESS = {
    "num_workers": 0,
    "persistent_workers": False,
    "prefetch_factor": None,
    "timeout": 0,
}


def mind_children(patches: Patches, card: Card) -> None:
    def start(original: Callable[..., None], process: Any) -> None:
        """A forked child is sent nothing, and would silently have a copy."""
        if card.has_shared and _method_of(process) == "fork" and not _is_a_loaders(process):
            raise RuntimeError(faults.SHARED.message)
        original(process)

    patches.wrap(DataLoader, "__iter__", partial(_iterate, card))
    patches.wrap(multiprocessing.process.BaseProcess, "start", start)
    patches.wrap(queues.Queue, "put", _put)
    _pass_settings_on(patches)
    reducers = getattr(*internals.PROCESS_REDUCERS)
    refusing = {kind: partial(_reduce, reducers[kind]) for kind in internals.PLAIN}
    patches.set(*internals.PROCESS_REDUCERS, reducers | refusing)


def _pass_settings_on(patches: Patches) -> None:
    """Unless the program has asked for spawn, and so gets on Linux what it gets on a Mac."""
    asked = {multiprocessing.get_start_method(allow_none=True)}

    def get_context(original: Callable[..., Any], context: Any, method: Any = None) -> Any:
        asked.add(method)
        return original(context, method)

    def spawn(original: Callable[..., Any], process: Any) -> Any:
        if "spawn" not in asked and not _is_a_loaders(process):
            vars(process)["ckptconv_settings"] = Settings()
        return original(process)

    patches.wrap(BaseContext, "get_context", get_context)
    patches.wrap_static(SpawnProcess, "_Popen", spawn)


def _method_of(process: Any) -> str | None:
    own: str | None = process._start_method
    return own or multiprocessing.get_start_method()


def _is_a_loaders(process: Any) -> bool:
    return getattr(process._target, "__module__", "").startswith("torch.utils.data")


def _reduce(original: Callable[..., Any], tensor: Tensor) -> Any:
    if tensor.is_mps:
        raise RuntimeError(faults.SHARED.message)
    return original(tensor)


def _put(original: Callable[..., None], queue: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    """A queue pickles in a thread of its own, where an error would leave the reader waiting."""
    if any(tensor.is_mps for tensor in tensors_inside(obj)):
        raise RuntimeError(faults.SHARED.message)
    original(queue, obj, *args, **kwargs)


def _iterate(card: Card, original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    if loader.num_workers and not vars(loader).get("ckptconv_is_tried"):
        vars(loader)["ckptconv_is_tried"] = True
        context = loader.multiprocessing_context
        method = context.get_start_method() if context else spawning.default_method()
        if method != "fork" and (spawning.is_unguarded() or not _reaches_a_worker(loader)):
            card.note(faults.WORKERS)
            vars(loader).update(_IN_THE_MAIN_PROCESS)
            _prepare_as_a_worker(loader)
    return original(loader)


def _prepare_as_a_worker(loader: DataLoader[Any]) -> None:
    """An iterable dataset is left alone: the function would give it one worker's share."""
    if loader.worker_init_fn is not None and not isinstance(loader.dataset, IterableDataset):
        with internals.as_the_only_worker(loader.dataset):
            loader.worker_init_fn(0)


def _reaches_a_worker(loader: DataLoader[Any]) -> bool:
    try:
        _Trial(SimpleNamespace(write=len)).dump(
            (loader.dataset, loader.collate_fn, loader.worker_init_fn)
        )
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    except RuntimeError:  # a lock or a queue, which pickles only as a child is being started
        pass
    return True


class _Trial(ForkingPickler):
    """Pickles as for a child, but passes over the data, and refuses what a child would lack."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_mps:
            raise pickle.PicklingError
        if isinstance(value, Tensor) or (type(value) is np.ndarray and not value.dtype.hasobject):
            return int, ()
        if isinstance(value, type | FunctionType) and (
            not spawning.is_same_in_a_child(value) or reads_late_state(value)
        ):
            raise pickle.PicklingError
        return NotImplemented
