"""Gathers clues for `fix`, as the rehearsal goes."""

from __future__ import annotations

import ast
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import calls, internals
from ..findings import faults, places
from ..findings.clues import TOO_LARGE, Clue, Seen, running_node, span_of
from ..findings.faults import Fault
from .marks import on_cpu
from .operands import devices_in_reach, operands_of

_BY_HELP = {  # a fault's message may have had its blanks filled
    faults.MIXED.help: Seen.STRAY,
    faults.UNMOVED_PARAMETER.help: Seen.STRAY,
    faults.INDICES.help: Seen.STRAY,
    faults.CPU_DESTINATION.help: Seen.DESTINATION,
    faults.LENGTHS.help: Seen.WANTED_ON_THE_CPU,
    faults.SPLIT_POINTS.help: Seen.WANTED_ON_THE_CPU,
    faults.RANDOM_STATE.help: Seen.WANTED_ON_THE_CPU,
    faults.NUMPY.help: Seen.NUMPY,
    faults.FLOAT64.help: Seen.FLOAT64,
    faults.FLOAT64_ON_THE_WAY_BACK.help: Seen.FLOAT64_BACK,
    faults.FLOAT64_STORAGE.help: Seen.FLOAT64_FILE,
    faults.CUDA.help: Seen.CUDA,
    faults.TYPE_NAME.help: Seen.TYPE_NAME,
}


class _Array(NamedTuple):
    given: Any  # to the program
    as_it_was: bytes
    clue: Clue | None


class Witness:
    """Without `record`, it does nothing."""

    def __init__(self, record: Callable[[Clue], None] | None = None) -> None:
        self._record = record
        self._clues: dict[object, Clue | None] = {}  # each instruction is looked into once
        self._recorded: set[Clue] = set()
        self._arrays: dict[object, _Array] = {}  # the last that each line got
        self._generators: dict[torch.Generator, Clue | None] = {}

    def fault(self, fault: Fault) -> None:
        if self._record is None:
            return
        wrapper = _parallel_frame() if fault.code == faults.MIXED.code else None
        if wrapper and any(map(on_cpu, calls.tensors_in(wrapper.f_locals["inputs"]))):
            self._tell(self._clue(Seen.STRAY, wrapper))  # with a card, it moves its inputs
        elif fault.help in _BY_HELP:
            self._tell(self._clue(_BY_HELP[fault.help]))
        elif wrapper:
            self._tell(self._clue(Seen.UNMOVED_PARALLEL))

    def moved(self, tensor: Tensor) -> None:
        if self._record is not None:
            kind = str(tensor.dtype).removeprefix("torch.")
            self._tell(self._clue(Seen.MOVE), TOO_LARGE if _is_too_large(tensor) else kind)

    def loaded(self, location: str) -> None:
        if self._record is not None:
            self._tell(self._clue(Seen.TAG), location)

    def made(self, generator: torch.Generator) -> None:
        if self._record is not None:
            self._generators[generator] = self._clue(Seen.GENERATOR)

    def drew(self, generator: torch.Generator, device: str) -> None:
        self._tell(self._generators.get(generator), device)

    def gave(self, array: Any) -> None:
        if self._record is not None:
            clue = self._clue(Seen.ARRAY_WRITTEN)
            self._look_at(self._arrays.get(clue))
            self._arrays[clue] = _Array(array, array.tobytes(), clue)

    def finish(self) -> None:
        for array in self._arrays.values():
            self._look_at(array)

    def _look_at(self, array: _Array | None) -> None:
        if array is not None and array.given.tobytes() != array.as_it_was:
            self._tell(array.clue)

    def _tell(self, clue: Clue | None, detail: str = "") -> None:
        if clue and self._record and (told := clue._replace(detail=detail)) not in self._recorded:
            self._recorded.add(told)
            self._record(told)

    def _clue(self, seen: Seen, callee: FrameType | None = None) -> Clue | None:
        """At the program's nearest line, or at the nearest that led to `callee`."""
        callee = callee or next(places.frames())
        while callee.f_back and places.owner_of(callee.f_back) is not places.Owner.PROGRAM:
            callee = callee.f_back
        if (frame := callee.f_back) is None:
            return None
        key = seen, frame.f_code.co_filename, frame.f_code, frame.f_lasti
        if key not in self._clues:
            self._clues[key] = None  # looking a name up may lead back here
            if (node := running_node(frame, seen)) is not None:
                self._clues[key] = _describe(seen, node, frame, callee)
        return self._clues[key]


def _describe(seen: Seen, node: ast.AST, frame: FrameType, callee: FrameType) -> Clue:
    with internals.without_functions():
        operands = tuple(operands_of(node, frame, callee))
        devices = tuple(dict.fromkeys(devices_in_reach(node, frame)))
    return Clue(seen, frame.f_code.co_filename, span_of(node), "", operands, devices)


def _parallel_frame() -> FrameType | None:
    forward = torch.nn.DataParallel.forward.__code__
    return next((frame for frame in places.frames() if frame.f_code is forward), None)


def _is_too_large(tensor: Tensor) -> bool:
    """Whether float32 would overflow, or would change numbers that are all whole."""
    if tensor.dtype is not torch.float64 or tensor.layout is not torch.strided:
        return False
    with internals.without_functions(), internals.without_dispatch():
        values = tensor.detach()[tensor.isfinite()]
        narrowed = values.float()
        is_changed = values.equal(values.round()) and not values.equal(narrowed.double())
        return is_changed or bool(narrowed.isinf().any())
