"""The stand-in's upper half. It sees each call as the program made it, with any device it names."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from .. import calls, express, internals
from ..calls import NARROWER, Args, Function, Keywords, tensors_in
from ..findings import choices, faults, places
from . import autocast, gradients, kernels, shortcut
from .marks import MPS, UNSETTLED, Mark, made_at, mark, mark_of, on_cpu, on_mps
from .operators import is_odd
from .stage import Call, Stage, ThreadState

DEVICE = torch.device("mps", 0)


def _device_of(tensor: Tensor) -> torch.device:
    return DEVICE if tensor.is_cpu and mark_of(tensor) is MPS else tensor.device


class Functions(express.Mode):
    def __init__(self, stage: Stage, state: ThreadState) -> None:
        self._stage = stage
        self._state = state

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        if self._stage.forked_from is not None:
            self._check_fork(func, args)
        is_quick = func in calls.COMMON and not self._stage.randomness.is_watched
        if is_quick and (result := shortcut.compute(func, args, kwargs)) is not None:
            if is_odd(result) and self._stage.ledgers:
                return self._settled(Call(func, args, kwargs or {}), result)
            return result
        kwargs = calls.unpinned(kwargs)
        if func in calls.QUERIES or not self._stage.ledgers:  # a thread may outlive the rehearsal
            return func(*args, **kwargs)
        if func is Tensor.view and calls.asked_dtype(args, kwargs) is not None:
            return self._settled(Call(func, args, kwargs), func(*args, **kwargs))
        if func in calls.VIEWS and (result := shortcut.view(func, args, kwargs)) is not None:
            return result
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(self, func, args, kwargs)
        if type(func) is MethodWrapperType:
            return func(*args, **kwargs)
        if internals.is_python(func) and all(
            kind in (Tensor, torch.nn.Parameter) for kind in types
        ):
            with self:  # so that torch's Python is rehearsed, and the hooks that backward() runs
                return internals.redispatch_function(func, types, args, kwargs)
        if (device := calls.named_device(func, kwargs)) is not None:
            return self._make(func, args, kwargs, device)
        return self.run(Call(func, args, kwargs))

    def _check_fork(self, func: Function, args: Args) -> None:
        computes = func not in calls.PASSIVE and type(func) is not MethodWrapperType
        if (
            computes
            and self._stage.forked_from != os.getpid()
            and any(map(on_mps, tensors_in(args)))
        ):
            self._stage.forked_from = None  # one finding is enough
            self._stage.fault(faults.FORKED)

    def run(self, call: Call) -> Any:
        state = self._state
        outer, state.call = state.call, call
        try:
            result = autocast.run(call)
        except RuntimeError:
            if not (call.is_mixed and any(t.dtype in NARROWER for t in tensors_in(call.args))):
                raise
            result = call.func(*calls.replaced(call.args, _narrowed), **call.kwargs)  # as if moved
        finally:
            state.call = outer
        if state.is_tracing:
            _pass_marks_on(call, result)
        if call.needs_a_look:
            result = self._settled(call, result)
        if call.kwargs.get("generator") is not None:
            self._check_generator(call.kwargs["generator"], result)
        return result

    def _settled(self, call: Call, result: Any) -> Any:
        for tensor in tensors_in([result]):
            if mark_of(tensor) is UNSETTLED:
                is_on_mps = any(map(on_mps, call.tensors()))
                mark(tensor, MPS if is_on_mps else places.here())
        if self._state.is_loading or not any(map(self._is_too_much, tensors_in([result]))):
            return result
        if not call.is_mixed:  # the stray was the mistake
            self._stage.fault(faults.FLOAT64)
        return calls.replaced(result, _narrowed)

    def _is_too_much(self, tensor: Tensor) -> bool:
        """Returns whether it must be narrowed, and reports what no cast can mend."""
        if not on_mps(tensor):
            return False
        refusal = kernels.refuses_dtype(tensor.dtype)
        if tensor.ndim > kernels.MOST_DIMENSIONS:  # a lazy buffer refuses dim()
            refusal = f"MPS supports tensors with dimensions <= {kernels.MOST_DIMENSIONS}."
        if refusal is not None:
            self._stage.fault(faults.saying(faults.KERNEL_LIMIT, refusal))
        return tensor.dtype in NARROWER

    def _check_generator(self, generator: torch.Generator, result: Any) -> None:
        own, used = generator.device.type, [_device_of(t).type for t in tensors_in([result])]
        if used and used[0] in ("cpu", "mps"):
            self._stage.witness.drew(generator, used[0])
            if used[0] != own:
                self._stage.fault(faults.saying(faults.GENERATOR, used[0], own))

    def _target(self, device: Any) -> Mark:
        """None for a device that is not pretended, such as meta."""
        kind = calls.device_type(device)
        if kind == "cuda":
            self._stage.fault(faults.CUDA)
        if kind in ("mps", "cuda"):
            self._stage.note("used_mps")
            return MPS
        return places.here() if kind == "cpu" else None

    def _make(self, func: Function, args: Args, kwargs: Keywords, device: Any) -> Any:
        if (target := self._target(device)) is None:
            return func(*args, **kwargs)
        if target is MPS and (made := shortcut.make(func, args, kwargs)) is not None:
            if func in calls.FROM_DATA:
                self._stage.witness.moved(made)
            return self._settled(Call(func, args, kwargs), made) if is_odd(made) else made
        if func in (*calls.FROM_DATA, Tensor.new_tensor) and target is not MPS:
            self._check_way_back(
                args[-1] if args else None, calls.dtype_of_copy(func, args, kwargs)
            )
        if func in calls.FROM_DATA and args and isinstance(args[0], Tensor):
            made = func(*args, **(kwargs | {"device": "cpu"}))
            return self._moved(made, target, None, {}, may_mark=func is torch.tensor)
        call = Call(func, args, kwargs | {"device": "cpu"})
        generator = call.kwargs.pop("generator", None)
        call.func = (
            func if generator is None else lambda *a, **k: func(*a, **k, generator=generator)
        )
        call.on_mps, call.is_judged = target is MPS, True
        result = self._run_unchecked(call)
        if target is MPS and func in calls.FROM_DATA:
            self._stage.witness.moved(result)
        result = calls.replaced(result, lambda made: self._own(made, call, target))
        result = self._settled(call, result)
        if generator is not None:
            self._check_generator(generator, result)
        return result

    def _run_unchecked(self, call: Call) -> Any:
        outer, self._state.call = self._state.call, call
        try:
            return call.func(*call.args, **call.kwargs)
        finally:
            self._state.call = outer

    def _own(self, made: Tensor, call: Call, target: Mark) -> Tensor:
        """Marking it must not mark what it was made from, be that a tensor or numpy's memory."""
        storage = internals.storage_of(made)
        is_shared = any(
            internals.storage_of(t) is storage
            for t in tensors_in(call.args)
            if on_mps(t) != (target is MPS)
        )
        if is_shared or (target is MPS and call.func in calls.FROM_DATA and not made.requires_grad):
            made = made.clone()
        mark(made, target)
        return made

    def _move(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        tensor = args[0]
        if func is Tensor.type and (kind := calls.type_asked_for(args, kwargs)) is None:
            name: str = func(tensor)
            return name.replace("torch.", "torch.mps.") if on_mps(tensor) else name
        if func is Tensor.type and calls.names_mps_type(kind):
            self._stage.fault(faults.saying(faults.TYPE_NAME, kind))
        move = calls.move_in(func, args, kwargs, _device_of)
        target = mark_of(tensor) if move.device is None else self._target(move.device)
        if tensor.is_meta or (target is None and move.device is not None):
            return func(*args, **kwargs) if target is not MPS else calls.plain_to(tensor, "cpu")
        if target is not MPS:
            self._check_way_back(tensor, move.dtype)
        return self._moved(tensor, target, move.dtype, dict(move.options))

    def _moved(
        self,
        tensor: Tensor,
        target: Mark,
        dtype: torch.dtype | None,
        options: Keywords,
        may_mark: bool = False,
    ) -> Tensor:
        source, dtype = mark_of(tensor), dtype or tensor.dtype
        is_narrowed_on_the_way = tensor.dtype in NARROWER and dtype not in NARROWER
        if target is MPS:
            self._stage.witness.moved(tensor)
        if target is MPS and dtype in NARROWER:
            self._stage.fault(faults.FLOAT64)
            dtype = NARROWER[dtype]
        crosses = (target is MPS) != (source is MPS)
        options |= {"copy": True} if crosses and not may_mark else {}
        result: Tensor = self._run_unchecked(Call(Tensor.to, (tensor, dtype), options))
        if self._state.is_tracing:
            mark(result, target)
        if crosses:
            mark(result, target)
            if result.grad_fn is not None:
                result.grad_fn.register_hook(lambda grads, _: gradients.carried_back(grads, source))
            if result.grad_fn is not None and is_narrowed_on_the_way:
                report = partial(self._stage.report, faults.FLOAT64_GRADIENT, places.here())
                result.grad_fn.register_hook(lambda *_: report())
        if target is MPS and result is not tensor:
            self._is_too_much(result)
        return result

    def _make_like_self(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        if func is Tensor.new and kwargs.get("device") is None and not on_mps(args[0]):
            return self.run(Call(func, args, kwargs))
        return self._make(func, args, kwargs, kwargs.get("device") or _device_of(args[0]))

    def _index(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """Judged here, as the operators that it becomes depend on the devices that C++ sees."""
        tensor, index, *value = args
        is_view = not value and calls.only_slices(index)
        if is_view and (view := shortcut.view(func, args, kwargs)) is not None:
            return view
        call = Call(func, args, kwargs)
        call.is_judged = True
        if on_cpu(tensor) and any(map(on_mps, calls.index_tensors(index))):
            call.is_mixed = True
            self._stage.fault(faults.INDICES, made_at(tensor))
        elif value and isinstance(value[0], Tensor) and value[0].dim() and calls.gathers(index):
            strays = [t for t in (tensor, value[0]) if on_cpu(t)]
            if strays and (on_mps(tensor) or on_mps(value[0])):
                self._stage.fault(
                    faults.CPU_DESTINATION if strays[0] is tensor else faults.MIXED,
                    made_at(strays[0]),
                )
                call.args = tensor, index, calls.widened_for(tensor, value[0])
        elif value and on_cpu(tensor) and not calls.gathers(index):
            self._check_way_back(value[0], tensor.dtype)
        return self.run(call)

    def _check_way_back(self, source: Any, dtype: torch.dtype | None) -> None:
        """For a copy to the CPU as that dtype."""
        if dtype in NARROWER and isinstance(source, Tensor) and on_mps(source):
            self._stage.fault(faults.FLOAT64_ON_THE_WAY_BACK)

    def _copy_into(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        if on_cpu(args[0]):
            self._check_way_back(args[1] if args[1:] else kwargs.get("other"), args[0].dtype)
        return self.run(Call(func, args, kwargs))

    def _attend(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        call = Call(func, args, kwargs)
        if calls.attention_needs_formula(args, kwargs) and any(map(on_mps, call.tensors())):
            self._stage.fault(faults.ATTENTION_DROPOUT)
        if self._stage.randomness.is_watched:
            return self.run(call)
        result = shortcut.compute(func, args, kwargs)
        return self.run(call) if result is None else result

    def _name_device(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """On a Mac, a bare number means MPS. In `module.to(tensor)`, the tensor names both."""
        if func is internals.parse_to and args and isinstance(args[0], Tensor):
            args = _device_of(args[0]), args[0].dtype, *args[1:]
        if args and type(args[0]) is int and (func is internals.parse_to or not args[1:]):
            args = f"mps:{args[0]}" if func is torch.device else "mps", *args[1:]
        result = func(*args, **kwargs)
        if func is torch.device and result.type == "cuda" and choices.spells_cuda(places.here()):
            self._stage.cuda_made_at = places.here()
        return result

    def _numpy(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        if not on_mps(args[0]):
            return func(*args, **kwargs)
        if not kwargs.get("force"):
            self._stage.fault(faults.NUMPY)
        array = func(*args, **kwargs).copy()
        self._stage.witness.gave(array)
        return array

    def _gradient(self, func: Function, args: Args, _: Keywords) -> Any:
        """Autograd puts each on its tensor's device."""
        tensor, gradient = args[0], func(*args)
        if (placed := gradients.beside(gradient, tensor)) is not gradient:
            tensor.grad = placed
        return placed

    def _set_gradient(self, func: Function, args: Args, _: Keywords) -> Any:
        return func(args[0], gradients.checked(args[1], on_mps(args[0]), self._stage))

    def _hook(self, func: Function, args: Args, _: Keywords) -> Any:
        return func(args[0], gradients.checked_hook(args[1], self._stage))

    def _grid(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """It only takes views, so the lower half never sees its operands together."""
        given = tensors_in(args)
        if any(map(on_mps, given)) and (strays := list(filter(on_cpu, given))):
            self._stage.stray(strays[0], faults.MIXED)
            args = calls.replaced(args, lambda t: self._moved(_narrowed(t), MPS, None, {}))
        return self.run(Call(func, args, kwargs))

    def _split(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        if any(isinstance(points, Tensor) and on_mps(points) for points in args[1:2]):
            self._stage.fault(faults.SPLIT_POINTS)
        return self.run(Call(func, args, kwargs))

    def _backward(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        with self:
            strays = calls.stray_gradients(func, args, kwargs)
        if strays:
            self._stage.fault(faults.GRADIENT, made_at(strays[0]))
        with self:
            found = internals.redispatch_function(func, (), args, kwargs)
        pairs = zip(found, args[1], strict=True) if isinstance(found, tuple) else None
        return found if pairs is None else tuple(gradients.beside(*pair) for pair in pairs)

    def _copy(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        with self:
            result = internals.redispatch_function(func, (), args, kwargs)
        mark(result, MPS if on_mps(args[0]) else places.here())
        return result

    def _pack(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        """The second result, of packing and of unpacking, is on the CPU."""
        if func is internals.PACK and on_mps(args[1]):
            self._stage.fault(faults.LENGTHS)
        call = Call(func, args, kwargs)
        call.is_judged = True
        data, sizes = self.run(call)
        mark(sizes, places.here())
        return data, sizes

    def _limited(self, func: Function, args: Args, kwargs: Keywords) -> Any:
        limit = kernels.CALL_LIMITS[func]
        if on_mps(args[0]) and limit.applies(args):
            self._stage.fault(faults.saying(faults.KERNEL_LIMIT, limit.message))
            if func is Tensor.share_memory_:
                internals.storage_of(args[0]).ckptconv_shared = True  # one fault is enough
        return self.run(Call(func, args, kwargs))


def _pass_marks_on(call: Call, result: Any) -> None:
    """In place of the lower half. A result that is a view has its mark already."""
    given = call.tensors()
    for tensor in tensors_in([result]):
        if all(internals.storage_of(tensor) is not internals.storage_of(t) for t in given):
            mark(tensor, UNSETTLED)
    call.needs_a_look = True


def _narrowed(tensor: Tensor) -> Tensor:
    if tensor.dtype not in NARROWER:
        return tensor
    if tensor.is_leaf:  # it must stay one, or it would not be trained
        narrowed = calls.plain_to(Tensor.detach(tensor), NARROWER[tensor.dtype])
        return narrowed.requires_grad_(tensor.requires_grad)
    return calls.plain_to(tensor, NARROWER[tensor.dtype])


_HANDLERS: dict[Any, Callable[[Functions, Function, Args, Keywords], Any]] = {
    **dict.fromkeys(calls.MOVES, Functions._move),
    **dict.fromkeys((Tensor.new, Tensor.new_tensor), Functions._make_like_self),
    **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), Functions._index),
    **dict.fromkeys((internals.PACK, internals.UNPACK), Functions._pack),
    **dict.fromkeys(kernels.CALL_LIMITS, Functions._limited),
    **dict.fromkeys((torch.device, internals.parse_to), Functions._name_device),
    Tensor.numpy: Functions._numpy,
    Tensor.copy_: Functions._copy_into,
    calls.ATTENTION: Functions._attend,
    Tensor.__deepcopy__: Functions._copy,
    **dict.fromkeys(calls.GIVEN_GRADIENTS, Functions._backward),
    calls.getter("grad"): Functions._gradient,
    Tensor.grad.__set__: Functions._set_gradient,  # type: ignore[union-attr]
    Tensor.register_hook: Functions._hook,
    torch.meshgrid: Functions._grid,
    **dict.fromkeys(calls.SPLITS, Functions._split),
    calls.getter("device"): lambda _, __, args, ___: _device_of(args[0]),
    calls.getter("is_mps"): lambda _, __, args, ___: _device_of(args[0]) is DEVICE,
    calls.getter("is_cpu"): lambda _, __, args, ___: _device_of(args[0]).type == "cpu",
    Tensor.get_device: lambda _, func, args, __: 0 if on_mps(args[0]) else func(*args),
    Tensor.pin_memory: lambda _, __, args, ___: args[0].clone(),
}
