"""Keeps each gradient on its tensor's device, and checks those that the program makes itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..calls import tensors_in
from ..findings import faults
from ..patches import Patches
from .marks import MPS, Mark, made_at, mark, mark_of, on_cpu, on_mps
from .stage import Stage

Gradients = tuple[Tensor | None, ...]


def beside(gradient: Tensor | None, tensor: Any) -> Tensor | None:
    if gradient is not None and isinstance(tensor, Tensor) and on_mps(gradient) != on_mps(tensor):
        gradient = gradient.clone()
        mark(gradient, mark_of(tensor))
    return gradient


def carried_back(gradients: Gradients, source: Mark) -> Gradients:
    with internals.without_functions():
        copies = tuple(None if gradient is None else gradient.clone() for gradient in gradients)
        for copy in tensors_in(copies):
            mark(copy, source)
    return copies


def checked(gradient: Any, is_for_mps: bool, stage: Stage) -> Any:
    """One that the program made, as if it had been made on the right device."""
    if not (stage.ledgers and is_for_mps and isinstance(gradient, Tensor) and on_cpu(gradient)):
        return gradient
    stage.fault(faults.OWN_GRADIENT, made_at(gradient))
    return carried_back((gradient,), MPS)[0]


def checked_hook(hook: Callable[[Tensor], Any], stage: Stage) -> Callable[[Tensor], Any]:
    @wraps(hook)
    def run(given: Tensor) -> Any:
        return checked(hook(given), given is not None and on_mps(given), stage)

    return run


def check_own_functions(patches: Patches, stage: Stage) -> None:
    """What the backward of the program's own autograd.Function returns."""
    original = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        result = original.__get__(None, kind)(*args, **kwargs)
        if kind.__module__.startswith("torch.") or not torch.is_grad_enabled():
            return result
        with internals.without_functions():
            nodes = [
                t.grad_fn
                for t in tensors_in([result])
                if type(t.grad_fn) is internals.node_of(kind)
            ]
            # Autograd moves a single number by itself.
            sides = [
                t.requires_grad and t.dim() > 0 and on_mps(t) for t in args if isinstance(t, Tensor)
            ]

        def check(gradients: Gradients, _: Gradients) -> Gradients | None:
            if len(gradients) != len(sides):  # some came by keyword
                return None
            return tuple(checked(*pair, stage) for pair in zip(gradients, sides, strict=True))

        if nodes and any(sides):
            nodes[0].register_hook(check)  # type: ignore[union-attr]
        return result

    patches.set(torch.autograd.Function, "apply", classmethod(apply))
