"""The calls to torch.cuda that ordinary programs make, answered for MPS."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from .._tables.dtypes import BY_TENSOR_TYPE
from . import calls
from .findings.places import Owner, direct_caller
from .patches import Patches, answer
from .streams import Event, Stream

_IN_CUDA = {"__module__": "torch.cuda"}  # where pickle looks for a class
_NEED_NO_ANSWER = (
    *("set_device", "init", "ipc_collect", "set_per_process_memory_fraction", "set_stream"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
)


def memory_size() -> int:
    """A Mac's GPU shares the main memory."""
    if not hasattr(os, "sysconf"):
        return 8 << 30
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def answer_habits(patches: Patches, note: Callable[[], None], has_card: Callable[[], bool]) -> None:
    """`note` is told of each call. torch's own code still gets the real functions."""
    # Transformers would fetch kernels for a device that is only pretended.
    patches.set_variable("USE_HUB_KERNELS", "NO")
    for name, instead in _answers().items():
        patches.wrap(torch.cuda, name, partial(_answer, instead, note))
    for name in ("range_push", "range_pop", "mark"):  # labels for NVIDIA's profiler
        patches.set(torch.cuda.nvtx, name, lambda *_, **__: note())
    for kind in (Event, Stream):
        names = {"__init__": _noting(kind.__init__, note), **_IN_CUDA}
        patches.set(torch.cuda, kind.__name__, type(kind.__name__, (kind,), names))
    patches.set(torch.Tensor, "record_stream", answer())  # whose Stream has been noted
    patches.set(torch.cuda, "stream", lambda stream: Stream())
    for name in (name for name in BY_TENSOR_TYPE if hasattr(torch.cuda, name)):
        names = {
            "dtype": getattr(torch, name).dtype,
            "is_cuda": True,
            "has_card": has_card,
            **_IN_CUDA,
        }
        patches.set(torch.cuda, name, _TensorType(name, (), names))
    patches.wrap(torch.cuda.device, "__init__", partial(_choose_no_card, note))
    patches.wrap(torch, "set_default_tensor_type", partial(_set_default_type, patches))
    patches.wrap(torch, "set_default_device", _set_default_device)


def _answers() -> dict[str, Callable[..., Any]]:
    size = memory_size()
    about = SimpleNamespace(
        name="mps", total_memory=size, major=0, minor=0, multi_processor_count=1
    )
    return {
        **dict.fromkeys(_NEED_NO_ANSWER, answer()),
        **dict.fromkeys(("current_stream", "default_stream"), Stream),
        "synchronize": lambda *_, **__: torch.mps.synchronize(),
        "initial_seed": torch.initial_seed,
        "current_device": answer(0),
        "get_device_name": answer(about.name),
        "get_device_properties": answer(about),
        "get_device_capability": answer((0, 0)),  # so that nothing takes it for a recent card
        "mem_get_info": answer((size, size)),
        "memory_summary": answer(""),
        "get_rng_state": lambda *_, **__: torch.mps.get_rng_state(),
    }


def _answer(
    func: Callable[..., Any],
    note: Callable[[], None],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    asks_nothing = original.__name__ == "set_device" and args and _is_no_card(args[0])
    if direct_caller() is Owner.TORCH or asks_nothing:
        return original(*args, **kwargs)
    note()
    return func(*args, **kwargs)


def _noting(func: Callable[..., None], note: Callable[[], None]) -> Callable[..., None]:
    def call(*args: Any, **kwargs: Any) -> None:
        note()
        func(*args, **kwargs)

    return call


def _is_no_card(device: Any) -> bool:
    return isinstance(device, int) and device < 0


def _choose_no_card(
    note: Callable[[], None], original: Callable[..., None], context: Any, device: Any
) -> None:
    """For `with torch.cuda.device(...)`, where -1 changes nothing."""
    if direct_caller() is not Owner.TORCH and not _is_no_card(device):
        note()
        device = -1
    original(context, device)


class _TensorType(type):
    """torch.cuda.FloatTensor(...) is torch.FloatTensor(...).cuda()."""

    def __call__(cls, *args: Any, **_: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            return args[0].type(f"torch.cuda.{cls.__name__}")
        return getattr(torch, cls.__name__)(*args).cuda()

    def __instancecheck__(cls, value: object) -> bool:
        own = vars(cls)
        is_alike = isinstance(value, torch.Tensor) and value.dtype is own["dtype"] and value.is_mps
        return is_alike and bool(own["has_card"]())


def _set_default_type(patches: Patches, original: Callable[..., Any], kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    is_cuda = name.startswith("torch.cuda.")
    patches.set(torch.Tensor, "__init__", _follow_default_device if is_cuda else answer())
    if not is_cuda:
        torch.set_default_device(None)
        own = getattr(torch, name.rpartition(".")[2])
        original(getattr(own, "real", own))  # the stand-in has classes of its own
        return
    torch.set_default_device("cuda")
    torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)


def _follow_default_device(tensor: torch.Tensor, *args: Any, **_: Any) -> None:
    """torch.Tensor(2, 3) heeds the default type, but not the default device."""
    if type(tensor) is torch.Tensor and not calls.tensors_in(args[:1]):
        default = torch.empty(0)
        if not default.is_meta:
            tensor.data = tensor.to(default.device)


def _set_default_device(original: Callable[..., Any], device: Any) -> None:
    """One tensor is made there, so that this line is named, and not each that makes a tensor."""
    if device is not None and calls.device_type(device) in ("cuda", "cpu"):
        device = torch.empty(0, dtype=torch.float32, device=device).device
    original(device)
