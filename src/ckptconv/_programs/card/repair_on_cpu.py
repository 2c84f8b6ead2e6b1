"""Lets the CPU stand in for CUDA.

A move to or from a GPU copies, and programs rely on it: `y = x.cuda(); y += 1` leaves x alone. They
also rely on no copy being made of what is there already. So each storage that would be on the GPU
is marked, and so is whatever is made from it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from .. import calls, express, internals
from ..calls import Args, Function, Keywords, tensors_in
from ..findings import faults
from ..findings.ledger import Ledger
from ..internals import PLAIN
from ..patches import Patches

# Both say that they are the CPU, or the program would pick a GPU's settings for it.
# They are told from other such devices by their identity.
_ASKED_FOR = torch.device("cpu")  # what torch.device("cuda") gives
_OF_A_TENSOR = torch.device("cpu")  # the .device of a tensor that has been moved


class _TypeOnGpu(str):
    """What x.type() gives for a tensor that has been moved. It reads as the CPU's type."""


def _is_ours(device: Any) -> bool:
    return device is _ASKED_FOR or device is _OF_A_TENSOR


def meant_type(device: Any) -> str:
    """As the program means it."""
    return "cuda" if _is_ours(device) else calls.device_type(device)


def keep_track(patches: Patches) -> None:
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(_mark_as_held)
    patches.enter_context(hook)
    # A deep copy of the program's settings must not turn its GPU into the CPU.
    copiers = vars(copy)["_deepcopy_dispatch"]
    copiers[torch.device] = lambda device, _: device
    patches.callback(copiers.pop, torch.device, None)


def mark_as_moved(storage: Any) -> None:
    storage.ckptconv_moved = True


def _is_moved(tensor: Tensor) -> bool:
    return hasattr(internals.storage_of(tensor), "ckptconv_moved")


def _mark_as_held(_: object, __: str, parameter: Tensor | None) -> None:
    if parameter is not None and (storage := internals.storage_of(parameter)) is not None:
        storage.ckptconv_held = True


def _is_new_parameter(tensor: Tensor) -> bool:
    """One that is to be trained, and that no module holds yet."""
    is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    is_held = hasattr(internals.storage_of(tensor), "ckptconv_held")
    return is_trained and not is_held and torch.is_grad_enabled()


def _device_of(tensor: Tensor) -> torch.device:
    return _OF_A_TENSOR if _is_moved(tensor) else tensor.device


def _marked(result: Any, given: list[Any]) -> Any:
    """What shares its memory with one of the `given` storages stays where that is."""
    for tensor in [result] if type(result) is Tensor else tensors_in([result]):
        if (storage := internals.storage_of(tensor)) is not None and storage not in given:
            mark_as_moved(storage)
    return result


class CudaOnTheCpu(express.Mode):
    def __init__(self, ledger: Ledger) -> None:
        self._note = ledger.add_repair

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        if func in calls.COMMON and args and not (kwargs and "out" in kwargs):
            result = func(*args, **kwargs) if kwargs else func(*args)
            if result is args[0] or _takes_mark_of(args[0], result):
                return result
            return _passing_marks_on(result, args, kwargs or {})
        kwargs = calls.unpinned(kwargs)
        if func in calls.PASSIVE:
            return func(*args, **kwargs)
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(self, func, args, kwargs)
        if type(func) is MethodWrapperType:  # such as .data
            return func(*args, **kwargs)
        if (device := calls.named_device(func, kwargs)) is not None:
            return self._make(func, args, kwargs, device)
        return _passing_marks_on(func(*args, **kwargs), args, kwargs)

    def _is_the_gpu(self, device: Any) -> bool:
        if device is _ASKED_FOR or isinstance(device, int) or calls.device_type(device) == "cuda":
            self._note(faults.CUDA)
            return True
        return device is _OF_A_TENSOR

    def _make(self, func: Function, args: Args, kwargs: Keywords, device: Any) -> Any:
        to_gpu = self._is_the_gpu(device)
        made = func(*args, **(kwargs | {"device": "cpu" if to_gpu else device}))
        if func in (torch.as_tensor, torch.asarray) and to_gpu != _is_moved(made):  # may be shared
            made = (
                made.detach().clone().requires_grad_()
                if kwargs.get("requires_grad")
                else made.clone()
            )
        return _marked(made, []) if to_gpu else made

    def _move(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        tensor = args[0]
        if func is Tensor.type and len(args) == 1 and not kwargs:
            return _TypeOnGpu(func(tensor)) if _is_moved(tensor) else func(tensor)
        move, was_moved = calls.move_in(func, args, kwargs, _device_of), _is_moved(tensor)
        to_gpu = was_moved if move.device is None else self._is_the_gpu(move.device)
        to_gpu = to_gpu or type(args[-1]) is _TypeOnGpu
        # A parameter may be on the GPU unmarked, if it was made with device=device.type. A copy
        # would go untrained.
        copies = to_gpu != was_moved and not (to_gpu and _is_new_parameter(tensor))
        options = dict(move.options) | ({"copy": True} if copies else {})
        result = calls.plain_to(tensor, "cpu" if to_gpu else move.device, move.dtype, **options)
        return _marked(result, []) if to_gpu else result

    def _parse(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        result = func(*calls.with_cuda_for_a_number(args, kwargs), **kwargs)
        device, *rest = (result,) if func is torch.device else result
        ours = filter(_is_ours, (*args, *kwargs.values()))
        if args and isinstance(args[0], Tensor):
            device = _device_of(args[0])
        device = _ASKED_FOR if calls.device_type(device) == "cuda" else next(ours, device)
        return device if func is torch.device else (device, *rest)

    def _inside(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        with self:
            result = internals.redispatch_function(func, (), args, kwargs)
        return _passing_marks_on(result, args, kwargs)


def _passing_marks_on(result: Any, args: Args, kwargs: Keywords) -> Any:
    if type(result) in calls.NOT_TENSORS:
        return result
    tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
    given = list(map(internals.storage_of, tensors))
    for storage in given:
        if hasattr(storage, "ckptconv_moved"):
            return _marked(result, given)
    return result


def _takes_mark_of(first: Any, result: Any) -> bool:
    """For one of COMMON, the first argument is usually all that matters."""
    try:
        if type(first) is list:
            first = first[0]
        if type(result) is Tensor and type(first) in PLAIN:
            result.untyped_storage().ckptconv_moved = first.untyped_storage().ckptconv_moved  # type: ignore[attr-defined]
            return True
    except (AttributeError, RuntimeError):  # not moved, or sparse
        pass
    return False


def _like_the_first(_: CudaOnTheCpu, func: Function, args: Args, kwargs: Keywords) -> Any:
    return _passing_marks_on(func(*args, **kwargs), args[:1], {})


_HANDLERS: dict[Any, Callable[[CudaOnTheCpu, Function, Args, Keywords], Any]] = {
    **dict.fromkeys(calls.MOVES, CudaOnTheCpu._move),
    **dict.fromkeys((Tensor.backward, *calls.GIVEN_GRADIENTS), CudaOnTheCpu._inside),
    **dict.fromkeys((torch.device, internals.parse_to), CudaOnTheCpu._parse),
    **dict.fromkeys((Tensor.__getitem__, calls.getter("grad")), _like_the_first),
    calls.getter("device"): lambda _, __, args, ___: _device_of(args[0]),
    Tensor.get_device: lambda _, func, args, __: 0 if _is_moved(args[0]) else func(*args),
    Tensor.pin_memory: lambda _, __, args, ___: args[0].clone(),
}
