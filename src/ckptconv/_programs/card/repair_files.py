"""Repairs `torch.load`: read onto the CPU, then cast and move. `weights_only` is left as it is."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import calls, internals
from ..findings import faults
from ..loaded import file_key, tensors_inside
from ..patches import Patches
from ..safetensors_files import read_safetensors_on_the_cpu
from .view import MPS, Card, CardDevice


def repair_files(patches: Patches, card: Card, saved: dict[object, list[str]]) -> None:
    """`saved` has the true tags of the storages of some files, in order."""

    def load(
        original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(map_location, str | torch.device) and not _is_gpu(map_location):
            return original(f, map_location, *args, **kwargs)
        bound: dict[int, Any] = {}  # by its id, each storage that must move
        kinds, true_tags = set(), iter(saved.get(file_key(f), ()))

        def keep_on_cpu(storage: Any, tag: str) -> Any:
            if _is_gpu(kind := _destination(storage, next(true_tags, tag), map_location)):
                kinds.add(kind)
                bound[id(internals.untyped(storage))] = internals.untyped(storage)
            return storage

        result = original(f, keep_on_cpu, *args, **kwargs)
        if "cuda" in kinds:
            card.use(faults.CUDA_STORAGE)
        if bound and _move_all(result, set(bound)):
            card.note(faults.FLOAT64_STORAGE)
        return result

    def load_script(
        original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return original(f, card.real_device(map_location), *args, **kwargs)

    patches.wrap_all((torch, torch.serialization), "load", load)
    patches.wrap_all((internals.SCRIPT_FILES, torch.jit), "load", load_script)
    read_safetensors_on_the_cpu(patches)


def save_for_the_cpu(patches: Patches) -> dict[object, list[str]]:
    """Files must open on this machine, so no tag says mps. Returns what they would have said."""
    saved: dict[object, list[str]] = {}
    saving = threading.local()

    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        saving.tags = {}
        original(obj, f, *args, **kwargs)
        saved[file_key(f)] = [tag for _, tag in vars(saving).pop("tags", {}).values()]

    def tag(original: Callable[..., str], storage: Any) -> str:
        true_tag = original(storage)
        vars(saving).get("tags", {}).setdefault(id(storage), (storage, true_tag))
        return "cpu" if true_tag == "mps" else true_tag

    patches.wrap_all((torch, torch.serialization), "save", save)
    patches.wrap(torch.serialization, "location_tag", tag)
    return saved


def _is_gpu(device: Any) -> bool:
    return calls.device_type(device) not in ("cpu", "meta")


def _meant_type(device: Any) -> str:
    is_the_card = type(device) is int or (type(device) is CardDevice and device.is_asked_for)
    return "cuda" if is_the_card else calls.device_type(device)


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
        return _Sent(self._storage, _meant_type(device))


def _destination(storage: Any, tag: str, map_location: Any) -> str:
    if callable(map_location):
        sent = map_location(_Sent(storage), tag)
        return _meant_type(tag) if sent is None else getattr(sent, "kind", "cpu")
    if isinstance(map_location, dict):
        return _meant_type(map_location.get(tag, tag))
    return _meant_type(tag if map_location is None else map_location)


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
            moved[key] = whole.to(calls.NARROWER.get(tensor.dtype, tensor.dtype)).to(MPS)
        tensor.data = moved[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return any(dtype in calls.NARROWER for _, dtype in moved)
