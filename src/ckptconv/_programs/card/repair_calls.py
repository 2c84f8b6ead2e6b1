"""Repairs each call that the program makes to torch, for MPS."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import calls, express, internals
from ..calls import NARROWER, NOT_TENSORS, Args, Function, Keywords, plain_to, tensors_in
from ..findings import faults, places
from ..findings.places import Owner
from ..internals import PLAIN
from . import precision
from .arrays import read_only_copy
from .attention import by_the_formula
from .view import CARD, MPS, Card, CardDevice

_OPERATORS = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "truediv": "div"}
_OPERATORS |= {"floordiv": "floor_divide", "mod": "remainder", "contains": "eq"}
_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "pow", "where", "maximum", "minimum")
_FLOAT_FACTORIES = ("zeros", "ones", "empty", "eye", "rand", "randn", "linspace", "logspace")
# These write to their statistics, and neither their names nor their schemas say so.
_WITH_STATISTICS = {"batch_norm": (3, 4), "instance_norm": (3, 4), "native_batch_norm": (3, 4)}

_ON_THE_CARD: dict[Function, Any] = {  # what a tensor on the device tells the program
    calls.getter("device"): CARD,
    calls.getter("is_cuda"): True,
    calls.getter("is_mps"): False,
}


class RepairedCalls(express.Mode):
    def __init__(self, card: Card, beneath: express.Shortcut | None) -> None:
        self._card = card
        self._beneath = beneath
        self._note = card.note

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        if func in calls.COMMON and not torch.is_autocast_enabled():
            if self._beneath and (result := self._beneath(func, args, kwargs)) is not None:
                return result
            values = (*args, *kwargs.values()) if kwargs else args
            if _needs_nothing(values):
                return func(*args, **kwargs) if kwargs else func(*args)
        if func in _ON_THE_CARD and args[0].is_mps and self._card.is_seen_by(_asker()):
            return _ON_THE_CARD[func]
        if type(func) is MethodWrapperType:  # such as .device
            return func(*args)
        kwargs = calls.unpinned(kwargs)
        if func in calls.PASSIVE:
            return func(*args, **kwargs)
        if func is torch.device or (func is Tensor.type and not args[1:] and not kwargs):
            return self._as_seen_by(_asker(), func, args, kwargs)
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(self, func, args, kwargs)
        if (device := calls.named_device(func, kwargs)) is not None:
            return self._make(func, args, kwargs, device)
        return self._compute(func, args, kwargs)

    def _compute(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        given = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if (dtype := calls.asked_dtype(args, kwargs)) in NARROWER and given and given[0].is_mps:
            if func.__name__.startswith("view"):  # it would read the same bits as other numbers
                return func(*args, **kwargs)
            if "dtype" in kwargs:
                kwargs = kwargs | {"dtype": self._narrowed(dtype)}
            else:
                args = *args[:-1], self._narrowed(dtype)
        if torch.is_autocast_enabled() and func not in calls.MIXING:
            if internals.is_python(func):
                return self._inside(func, args, kwargs)
            args, kwargs = _autocast(func, args, kwargs, given)
        if len(given) > 1 and 0 < sum([tensor.is_cpu for tensor in given]) < len(given):
            return self._mixed(func, args, kwargs)
        return func(*args, **kwargs)

    def _as_seen_by(self, asker: FrameType, func: Function, args: Args, kwargs: Keywords) -> Any:
        """A new torch.device, or the name of a tensor's type."""
        if func is Tensor.type:
            name = func(*args)
            return name.replace(".mps.", ".cuda.") if self._card.is_seen_by(asker) else name
        given = args[0] if args else kwargs.get("type", kwargs.get("device"))
        is_program = places.owner_of(asker) is Owner.PROGRAM
        if type(given) is CardDevice:
            return given if is_program else given.real
        device = func(*calls.with_cuda_for_a_number(args, kwargs), **kwargs)
        if device.type == "cuda":
            return CardDevice(device.index, is_asked_for=True) if is_program else device
        self._card.real_device(given)
        return device

    def _inside(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """One of torch's Python functions, with each call that it makes repaired in turn."""
        with self:
            return internals.redispatch_function(func, (), args, kwargs)

    def _narrowed(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in NARROWER:
            self._note(faults.FLOAT64)
        return NARROWER.get(dtype, dtype)

    def _make(self, func: Function, args: Args, kwargs: Keywords, asked: Any) -> Any:
        device = self._card.real_device(asked)
        kwargs = kwargs | {"device": device}
        dtype = calls.asked_dtype((), kwargs)
        if calls.device_type(device) == "mps":
            if (dtype := dtype or _inferred_dtype(func, args)) in NARROWER:
                kwargs["dtype"] = self._narrowed(dtype)
        elif func in (*calls.FROM_DATA, Tensor.new_tensor) and args:
            args = *args[:-1], self._source_for(calls.dtype_of_copy(func, args, kwargs), args[-1])
        return func(*args, **kwargs)

    def _new_tensor(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        return self._make(func, args, kwargs, kwargs.get("device") or args[0].device)

    def _source_for(self, dtype: torch.dtype | None, value: Any) -> Any:
        """For a copy as that dtype. MPS would make the cast itself, and has no float64."""
        if not (dtype in NARROWER and isinstance(value, Tensor) and value.is_mps):
            return value
        self._note(faults.FLOAT64_ON_THE_WAY_BACK)
        return plain_to(value, "cpu")

    def _attend(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        if not any(tensor.is_mps for tensor in tensors_in((*args, *kwargs.values()))):
            return func(*args, **kwargs)
        if calls.attention_needs_formula(args, kwargs):
            self._note(faults.ATTENTION_DROPOUT)
            with self:
                return by_the_formula(*args, **kwargs)
        if torch.backends.cuda.math_sdp_enabled():  # type: ignore[no-untyped-call]
            return self._compute(func, args, kwargs)
        self._note(faults.ATTENTION_KERNEL)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return self._compute(func, args, kwargs)

    def _move(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """non_blocking is dropped, as it has been seen to race on MPS."""
        tensor = args[0]
        if func is Tensor.type and (kind := calls.type_asked_for(args, kwargs)) is None:
            return func(tensor)
        if func is Tensor.type and calls.names_mps_type(kind):
            self._note(faults.TYPE_NAME)
        move = calls.move_in(func, args, kwargs, lambda other: other.device)
        device, dtype = self._card.real_device(move.device), move.dtype or tensor.dtype
        is_for_mps = tensor.is_mps if device is None else calls.device_type(device) == "mps"
        if is_for_mps and dtype in NARROWER:
            dtype = self._narrowed(dtype)
        if device is None or tensor.is_mps == is_for_mps:
            return plain_to(tensor, device, dtype, **move.options)
        if is_for_mps:  # cast where float64 exists
            is_trained = tensor.requires_grad and torch.is_grad_enabled()
            if is_trained and tensor.dtype in NARROWER and move.dtype not in (None, *NARROWER):
                self._note(faults.FLOAT64_GRADIENT)
            return plain_to(plain_to(tensor, dtype), device, **move.options)
        if dtype in NARROWER and tensor.is_mps:
            self._note(faults.FLOAT64_ON_THE_WAY_BACK)
        return plain_to(plain_to(tensor, device, **move.options), dtype)

    def _mixed(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        if internals.is_python(func):
            return self._inside(func, args, kwargs)
        given, written = calls.operands(func, args, kwargs), _written(func, args, kwargs)
        if written is None or not any(tensor.is_mps for tensor in given):
            return func(*args, **kwargs)
        if not any(tensor.is_cpu for tensor in written):
            strays = [t for t in given if t.is_cpu and not calls.is_number(t, func)]
            if not written and (wide := _widening_numbers(func, given)):
                return self._run_with(func, args, kwargs, strays + wide, faults.FLOAT64)
            return self._run_with(func, args, kwargs, strays, faults.MIXED)
        if any(tensor.is_mps for tensor in written):
            return func(*args, **kwargs)  # no one device would do
        result = self._run_with(
            func, args, kwargs, [t for t in given if t.is_mps], faults.CPU_DESTINATION
        )
        return calls.replaced(
            result, lambda t: t if any(t is w for w in written) else _other_side(t)
        )

    def _run_with(
        self, func: Function, args: Args, kwargs: Keywords, moved: list[Tensor], fault: faults.Fault
    ) -> Any:
        """With copies of `moved` on the other device. Their gradients cross back."""
        if not moved:
            return func(*args, **kwargs)
        self._note(fault)
        copies = {id(tensor): _other_side(tensor) for tensor in moved}
        args, kwargs = (
            calls.replaced(each, lambda t: copies.get(id(t), t)) for each in (args, kwargs)
        )
        return func(*args, **kwargs)

    def _index(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        tensor, index, *value = args
        if value and torch.is_autocast_enabled() and tensor.is_mps and tensor.is_floating_point():
            args = tensor, index, precision.cast_to(tensor.dtype, value[0])
            value = [args[2]]
        is_copy = bool(value) and not calls.gathers(index)
        if is_copy:
            args = tensor, index, self._source_for(tensor.dtype, value[0])
        if calls.only_slices(index):
            return func(*args, **kwargs)
        moved = [t for t in calls.index_tensors(index) if t.is_mps and tensor.is_cpu]
        fault = faults.INDICES if moved else faults.MIXED
        if value and not is_copy and isinstance(value[0], Tensor) and value[0].dim():
            if tensor.is_cpu and value[0].is_mps:
                self._note(fault)
                index = calls.replaced(index, lambda t: t.cpu())
                return func(tensor, index, calls.widened_for(tensor, value[0].cpu()))
            if tensor.is_mps and value[0].is_cpu:
                moved += value
        return self._run_with(func, args, kwargs, moved, fault)

    def _copy(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """Without non_blocking, as for a move."""
        source = args[1] if args[1:] else kwargs.get("other")
        return func(args[0], self._source_for(args[0].dtype, source))

    def _split(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        points = [t for t in tensors_in(args[1:2]) if t.is_mps]
        return self._run_with(func, args, kwargs, points, faults.SPLIT_POINTS)

    def _pack(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        return self._run_with(
            func, args, kwargs, [args[1]] if args[1].is_mps else [], faults.LENGTHS
        )

    def _backward(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        strays = calls.stray_gradients(func, args, kwargs)
        return self._run_with(
            lambda *_, **moved: self._inside(func, args, moved), (), kwargs, strays, faults.MIXED
        )

    def _parse(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """For `module.to(...)`."""
        if args and isinstance(args[0], str | int | torch.device):
            args = self._card.real_device(args[0]), *args[1:]
        elif kwargs.get("device") is not None:
            kwargs = kwargs | {"device": self._card.real_device(kwargs["device"])}
        return func(*args, **kwargs)

    def _share(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """For CUDA it does nothing. children.py stops the program if it then starts a child."""
        if not args[0].is_mps:
            return func(*args, **kwargs)
        self._card.has_shared = True
        return args[0]

    def _show(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        text = func(*args, **kwargs)
        return text.replace("device='mps:0'", "device='cuda:0'") if self._card.is_shown else text

    def _numpy(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        if not args[0].is_mps or kwargs.get("force"):
            return func(*args, **kwargs)
        self._note(faults.NUMPY)
        return read_only_copy(func, *args, **kwargs)


def _asker() -> FrameType:
    """Who made the call that a mode was handed. Other modes may lie between."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _needs_nothing(values: Args) -> bool:
    """A quick look at one of COMMON: no dtype is asked for, and its tensors are on one side."""
    side = None
    for value in values:
        if type(value) in PLAIN:
            if side is None:
                side = value.is_cpu
            elif value.is_cpu is not side:
                return False
        elif type(value) is list:
            return value is values[0] and _needs_nothing((*value, *values[1:]))
        elif type(value) not in NOT_TENSORS and not (
            type(value) is tuple and NOT_TENSORS.issuperset(map(type, value))
        ):
            return False
    return True


def _autocast(
    func: Function, args: Args, kwargs: Keywords, given: list[Tensor]
) -> tuple[Args, Keywords]:
    if (written := _written(func, args, kwargs)) is None:
        return args, kwargs
    dtype = precision.common_dtype(getattr(func, "__name__", ""), given, written)
    return (
        (args, kwargs)
        if dtype is None
        else (precision.cast_to(dtype, args), precision.cast_to(dtype, kwargs))
    )


def _other_side(tensor: Tensor) -> Tensor:
    if tensor.is_mps:
        return plain_to(tensor, "cpu")
    return plain_to(plain_to(tensor, NARROWER.get(tensor.dtype, tensor.dtype)), MPS)


def _widening_numbers(func: Function, given: list[Tensor]) -> list[Tensor]:
    """A float64 number sets the type of the result, unless it meets an array of floats."""
    if getattr(func, "__name__", "").strip("_") not in _ARITHMETIC:
        return []
    if any(t.dim() and (t.is_floating_point() or t.is_complex()) for t in given):
        return []
    return [t for t in given if t.dtype in NARROWER]


def _inferred_dtype(func: Function, args: Args) -> Any:
    if func in calls.FROM_DATA and args:
        return (
            args[0].dtype
            if isinstance(args[0], Tensor)
            else torch.as_tensor(args[0], device="cpu").dtype
        )
    if args and isinstance(args[0], Tensor):
        return (
            args[0].dtype
            if func.__name__.endswith("_like") or func.__name__.startswith("new")
            else None
        )
    has_floats = any(isinstance(arg, float) for arg in args)
    is_float = func.__name__ in _FLOAT_FACTORIES or (
        has_floats and func in (torch.full, torch.arange)
    )
    return torch.get_default_dtype() if is_float else None


@functools.cache
def _writes(name: str) -> tuple[int, ...] | None:
    """The positions that a call of this name may write to. None if torch has no schema for it."""
    if name.startswith("__"):
        name = name.strip("_")
        plain = next(
            (n for n in (name, name[1:]) if n in _OPERATORS or internals.overloads_of(n)), name
        )
        name = _OPERATORS.get(plain, plain) + "_" * (name != plain and name[0] == "i")
    overloads = internals.overloads_of(name)
    if not overloads or any(each.aliases and not each.writes for each in overloads):
        return None  # writing to a view of a copy would be lost
    positions = {at for each in overloads for at in each.writes if isinstance(at, int)}
    return _WITH_STATISTICS.get(name, tuple(positions))


def _written(func: Function, args: Args, kwargs: Keywords) -> list[Tensor] | None:
    positions = _writes(getattr(func, "__name__", ""))
    if positions is None or any(at >= len(args) for at in positions):
        return None
    return tensors_in([*(args[at] for at in positions), kwargs.get("out")])


_HANDLERS: dict[Any, Callable[[RepairedCalls, Function, Args, Keywords], Any]] = {
    **dict.fromkeys(calls.MOVES, RepairedCalls._move),
    **dict.fromkeys(calls.GIVEN_GRADIENTS, RepairedCalls._backward),
    Tensor.backward: RepairedCalls._inside,
    **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), RepairedCalls._index),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), RepairedCalls._numpy),
    internals.parse_to: RepairedCalls._parse,
    Tensor.share_memory_: RepairedCalls._share,
    Tensor.__repr__: RepairedCalls._show,
    internals.PACK: RepairedCalls._pack,
    Tensor.new_tensor: RepairedCalls._new_tensor,
    calls.ATTENTION: RepairedCalls._attend,
    Tensor.copy_: RepairedCalls._copy,
    **dict.fromkeys(calls.SPLITS, RepairedCalls._split),
    Tensor.pin_memory: lambda _, __, args, ___: args[0].clone(),
}
