"""Spares the calls that programs make most the way through torch to our mode.

That way costs more than they do. Where there is a foreign mode, or a subclass, it is still taken.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any, TypeAlias

from torch import Tensor, dtype
from torch.overrides import TorchFunctionMode

from . import internals
from .calls import Args, Function, Keywords
from .internals import PLAIN, dispatch_modes, function_modes, past_modes, without_dispatch
from .patches import Patches

_VIEWS = ("view", "transpose", "permute", "unsqueeze")
# Makes a common call whose tensors are all on the device. None means that it needs a closer look.
Shortcut: TypeAlias = Callable[[Function, Args, Keywords | None], Any]
_PLAIN_OR_NONE = PLAIN | {type(None)}


class Mode(TorchFunctionMode):
    """One of ours. It may not be shown calls.PASSIVE, so it must have nothing to do for them."""

    __torch_function__: Function


def open_express(patches: Patches, modes: int, has_lower_half: bool) -> None:
    """`modes` is how many of ours there are."""
    patches.set(Tensor, "shape", _Attribute(Tensor.shape, modes))
    patches.set(Tensor, "size", _Method(Tensor.size, modes, has_lower_half=False))
    for name in _VIEWS:
        patches.set(Tensor, name, _Method(getattr(Tensor, name), modes, has_lower_half))
    for owner, name in internals.PYTHON_HANDOVERS:
        patches.set(owner, name, _handing_over(getattr(owner, name), modes))


class _Attribute:
    """Read from the class, it is still torch's own, as libraries know calls by their identity."""

    def __init__(self, original: Any, modes: int) -> None:
        self._original, self._read, self._modes = original, original.__get__, modes

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if type(tensor) in PLAIN and 0 < function_modes() <= self._modes:
            return past_modes(self._read, (), (tensor,), None)
        return self._read(tensor, owner)

    def __set__(self, tensor: Tensor, value: object) -> None:
        self._original.__set__(tensor, value)


class _Method:
    """Stands for a method of Tensor. Read from the class, it is still torch's own."""

    def __init__(self, original: Function, modes: int, has_lower_half: bool) -> None:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs or type(args[-1]) is dtype:  # as view(torch.float64), which needs a look
                return original(*args, **kwargs)
            try:
                if function_modes() == modes and not has_lower_half:
                    return past_modes(original, (), args, kwargs)
                if function_modes() == modes and dispatch_modes() == 1:
                    with without_dispatch():
                        return past_modes(original, (), args, kwargs)
            except Exception:  # an argument may have to be asked, as torch.fx's proxies do
                pass
            return original(*args, **kwargs)

        self._original, self._call = original, call

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if type(tensor) in PLAIN:
            return MethodType(self._call, tensor)
        return self._original.__get__(tensor, owner)


def _handing_over(original: Function, modes: int) -> Function:
    """For those of torch's functions that are written in Python."""

    def hand_over(func: Function, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = internals.function_mode_at(modes - 1) if function_modes() == modes else None
        if not (isinstance(mode, Mode) and _PLAIN_OR_NONE.issuperset(map(type, relevant))):
            return original(func, relevant, *args, **kwargs)
        try:
            internals.pop_function_mode()  # inside `try`, so that Ctrl-C cannot lose the mode
            return mode.__torch_function__(func, (), args, kwargs)
        finally:
            internals.push_function_mode(mode)

    return hand_over
