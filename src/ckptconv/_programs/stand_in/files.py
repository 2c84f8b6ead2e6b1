"""Saving and loading under the stand-in. A saved storage is tagged mps, as it is on a Mac."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import calls, internals
from ..findings import faults
from ..loaded import file_key, tensors_inside
from ..patches import Patches
from ..safetensors_files import read_safetensors_on_the_cpu
from .marks import MPS, mark_of_storage, mark_storage, on_mps
from .stage import Stage, ThreadState
from .unmoved import tensors_of


def rehearse_files(patches: Patches, stage: Stage, state: Callable[[], ThreadState]) -> None:
    def tag(storage: Any) -> str | None:
        return "mps" if mark_of_storage(storage) is MPS else None

    def restore(storage: Any, location: str) -> Any:
        stage.witness.loaded(location)
        if location.startswith("cuda"):
            stage.fault(faults.CUDA_STORAGE)
        if not location.startswith(("mps", "cuda")):
            return None
        stage.note("used_mps")
        mark_storage(internals.untyped(storage), MPS)
        return storage

    def load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        """An old file fills its storages last, so nothing can be cast until it has been read."""
        own = state()
        outer, own.is_loading = own.is_loading, True
        try:
            result = original(f, *args, **kwargs)
        finally:
            own.is_loading = outer
        with internals.without_functions():
            wide = [t for t in tensors_inside(result) if t.dtype in calls.NARROWER and on_mps(t)]
        if wide:
            stage.fault(faults.FLOAT64_STORAGE)
        for tensor in wide:
            tensor.data = tensor.data.to(calls.NARROWER[tensor.dtype])
        return result

    saved_on_mps: set[object] = set()  # TorchScript's writer sees the true device

    def save_script(original: Callable[..., Any], m: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        saved_on_mps.discard(file_key(f))
        own = list(tensors_of(m)) if isinstance(m, torch.nn.Module) else []
        if own and all(map(on_mps, own)):
            saved_on_mps.add(file_key(f))
        return original(m, f, *args, **kwargs)

    def load_script(
        original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        module = original(f, "cpu", *args, **kwargs)
        map_location = map_location or ("mps" if file_key(f) in saved_on_mps else None)
        return module if map_location is None else module.to(map_location)

    owner, name = internals.STORAGE_TAGS
    patches.set(owner, name, [(0, tag, restore), *getattr(owner, name)])
    patches.wrap_all((torch, torch.serialization), "load", load)
    read_safetensors_on_the_cpu(patches)
    for saver in (torch.jit, *internals.SCRIPT_MODULES):
        patches.wrap(saver, "save", save_script)
    patches.wrap_all((internals.SCRIPT_FILES, torch.jit), "load", load_script)
    for location in ("cuda", "mps"):  # for a map_location that calls these methods
        patches.set(
            torch.UntypedStorage,
            location,
            lambda storage, *_, to=location, **__: restore(storage.clone(), to),
        )
