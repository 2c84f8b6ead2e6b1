"""Has safetensors read onto the CPU, and move each tensor with a call that we can see.

Left alone on a Mac, it fills the GPU's memory itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import safetensors

from . import calls
from .patches import Patches


def read_safetensors_on_the_cpu(patches: Patches) -> None:
    patches.wrap_everywhere(safetensors, "safe_open", _open)


def _open(
    original: Callable[..., Any], filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    real = original(filename, framework, "cpu", **options)
    if device is None or calls.device_type(device) == "cpu":
        return real
    return _Moving(real, f"cuda:{device}" if type(device) is int else device)


class _Moving:
    """A safetensors file, or a slice of one of its tensors, that gives its tensors on a device."""

    def __init__(self, real: Any, device: Any) -> None:
        self._real = real
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> _Moving:
        return _Moving(self._real.__enter__(), self._device)

    def __exit__(self, *details: object) -> None:
        self._real.__exit__(*details)

    def __getitem__(self, index: Any) -> Any:
        return self._real.__getitem__(index).to(self._device)

    def get_slice(self, name: str) -> _Moving:
        return _Moving(self._real.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._real.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._real.offset_keys()}
