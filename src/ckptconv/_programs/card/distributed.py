"""A distributed program with one process, and the parallel wrappers with one card.

MPS has no collective at all, so gloo runs each one on copies on the CPU.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import DataParallel, Module, SyncBatchNorm

from .. import calls, internals
from ..findings import faults, places
from ..findings.places import Owner
from ..parallel import stand_alone, with_inputs_moved
from ..patches import Patches
from .view import CARD, MPS, Card

_IN_ANY_SHAPE = (  # for NCCL. gloo wants one of the two that are allowed
    *("all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter_tensor", "reduce_scatter_single"),
)
_COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "reduce", "broadcast", "gather", "scatter"),
    *("all_gather", "all_gather_coalesced", "reduce_scatter", "all_to_all", "all_to_all_single"),
    *_IN_ANY_SHAPE,
)


def use_one_card(patches: Patches, card: Card) -> None:
    patches.wrap(DataParallel, "__init__", partial(_start_data_parallel, card))
    patches.wrap(DataParallel, "forward", _forward_data_parallel)
    patches.wrap(torch.nn.parallel, "data_parallel", partial(_data_parallel, card))
    if not distributed.is_available():
        return
    owners = internals.DISTRIBUTED
    for name in ("init_process_group", "new_group"):
        patches.wrap_all(owners, name, partial(_join, card))
    for name in _COLLECTIVES:
        patches.wrap_all(owners, name, partial(_on_the_cpu, card))
    patches.wrap_all(owners, "barrier", _barrier)
    patches.wrap_all(owners, "get_backend", partial(_backend, card))
    patches.wrap(SyncBatchNorm, "forward", partial(_normalize, card))
    stand_alone(patches, partial(_wrap_alone, card))


def _refuse_several(processes: int) -> None:
    if processes > 1:
        raise RuntimeError(faults.SEVERAL_PROCESSES.message.format(processes))


def _processes() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def _join(card: Card, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    given = bound.arguments
    given.pop("device_id", None)
    is_default = original.__name__ == "init_process_group"
    if "nccl" in str(given.get("backend")).lower():
        asked = given.get("world_size", -1)
        said = asked if asked > 0 else int(os.environ.get("WORLD_SIZE", "1"))
        _refuse_several(said if is_default else _processes())
        card.note(faults.NCCL)
        card.has_nccl = True
        given["backend"] = "gloo"
        given.pop("pg_options", None)
    elif is_default and given.get("backend") is None:
        given["backend"] = "gloo"
    return original(*bound.args, **bound.kwargs)


def _backend(card: Card, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    real = original(*args, **kwargs)
    return "nccl" if card.has_nccl and places.direct_caller() is Owner.PROGRAM else real


def _on_the_cpu(card: Card, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    moved = [tensor for tensor in calls.tensors_in((*args, *kwargs.values())) if tensor.is_mps]
    if moved:
        card.note(faults.COLLECTIVE)
    copies = {id(tensor): calls.plain_to(tensor.detach(), "cpu").contiguous() for tensor in moved}

    if original.__name__ in _IN_ANY_SHAPE:
        copies = {key: copy.view(-1) for key, copy in copies.items()}

    def copy_of(tensor: Tensor) -> Tensor:
        return copies.get(id(tensor), tensor)

    args, kwargs = calls.replaced(args, copy_of), calls.replaced(kwargs, copy_of)
    with internals.without_functions():  # it would hand a mode its own name, which is now ours
        work = original(*args, **kwargs)
    if moved and work is not None:
        work.wait()
    for tensor in moved:
        tensor.data.copy_(copy_of(tensor).view(tensor.shape))
    return work


def _barrier(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("device_ids", None)
    return original(*args[:2], **kwargs)


def _wrap_alone(card: Card) -> None:
    _refuse_several(distributed.get_world_size())
    card.note(faults.DISTRIBUTED_MODEL)


def _normalize(card: Card, original: Callable[..., Tensor], norm: Any, input: Tensor) -> Tensor:
    if not (input.is_mps and norm.training and distributed.is_initialized()):
        return original(norm, input)
    _refuse_several(_processes())
    card.note(faults.SYNC_BATCH_NORM, places.nearest_own())
    func = torch.nn.BatchNorm1d.forward
    return func(norm, input)


def _start_data_parallel(
    card: Card, original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any
) -> None:
    original(wrapper, *args, **kwargs)
    if not card.is_hidden and (card.is_shown or not card.names_mps):
        card.use(faults.DATA_PARALLEL)
        vars(wrapper).update(device_ids=[0], output_device=0, src_device_obj=CARD, dim=0)
        wrapper.module.to(MPS)


def _forward_data_parallel(
    original: Callable[..., Any], wrapper: Any, *inputs: Any, **keywords: Any
) -> Any:
    if not wrapper.device_ids:
        return original(wrapper, *inputs, **keywords)
    return with_inputs_moved(wrapper.module, inputs, keywords)


def _data_parallel(
    card: Card,
    _: object,
    module: Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    card.use(faults.DATA_PARALLEL)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return with_inputs_moved(module, inputs, module_kwargs or {})
