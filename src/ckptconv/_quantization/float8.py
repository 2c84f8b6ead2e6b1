"""Scaled float8, as ComfyUI, Transformers, FBGEMM, Mistral, ModelOpt and TensorRT-LLM save it."""

from __future__ import annotations

import re

from .._checkpoint.tensors import Tensor
from .._streaming.recipe import Recipe
from .._tables.dtypes import BY_NAME, DType
from . import comfy
from .layer import E4M3, Candidate, Scheme, need, numbers, scaled

NAME = "scaled float8"
_SCALES = (
    "weight_scale_inv",
    "weight_scale",
    "scale_weight",
    "qscale_weight",
    "weights_scaling_factor",
)


def recognise(layer: Candidate) -> Scheme | None:
    """Despite its name, a `weight_scale_inv` multiplies too."""
    weight, is_float8 = layer.weight, layer.weight.dtype.is_float8
    names = _scale_names(layer)
    is_marked = layer.name == "weight" and comfy.is_marked(layer)
    is_float_weight = weight.dtype.kind == "float" and layer.name == "weight"
    is_unreduced = is_float_weight and comfy.has_old_marker(layer)
    is_weight = layer.settings.says_quantized or re.search(r"weight|proj|^w\d*$", layer.name)
    is_bytes = weight.dtype.name in ("int8", "uint8") and len(weight.shape) > 1 and is_weight
    has_scale = (is_unreduced and layer.peek("scale_weight")) or (is_bytes and layer.peek(*names))
    if not (is_float8 or is_marked or has_scale):
        return None
    scale = layer.take(*names)
    if scale is None and not is_marked:
        return None
    takes_bytes = scale is not None and layer.taken[-1].endswith(("_inv", ".scale"))

    def recipe() -> Recipe:
        values = numbers(weight, dtype=_stored_dtype(layer))
        need(scale, "its scale is missing")
        assert scale is not None
        need(scale.dtype.kind == "float" or takes_bytes, "nothing says how its scales are laid out")
        need(
            layer.name == "weight" or scale.dtype is not weight.dtype,
            "what is named as its scale is float8 too, and may be a learned one",
        )
        grid = scale if takes_bytes else _oriented(layer, scale)
        return scaled(values, weight.shape, grid, layer.settings.blocks)

    is_known = is_float8 or is_marked or is_unreduced or "FP8" in layer.settings.algorithm
    return Scheme(NAME if is_known else "scaled bytes", recipe)


def _scale_names(layer: Candidate) -> tuple[str, ...]:
    """A bare `scale` is often learned, so it counts only beside float8."""
    if layer.name != "weight":  # stacked experts
        return f"{layer.name}_scale_inv", f"{layer.name}_scale"
    return (*_SCALES, "scale") if layer.weight.dtype.is_float8 else _SCALES


def _oriented(layer: Candidate, scale: Tensor) -> Tensor:
    """FBGEMM's experts have a scale for each column, though those of down_proj stand upright."""
    shape = layer.weight.shape
    if layer.name == "weight" or len(shape) != 3 or scale.shape != (shape[0], shape[2], 1):
        return scale
    need(layer.settings.method == "fbgemm_fp8", "its scales may be for its rows or its columns")
    first, second, third = scale.stride
    return Tensor(scale.storage, scale.offset, (shape[0], 1, shape[2]), (first, third, second))


def _stored_dtype(layer: Candidate) -> DType:
    """Bytes may be integers or float8's bits, and only a marker or a config can tell."""
    dtype, marked = layer.weight.dtype, comfy.marker(layer).get("format")
    if marked is not None and not (marked == "fp8" and dtype.is_float8):  # ModelOpt's word
        is_supported = marked in ("float8_e4m3fn", "float8_e5m2")
        need(is_supported, f"ComfyUI's format {marked} is not supported")
        agrees = dtype.name in (marked, "uint8", "int8")
        need(agrees, "its dtype is not the one that its marker gives")
        return BY_NAME[marked]
    if dtype.kind == "float":
        return dtype
    need(layer.settings.algorithm == "FP8", "nothing says what its bytes mean")
    return E4M3
