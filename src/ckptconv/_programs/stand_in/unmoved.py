"""Recognises a whole module that was left on the CPU: one mistake, however many lines meet it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module

from ..findings import faults, places
from ..findings.faults import Fault
from ..findings.places import Place
from ..internals import storage_of
from .marks import made_at, on_cpu


class Unmoved:
    """The storages of such modules, each with its module's fault and where that was met."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Any, tuple[Fault, Place]] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._known)

    def fault_of(self, stray: Tensor) -> tuple[Fault, Place] | None:
        """What a library makes inside such a module is on the CPU because the module is."""
        suspects, made = [stray], made_at(stray)
        if self._known and made is not None and places.is_installed(made.file):
            suspects += (t for module in _running_modules() for t in islice(tensors_of(module), 1))
        return next(filter(None, map(self._recorded, suspects)), None)

    def _recorded(self, tensor: Tensor) -> tuple[Fault, Place] | None:
        storage = storage_of(tensor)
        return None if storage is None else self._known.get(storage)

    def add(self, tensors: list[Tensor], found: tuple[Fault, Place]) -> None:
        for storage in map(storage_of, tensors):
            if storage is not None:
                self._known[storage] = found

    def pass_on(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        """What is made from their tensors alone is on the CPU by the same mistake."""
        found = [self._recorded(tensor) for tensor in inputs if tensor.dim()]
        if found and found[0] is not None and all(found):
            self.add(results, found[0])


def tensors_of(module: Module) -> Iterator[Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def unmoved_module(stray: Tensor) -> tuple[Module, str] | None:
    """The outermost running module that holds this tensor and has nothing on MPS, and the edit."""
    outer, storage = None, storage_of(stray)
    for module in reversed(list(_running_modules())):
        if all(map(on_cpu, tensors_of(module))) and any(
            storage_of(tensor) is storage for tensor in tensors_of(module)
        ):
            return module, _advice(module, outer)
        outer = module
    return None


def _advice(module: Module, outer: Module | None) -> str:
    held = vars(outer).values() if outer is not None else ()
    lists = (each for each in held if isinstance(each, list | tuple))
    is_listed = any(item is module for each in lists for item in each)
    advice = faults.LISTED_MODULE_HELP if is_listed else faults.UNMOVED_MODULE_HELP
    return advice.format(type(module).__name__)


def _running_modules() -> Iterator[Module]:
    """From the innermost out."""
    for frame in places.frames():
        if frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, Module):
                yield first
