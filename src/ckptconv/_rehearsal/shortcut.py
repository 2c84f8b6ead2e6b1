"""Spares the commonest calls of inference the stand-in's lower half, which is most of its cost."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .calls import COMMON, COMMON_FACTORIES, NOT_TENSORS, Args, Function, Keywords, tensors_in
from .internals import PLAIN, dispatch_modes, without_dispatch
from .marks import MPS, mark


def attempt(func: Function, args: Args, kwargs: Keywords) -> Any:
    """The result of a view or of one of COMMON, or None if it must take the long way."""
    if dispatch_modes() != 1:  # the program may have its own, such as a FLOP counter
        return None
    if func not in COMMON:
        if type(args[0]) not in PLAIN:
            return None
        with without_dispatch():
            return func(*args, **kwargs)
    # Autograd may run the program's hooks.
    if torch.is_grad_enabled() or not _are_on_mps((*args, *kwargs.values()) if kwargs else args):
        return None
    with without_dispatch():
        result = func(*args, **kwargs)
    for tensor in [result] if type(result) is Tensor else tensors_in([result]):
        tensor.untyped_storage().ckptconv_mark = MPS  # type: ignore[attr-defined]
    return result


def make(func: Function, args: Args, kwargs: Keywords) -> Tensor | None:
    """A new tensor on MPS, or None if it must take the long way."""
    is_simple = func in COMMON_FACTORIES and kwargs.keys() <= {"device", "dtype"}
    if not is_simple or dispatch_modes() != 1 or tensors_in(args):
        return None
    with without_dispatch():
        made: Tensor = func(*args, **(kwargs | {"device": "cpu"}))
    mark(made, MPS)
    return made


def _are_on_mps(values: Args) -> bool:
    """Whether there are tensors, and all are plain ones on MPS."""
    found = False
    try:
        for value in values:
            if type(value) in PLAIN:
                if value.untyped_storage().ckptconv_mark is not MPS:
                    return False
                found = True
            elif type(value) not in NOT_TENSORS and (inner := tensors_in([value])):
                if type(value) not in (list, tuple) or not _are_on_mps(tuple(inner)):
                    return False
                found = True
    except (AttributeError, RuntimeError):  # no mark, or no storage of its own
        return False
    return found
