"""Knows scales by their names alone, for those that no scheme has claimed."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable

from .._checkpoint.tensors import AnyTensor

_SCALE = (
    r"(^|[._])(scale_(weight|input)|(weight|input|activation)_scale(_inv|_2|_ub)?|scaled_fp8"
    r"|qscale_(weight|act)|(weights|activation)_scaling_factor|comfy_quant)$"
)
_BARE_SCALES = ("scale", "scales", "_scale", "scale_inv")
_SCALE_SUFFIXES = [dot + name for dot in "._" for name in _BARE_SCALES]
OTHER_SCALES = {"scales", "_scale", "scale_inv", "SCB"}
OTHER_SCALES |= {"absmax", "nested_absmax", "quant_map", "nested_quant_map"}

# What no plain model has. Any of these that is left over means a layer that is not understood.
DESCRIBES_WEIGHTS = (
    r"(^|[._])(weight_(scale|global_scale|zero_point|packed|g_idx)\w*|scale_weight|qscale_weight|SCB"
    r"|weights_scaling_factor\w*|(nested_)?(absmax|quant_map)|qzeros|qweight|smoother|awq_scale"
    r"|pre_?quant_scal\w+|bitsandbytes__\w+|\w+_scale_inv)$"
)
# These serve only quantized arithmetic, and go when the weights become plain.
_OF_ACTIVATIONS = (
    r"scaled_fp8|comfy_quant|scale_input|qscale_act|(activation|kv_cache)_scaling_factor"
    r"|kv_cache_rcp_scaling_factor|(\w+_)?activation_scale|input_global_scale|input_scale_ub"
)
_PERHAPS_LEARNED = r"(\w+_)?(input|output)_(scale|zero_point)|([qkv]|kv|prob)_(scale|zero_point)"


class Quantized:
    """The paths of some eight-bit tensors."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)

    def has_scale(self, path: str) -> bool:
        """A bare `scale` is often learned, so it counts only beside or under such a weight."""
        if "scal" not in path and "quant" not in path:
            return False
        name = path.rpartition(".")[2]
        if re.search(_SCALE, name):
            return True
        if name in _BARE_SCALES and not self._paths.isdisjoint(
            path.removesuffix(name) + w for w in ("weight", "w", "qweight")
        ):
            return True
        return any(path.endswith(e) and path[: -len(e)] in self._paths for e in _SCALE_SUFFIXES)


def scaled_float8(tensors: dict[str, AnyTensor]) -> dict[str, list[str]]:
    """Each float8 tensor that seems to belong to a scaled format, with the scales that say so."""
    float8 = [path for path, tensor in tensors.items() if tensor.dtype.is_float8]
    quantized = Quantized(float8)
    scales = [path for path in tensors if quantized.has_scale(path)] if float8 else []
    everywhere = [path for path in scales if re.search(_SCALE, path)][:1]
    near = {path.rpartition(".")[0]: path for path in scales}
    found = {
        p: everywhere or [near[k] for k in (p, p.rpartition(".")[0]) if k in near] for p in float8
    }
    return {path: evidence for path, evidence in found.items() if evidence}


def is_for_activations(
    path: str, tensor: AnyTensor, layers: Collection[str], per_head: bool
) -> bool:
    """`layers` are the stems of the quantized layers."""
    name = path.rpartition(".")[2]
    if re.fullmatch(_OF_ACTIVATIONS, name):
        return True
    is_likely = per_head or math.prod(tensor.shape) == 1 or path.removesuffix(name) in layers
    return is_likely and re.fullmatch(_PERHAPS_LEARNED, name) is not None
