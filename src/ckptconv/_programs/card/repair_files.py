"""Repairs `torch.load`: read onto the CPU, then cast and move. `weights_only` is left as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import calls, internals
from ..findings import faults
from ..findings.ledger import Ledger
from ..loaded import tensors_inside
from ..patches import Patches
from ..safetensors_files import read_safetensors_on_the_cpu
from .repair_on_cpu import mark_as_moved, meant_type


def repair_files(patches: Patches, device: str, ledger: Ledger) -> None:
    def load(
        original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if (
            map_location is not None
            and not callable(map_location)
            and meant_type(map_location) in ("cpu", "meta")
        ):
            return original(f, map_location, *args, **kwargs)
        bound: dict[int, tuple[Any, str]] = {}  # by its id, each storage that must move

        def keep_on_cpu(storage: Any, tag: str) -> Any:
            if (kind := _destination(storage, tag, map_location)) != "cpu":
                untyped = internals.untyped(storage)
                bound[id(untyped)] = untyped, kind
            return storage

        result = original(f, keep_on_cpu, *args, **kwargs)
        if any(kind != device for _, kind in bound.values()):
            ledger.add_repair(faults.CUDA_STORAGE)
        if device == "cpu":
            for storage, _ in bound.values():
                mark_as_moved(storage)
        elif _move_all(result, set(bound)):
            ledger.add_repair(faults.FLOAT64_STORAGE)
        return result

    def load_script(
        original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if meant_type(map_location) != "cuda":
            return original(f, map_location, *args, **kwargs)
        return original(f, "cpu", *args, **kwargs).to(map_location)

    patches.wrap_all((torch, torch.serialization), "load", load)
    patches.wrap_all((internals.SCRIPT_FILES, torch.jit), "load", load_script)
    read_safetensors_on_the_cpu(patches)


class _Sent:
    """Stands for a storage in the program's own map_location, to learn where that sends it."""

    def __init__(self, storage: Any, kind: str = "cpu") -> None:
        self._storage, self.kind = storage, kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def cuda(self, *_: Any, **__: Any) -> _Sent:
        return self.to("cuda")

    def mps(self) -> _Sent:
        return self.to("mps")

    def cpu(self) -> _Sent:
        return self.to("cpu")

    def to(self, device: Any, **_: Any) -> _Sent:
        return _Sent(self._storage, meant_type(device))


def _destination(storage: Any, tag: str, map_location: Any) -> str:
    if callable(map_location):
        sent = map_location(_Sent(storage), tag)
        return meant_type(tag) if sent is None else getattr(sent, "kind", "cpu")
    if isinstance(map_location, dict):
        return meant_type(map_location.get(tag, tag))
    return meant_type(tag if map_location is None else map_location)


def _move_all(root: Any, storages: set[int]) -> bool:
    """Each storage moves once, so views and ties survive. Returns whether any was narrowed."""
    moved: dict[tuple[int, torch.dtype], Tensor] = {}
    for tensor in list(tensors_inside(root)):
        if (
            tensor.layout is not torch.strided
            or tensor.is_quantized
            or id(storage := tensor.untyped_storage()) not in storages
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            continue
        key = id(storage), tensor.dtype
        if key not in moved:
            whole = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage)
            moved[key] = whole.to(calls.NARROWER.get(tensor.dtype, tensor.dtype)).to("mps")
        tensor.data = moved[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return any(dtype in calls.NARROWER for _, dtype in moved)
