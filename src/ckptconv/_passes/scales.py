"""Recognises quantization scales by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .._checkpoint.inventory import Inventory
from .._checkpoint.tensors import AnyTensor

_SCALE = re.compile(
    r"(^|[._])(scale_(weight|input)|(weight|input|activation)_scale(_inv|_2|_ub)?|scaled_fp8)$"
)
_BARE_SCALES = ("scale", "scales", "_scale", "scale_inv")
_SCALE_SUFFIXES = [dot + name for dot in "._" for name in _BARE_SCALES]
OTHER_SCALES = {"scales", "_scale", "scale_inv", "SCB"}
OTHER_SCALES |= {"absmax", "nested_absmax", "quant_map", "nested_quant_map"}


class Quantized:
    """The paths of some eight-bit tensors."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._parents = {path.rpartition(".")[0] for path in self._paths}

    def has_scale(self, path: str) -> bool:
        """A bare `scale` is often a norm's weight, so it counts only beside one of these."""
        if "scale" not in path:
            return False
        parent, _, name = path.rpartition(".")
        if _SCALE.search(name) or (name in _BARE_SCALES and parent in self._parents):
            return True
        return any(path.endswith(e) and path[: -len(e)] in self._paths for e in _SCALE_SUFFIXES)


def scaled_float8(inventory: Inventory) -> dict[AnyTensor, bool]:
    """The float8 tensors that belong to a scaled format, and whether each is itself a scale."""
    float8 = {t: paths for t, paths in inventory.tensors.items() if t.dtype.is_float8}
    if not float8:
        return {}
    quantized = Quantized(path for paths in float8.values() for path in paths)
    scales = {p for paths in inventory.tensors.values() for p in paths if quantized.has_scale(p)}
    everywhere = any(_SCALE.search(path) for path in scales)
    near = {path.rpartition(".")[0] for path in scales}
    return {
        tensor: not scales.isdisjoint(paths)
        for tensor, paths in float8.items()
        if everywhere or any(path in near or path.rpartition(".")[0] in near for path in paths)
    }
