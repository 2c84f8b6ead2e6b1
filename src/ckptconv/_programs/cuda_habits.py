"""The calls to torch.cuda that ordinary programs make, answered for another device."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from .._tables.dtypes import BY_TENSOR_TYPE
from . import calls
from .findings import faults
from .findings.faults import Fault
from .findings.places import Owner, direct_caller
from .patches import Patches, answer


def memory_size() -> int:
    """A Mac's GPU shares the main memory."""
    return (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if hasattr(os, "sysconf")
        else 8 << 30
    )


def answer_habits(patches: Patches, device: str, note: Callable[[Fault], None]) -> None:
    """torch's own code still gets the real functions."""
    # Transformers would fetch kernels for a device that is only pretended.
    patches.set_variable("USE_HUB_KERNELS", "NO")
    about = SimpleNamespace(
        name=device, total_memory=memory_size(), major=0, minor=0, multi_processor_count=1
    )
    answers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(
            ("set_device", "init", "ipc_collect", "set_per_process_memory_fraction"), answer()
        ),
        **dict.fromkeys(
            ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
            answer(),
        ),
        "synchronize": lambda *_, **__: torch.mps.synchronize() if device == "mps" else None,
        "initial_seed": torch.initial_seed,
        "current_device": answer(0),
        "get_device_name": answer(about.name),
        "get_device_properties": answer(about),
        "get_device_capability": answer((0, 0)),  # so that nothing takes it for a recent card
        "mem_get_info": answer((about.total_memory, about.total_memory)),
        "memory_summary": answer(""),
        "get_rng_state": lambda *_, **__: (torch.mps if device == "mps" else torch).get_rng_state(),
    }
    for name, instead in answers.items():
        patches.wrap(torch.cuda, name, _noting(instead, note))
    for name in (name for name in BY_TENSOR_TYPE if hasattr(torch.cuda, name)):
        patches.set(
            torch.cuda,
            name,
            _TensorType(
                name, (), {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype}
            ),
        )
    for name in ("range_push", "range_pop", "mark"):  # labels for NVIDIA's profiler
        patches.set(torch.cuda.nvtx, name, lambda *_, **__: note(faults.CUDA_CALL))
    patches.wrap(torch.nn.parallel, "data_parallel", _noting(_on_one_device, note))
    patches.wrap(torch.cuda.device, "__init__", partial(_choose_no_card, note))
    patches.wrap(torch, "set_default_tensor_type", partial(_set_default_type, patches))
    patches.wrap(torch, "set_default_device", _set_default_device)


def _noting(instead: Callable[..., Any], note: Callable[[Fault], None]) -> Callable[..., Any]:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asks_nothing = original.__name__ == "set_device" and args and _is_no_card(args[0])
        if direct_caller() is Owner.TORCH or asks_nothing:
            return original(*args, **kwargs)
        note(faults.CUDA_CALL)
        return instead(*args, **kwargs)

    return wrapper


def _on_one_device(
    module: torch.nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    """For data_parallel, which has no way to pass through as DataParallel does."""
    given = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return module(*given, **(module_kwargs or {}))


def _is_no_card(device: Any) -> bool:
    return isinstance(device, int) and device < 0


def _choose_no_card(
    note: Callable[[Fault], None], original: Callable[..., None], context: Any, device: Any
) -> None:
    """For `with torch.cuda.device(...)`, where -1 changes nothing."""
    if direct_caller() is not Owner.TORCH and not _is_no_card(device):
        note(faults.CUDA_CALL)
        device = -1
    original(context, device)


class _TensorType(type):
    """torch.cuda.FloatTensor(...) is torch.FloatTensor(...).cuda()."""

    def __call__(cls, *args: Any, **_: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            return args[0].type(f"torch.cuda.{cls.__name__}")
        return getattr(torch, cls.__name__)(*args).cuda()


def _set_default_type(patches: Patches, original: Callable[..., Any], kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    is_cuda = name.startswith("torch.cuda.")
    patches.set(torch.Tensor, "__init__", _follow_default_device if is_cuda else answer())
    if not is_cuda:
        torch.set_default_device(None)
        original(kind)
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
