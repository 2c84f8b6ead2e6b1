"""MPS has no distributed operators. Those that reach the dispatcher are judged in operators.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import internals
from ..findings import faults
from ..parallel import stand_alone
from ..patches import Patches
from .stage import Stage


def rehearse_distributed(patches: Patches, stage: Stage) -> None:
    def join(original: Callable[..., Any], backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        if "nccl" in str(backend).lower():
            stage.fault(faults.NCCL)
            backend = "gloo"
            kwargs.pop("device_id", None)
        return original(backend, *args, **kwargs)

    def barrier(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("device_ids", None):
            stage.fault(faults.COLLECTIVE)
        return original(*args, **kwargs)

    if torch.distributed.is_available():
        patches.wrap_all(internals.DISTRIBUTED, "init_process_group", join)
        patches.wrap_all(internals.DISTRIBUTED, "barrier", barrier)
        stand_alone(patches, lambda: stage.fault(faults.DISTRIBUTED_MODEL))
