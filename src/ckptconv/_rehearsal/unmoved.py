"""Recognises a whole module that was left on the CPU: one mistake, however many lines meet it."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module

from . import places
from .marks import on_cpu


def tensors_of(module: Module) -> Iterator[Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def unmoved_module(stray: Tensor) -> Module | None:
    """The outermost running module that holds this tensor, and has nothing on MPS."""
    for module in reversed(list(_running_modules())):
        own = list(tensors_of(module))
        if any(tensor is stray for tensor in own) and all(map(on_cpu, own)):
            return module
    return None


def _running_modules() -> Iterator[Module]:
    """From the innermost out."""
    for frame in places.frames():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, Module):
                yield first
