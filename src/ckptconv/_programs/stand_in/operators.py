"""The stand-in's lower half. It sees each operator, in backward too, and passes marks on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import calls, internals
from ..calls import Args, Keywords, tensors_in
from ..findings import faults, places
from ..internals import Operator
from . import kernels
from .marks import MPS, UNSETTLED, Mark, mark, mark_of, on_cpu
from .stage import Call, Stage, ThreadState

_COPIES = ("copy_", "_foreach_copy_", "set_", "resize_as_")
_INDEXERS = ("index.Tensor", "index_put", "_index_put_impl_", "_unsafe_index")
_ORDINARY = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}
_MPS_DEVICES = (torch.device("mps"), torch.device("mps", 0))
_described: dict[Any, Operator] = {}


class Operators(internals.DispatchMode):
    def __init__(self, stage: Stage, state: ThreadState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stage = stage
        self._state = state

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if self._state.call is not None:
            return self._run(func, args, kwargs or {}, self._state.call)
        with internals.without_functions():  # outside a call, the upper half would see ours
            try:
                return self._run(func, args, kwargs or {}, None)
            except RuntimeError as error:
                if "Expected a value of type 'Tensor'" not in str(error):
                    raise
            return self._run(func, internals.with_constants(func, args), kwargs or {}, None)

    def _run(self, func: Any, args: Args, kwargs: Keywords, call: Call | None) -> Any:
        op = _described.get(func) or _described.setdefault(func, internals.describe(func))
        if op.decompose is not None:  # these arrive whole under inference_mode
            with self:
                return op.decompose(*args, **kwargs)
        if op.aliases and not op.writes and op.name != "lift_fresh":
            return _view(func, args, kwargs)
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        marks = [mark_of(tensor) for tensor in inputs]
        is_settled = len(marks) > marks.count(UNSETTLED)
        if self._state.is_scripted and kwargs.get("device") in _MPS_DEVICES:  # as its code says
            kwargs, marks = {**kwargs, "device": torch.device("cpu")}, [MPS]
        if MPS in marks or (call is not None and call.on_mps and not is_settled):
            where: Mark = MPS
            if self._stage.has_limits:
                self._check_kernel(op, args, inputs, call)
            if call is not None and marks.count(MPS) < len(marks) and not call.is_judged:
                self._check_devices(op, args, kwargs, call)
        elif is_settled or not (call or self._state.is_scripted or internals.is_in_backward()):
            where = places.here()
        else:
            where = UNSETTLED
        if where is MPS and op.is_random and self._stage.randomness.is_watched:
            with self._stage.randomness.drawing():
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self._mark_results(op, args, kwargs, result, where, call)
        if where is not MPS and self._stage.unmoved:
            self._stage.unmoved.pass_on(inputs, tensors_in([result]))
        return result

    def _mark_results(
        self,
        op: Operator,
        args: Args,
        kwargs: Keywords,
        result: Any,
        where: Mark,
        call: Call | None,
    ) -> None:
        if op.writes and where is MPS:
            for tensor in _written(op, args, kwargs):
                if mark_of(tensor) is UNSETTLED:
                    mark(tensor, MPS)
        if op.aliases and op.name != "lift_fresh":
            return
        for tensor in [result] if type(result) is Tensor else tensors_in([result]):
            mark(tensor, where)
            if call is not None and (is_odd(tensor) if where is MPS else where is UNSETTLED):
                call.needs_a_look = True

    def _check_kernel(
        self, op: Operator, args: Args, inputs: list[Tensor], call: Call | None
    ) -> None:
        if op.is_collective:
            self._stage.fault(faults.COLLECTIVE)
            return
        layout = next(
            (t.layout for t in inputs[:3] if t.layout is not torch.strided), torch.strided
        )
        if kernels.is_missing(op.name, layout):
            if not kernels.falls_back_by_itself(
                op.name, getattr(call and call.func, "__name__", "")
            ):
                self._stage.missing_kernel(op.name)
            return
        for limit in kernels.LIMITS.get(op.name, ()):
            if limit.applies(args) and limit.releases.include_installed:
                self._stage.fault(faults.saying(faults.KERNEL_LIMIT, limit.message))

    def _check_devices(self, op: Operator, args: Args, kwargs: Keywords, call: Call) -> None:
        """A stray is one of the call's own operands. torch's temporaries only look like strays."""
        if op.name.startswith(_COPIES) or op.is_collective:
            return
        given = calls.operands(call.func, call.args, call.kwargs)
        strays = [tensor for tensor in given if on_cpu(tensor)]
        if op.name.startswith(_INDEXERS) and mark_of(args[0]) is MPS:
            indices = tensors_in([args[1]])
            strays = [tensor for tensor in strays if not any(tensor is index for index in indices)]
        written = [t for t in _written(op, args, kwargs) if any(t is stray for stray in strays)]
        strays = written or [tensor for tensor in strays if not calls.is_number(tensor, call.func)]
        inputs = tensors_in((*args, *kwargs.values()))
        meets_one = any(on_cpu(t) and not calls.is_number(t, call.func) for t in inputs)
        if not strays or not (meets_one or written):
            return
        call.is_judged = call.is_mixed = True
        fault = faults.CPU_DESTINATION if written else faults.MIXED
        if isinstance(strays[0], torch.nn.Parameter):
            fault = faults.UNMOVED_PARAMETER
        self._stage.stray(strays[0], fault)


def _view(func: Any, args: Args, kwargs: Keywords) -> Any:
    """It has its storage's mark, but a sparse tensor's "view" may be a copy."""
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_sparse:
        mark(result, mark_of(args[0]))
    return result


def is_odd(result: Any) -> bool:
    """Whether it is a tensor that may be more than MPS holds."""
    return isinstance(result, Tensor) and (
        result.dtype not in _ORDINARY or result.dim() > kernels.MOST_DIMENSIONS
    )


def _written(op: Operator, args: Args, kwargs: Keywords) -> list[Tensor]:
    return tensors_in(
        kwargs.get(at) if isinstance(at, str) else args[at : at + 1] for at in op.writes
    )
