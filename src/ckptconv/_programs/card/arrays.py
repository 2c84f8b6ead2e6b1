"""`.numpy()` on the device gives a copy, so a write to it must arrive some other way, or raise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import calls
from ..patches import Patches


def read_only_copy(func: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    array = func(calls.plain_to(tensor, "cpu"), *args, **kwargs)
    array.flags.writeable = False
    if isinstance(array.base, Tensor):
        array.base.ckptconv_source = tensor  # type: ignore[attr-defined]
    return array


def guard_arrays(patches: Patches) -> None:
    """torch ignores an array's read-only flag."""
    for name in ("from_numpy", "as_tensor", "asarray"):
        patches.wrap(torch, name, _share_with_the_source)


def _share_with_the_source(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    array = args[0] if args else None
    if type(array) is not np.ndarray or array.flags.writeable:
        return original(*args, **kwargs)
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    source: Tensor | None = getattr(whole.base, "ckptconv_source", None)
    if source is None:
        return original(*args, **kwargs)
    if args[1:] or kwargs:
        made = original(trial := array.copy(), *args[1:], **kwargs)
        if not made.is_cpu or made.data_ptr() != trial.ctypes.data:  # a copy was asked for
            return made
    if array is whole:
        return source.detach()
    with torch.inference_mode():  # whose tensors refuse to be written to afterwards
        return original(array.copy())
