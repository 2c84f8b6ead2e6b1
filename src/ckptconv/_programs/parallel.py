"""DistributedDataParallel for one process on MPS, where torch's own cannot even be made."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from . import internals
from .patches import Patches, answer

_DEVICE = torch.device("mps", 0)


def with_inputs_moved(module: Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    moved, moved_keywords = internals.moved_to((inputs, keywords), _DEVICE)
    return module(*moved, **moved_keywords)


def _forward(wrapper: Any, *inputs: Any, **keywords: Any) -> Any:
    if wrapper.device_ids:
        return with_inputs_moved(wrapper.module, inputs, keywords)
    return wrapper.module(*inputs, **keywords)


_ALONE: dict[str, Callable[..., Any]] = {  # the methods that would need a reducer
    "forward": _forward,
    "join": answer(nullcontext()),
    "__getstate__": lambda wrapper: vars(wrapper) | {"process_group": None},
    "_get_ddp_logging_data": lambda _: {},
    **dict.fromkeys(("register_comm_hook", "_register_builtin_comm_hook"), answer()),
    **dict.fromkeys(("_set_static_graph", "_sync_buffers", "_rebuild_buckets"), answer()),
}


def stand_alone(patches: Patches, notice: Callable[[], None]) -> None:
    """Around a module on MPS, it only moves the inputs. `notice` is told as each is made."""

    def start(
        original: Callable[..., None], wrapper: Any, module: Module, *args: Any, **kwargs: Any
    ) -> None:
        if not any(parameter.is_mps for parameter in module.parameters()):
            return original(wrapper, module, *args, **kwargs)
        notice()
        Module.__init__(wrapper)
        wrapper.module = module
        vars(wrapper).update(_settings(*args, **kwargs))

    patches.wrap(DistributedDataParallel, "__init__", start)
    patches.wrap(DistributedDataParallel, "__setstate__", _set_state)
    for name, instead in _ALONE.items():
        patches.wrap(DistributedDataParallel, name, partial(_if_alone, instead))


def _settings(device_ids: Any = None, *_: Any, **given: Any) -> dict[str, Any]:
    usual = {"dim": 0, "broadcast_buffers": True, "find_unused_parameters": False}
    return (usual | {"static_graph": False} | given) | {
        "ckptconv_is_alone": True,
        "device_ids": [0] if device_ids else None,
        "output_device": 0 if device_ids else None,
        "device": _DEVICE,
        "device_type": _DEVICE.type,
        "process_group": given.get("process_group") or torch.distributed.group.WORLD,
        "require_backward_grad_sync": True,
        "require_forward_param_sync": True,
    }


def _if_alone(
    func: Callable[..., Any], original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any
) -> Any:
    if "ckptconv_is_alone" in vars(wrapper):
        return func(wrapper, *args, **kwargs)
    return original(wrapper, *args, **kwargs)


def _set_state(original: Callable[..., None], wrapper: Any, state: dict[str, Any]) -> None:
    if "ckptconv_is_alone" in state:
        Module.__setstate__(wrapper, state)  # type: ignore[no-untyped-call]
    else:
        original(wrapper, state)
