"""Knows scales by their names alone, for those that no scheme has claimed."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable

from .._checkpoint.tensors import AnyTensor

_SCALE = (
    r"(^|[._])(scale_(weight|input)|(weight|input|activation)_scale(_inv|_2|_ub)?|scaled_fp8"
    r"|qscale_(weight|act)|(weights|activation)_scaling_factor|comfy_quant|per_channel_scale)$"
)
_BARE_SCALES = ("scale", "scales", "_scale", "scale_inv")
_SCALE_SUFFIXES = [dot + name for dot in "._" for name in _BARE_SCALES]
OTHER_SCALES = {"scales", "_scale", "scale_inv", "SCB"}
OTHER_SCALES |= {"absmax", "nested_absmax", "quant_map", "nested_quant_map"}

# What no plain model has. Any of these that is left over means a layer that is not understood.
DESCRIBES_WEIGHTS = (
    r"(^|[._])(weight_(scale|global_scale|zero_point|packed|g_idx)\w*|scale_weight|qscale_weight|SCB"
    r"|per_channel_scale|weights_scaling_factor\w*|(nested_)?(absmax|quant_map)|qzeros|qweight|smoother|awq_scale"
    r"|pre_?quant_scal\w+|bitsandbytes__\w+|\w+_scale_inv)$"
)
# These serve only quantized arithmetic, and go when the weights become plain.
_OF_ACTIVATIONS = (
    r"scaled_fp8|comfy_quant|scale_input|qscale_act|(activation|kv_cache)_scaling_factor"
    r"|kv_cache_rcp_scaling_factor|input_global_scale|input_scale_ub"
)
# A model may have learned parameters of these names too.
OF_A_LAYER = r"(?:(\w+)_)?(input|output|activation)_(scale|zero_point)"
_OF_A_CACHE = r"([qkv]|kv|prob)_(scale|zero_point)"
SHIFTS = ("zero_point", "zeros", "weight_zero", "weight_offset")  # if beside a quantized weight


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
        weights = (path.removesuffix(name) + weight for weight in ("weight", "w", "qweight"))
        if name in _BARE_SCALES and not self._paths.isdisjoint(weights):
            return True
        return any(path.endswith(e) and path[: -len(e)] in self._paths for e in _SCALE_SUFFIXES)


def scaled_float8(tensors: dict[str, AnyTensor]) -> dict[str, list[str]]:
    """Each float8 tensor that seems to belong to a scaled format, with the scales that say so."""
    float8 = [path for path, tensor in tensors.items() if tensor.dtype.is_float8]
    quantized = Quantized(float8)
    scales = [path for path in tensors if quantized.has_scale(path)] if float8 else []
    everywhere = [path for path in scales if re.search(_SCALE, path)][:1]
    near = {path.rpartition(".")[0]: path for path in scales}
    found = {}
    for path in float8:
        nearby = [near[parent] for parent in (path, path.rpartition(".")[0]) if parent in near]
        if evidence := everywhere or nearby:
            found[path] = evidence
    return found


class Activations:
    """Tells the scales of activations from learned ones, by what lies beside them."""

    def __init__(
        self, tensors: dict[str, AnyTensor], quantized: Collection[str], has_cache: bool
    ) -> None:
        self._tensors, self._quantized, self._has_cache = tensors, quantized, has_cache
        self._layers = set(map(stem_of, quantized))
        self._parents = {stem_of(stem[:-1]) for stem in self._layers}

    def has_scale(self, path: str) -> bool:
        stem, name = stem_of(path), path.rpartition(".")[2]
        is_single = math.prod(self._tensors[path].shape) == 1
        if re.fullmatch(_OF_A_CACHE, name):
            is_near = stem in self._layers or {stem, stem.removesuffix("attn.")} & self._parents
            return self._has_cache or bool(is_single and is_near)
        if (match := re.fullmatch(OF_A_LAYER, name)) is None:
            return re.fullmatch(_OF_ACTIVATIONS, name) is not None
        if match[1]:  # of stacked experts
            return stem + match[1] in self._quantized
        is_of_plain_layer = is_single and match[2] != "output" and f"{stem}weight" in self._tensors
        return stem in self._layers or is_of_plain_layer


def stem_of(path: str) -> str:
    """The start of a tensor's path, which it shares with the other tensors of its layer."""
    return path[: path.rfind(".") + 1]
