"""Spares the commonest calls of inference the stand-in's lower half, which is most of its cost.

Each function returns None if the call must take the long way, as it must where the program has a
dispatch mode of its own, such as a FLOP counter.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled

from ..calls import COMMON_FACTORIES, NOT_TENSORS, Args, Function, Keywords, tensors_in
from ..internals import (
    PLAIN,
    dispatch_modes,
    function_modes,
    is_autocasting,
    without_dispatch,
    without_functions,
)
from .marks import MPS, mark
from .stage import Stage


def view(func: Function, args: Args, kwargs: Keywords) -> Any:
    if dispatch_modes() != 1 or type(args[0]) not in PLAIN:
        return None
    with without_dispatch():
        return func(*args, **kwargs)


def compute(func: Function, args: Args, kwargs: Keywords | None) -> Any:
    """For one of COMMON. With autograd on, it might run the program's hooks."""
    values = (*args, *kwargs.values()) if kwargs else args
    if dispatch_modes() != 1 or is_grad_enabled() or is_autocasting() or not _are_on_mps(values):
        return None
    try:
        with without_dispatch():
            result = func(*args, **kwargs) if kwargs else func(*args)
    except RuntimeError:  # the long way may know what to do about it
        return None
    if type(result) is Tensor:
        result.untyped_storage().ckptconv_mark = MPS  # type: ignore[attr-defined]
    else:
        for tensor in tensors_in([result]):
            mark(tensor, MPS)
    return result


def for_repairs(stage: Stage, func: Function, args: Args, kwargs: Keywords | None) -> Any:
    """As `compute`, and past the upper half too, which has nothing to judge without limits."""
    if stage.has_limits or stage.randomness.is_watched or function_modes() != 1:
        return None
    with without_functions():
        return compute(func, args, kwargs)


def make(func: Function, args: Args, kwargs: Keywords) -> Tensor | None:
    """A new tensor on MPS."""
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
            elif type(value) in NOT_TENSORS:
                continue
            elif type(value) in (list, tuple) and _are_on_mps(value):
                found = True
            elif tensors_in([value]):
                return False
    except (AttributeError, RuntimeError):  # no mark, or no storage of its own
        return False
    return found
