"""Four-bit floats, two to a byte: NVFP4 of ModelOpt and ComfyUI, and gpt-oss's MXFP4."""

from __future__ import annotations

import math

from .._checkpoint.tensors import Tensor
from .._streaming.joined import in_order
from .._streaming.recipe import Numbers, Recipe
from .._streaming.sections import row_major
from .._tables.dtypes import UINT8
from . import comfy
from .layer import (
    E4M3,
    FLOAT4_VALUES,
    POWERS_OF_TWO,
    Candidate,
    Scheme,
    ceil_div,
    need,
    numbers,
    one_number,
    size_of,
)

_LARGEST_SLAB = 16 << 20


def codes(weight: Tensor, high_first: bool = False) -> Numbers:
    is_matrix = weight.dtype.size == 1 and len(weight.shape) == 2 and size_of(weight)
    need(is_matrix, "it is not a matrix of bytes")
    return numbers(weight, dtype=UINT8, table=FLOAT4_VALUES, high_first=high_first)


def float8_scales(scale: Tensor) -> Numbers:
    need(scale.dtype in (E4M3, UINT8), "its scales are not float8")
    return numbers(scale, dtype=E4M3)


def recognise_nvfp4(layer: Candidate) -> Scheme | None:
    """ModelOpt and ComfyUI share keys, and may share shapes, but order the data differently."""
    is_bytes = layer.weight.dtype.size == 1 and not layer.weight.dtype.is_float8
    if layer.name != "weight" or not is_bytes or layer.peek("weight_scale_2") is None:
        return None
    scale, overall = layer.take("weight_scale"), layer.take("weight_scale_2")

    def recipe() -> Recipe:
        need(scale, "its scale is missing")
        assert scale is not None and overall is not None
        marked, algorithm = comfy.marker(layer).get("format"), layer.settings.algorithm
        need(
            not layer.settings.has_config_in_metadata and not (marked and algorithm),
            "ModelOpt exported it for another loader, and may have reordered its scales",
        )
        if marked is not None:
            need(marked == "nvfp4", f"ComfyUI's format {marked} is not supported")
            return _comfy(layer, scale)._replace(factor=one_number(overall))
        need(algorithm, "neither a config nor a marker says whether it is ModelOpt's or ComfyUI's")
        need("NVFP4" in algorithm or "MIXED" in algorithm, f"its config says {algorithm}")
        values, (rows, width) = codes(layer.weight), layer.weight.shape[:2]
        need(scale.shape == (rows, width / 8), "its scale does not fit its shape")
        shape, scales = (rows, 2 * width), float8_scales(scale)
        return Recipe(shape, shape, values, scales, (1, 16), factor=one_number(overall))

    return Scheme("NVFP4", recipe)


def _comfy(layer: Candidate, scale: Tensor) -> Recipe:
    """ComfyUI lays scales in tiles of 128 rows by 4, and pads weights to multiples of 16."""
    values, (rows, width) = codes(layer.weight, high_first=True), layer.weight.shape[:2]
    down, across = ceil_div(rows, 128), ceil_div(width, 32)
    fits = width % 8 == 0 and size_of(scale) == down * across * 512
    need(fits, "its scale does not fit its shape")
    stored = float8_scales(scale)
    tiles = scale.view._replace(
        blob=stored.blob,
        offset=0,
        shape=(down, 4, 32, across, 4),
        stride=(across * 512, 4, 16, 512, 1),
    )
    scales = stored._replace(blob=in_order(tiles, slab=across * 512), width=across * 4)
    bias = layer.peek("bias")
    if bias and len(bias.shape) == 1 and 0 <= rows - bias.shape[0] < 16:
        rows = bias.shape[0]  # a bias is not padded, so it shows the true height
    shape = rows, 2 * width
    return Recipe(shape, shape, values, scales, (1, 16))


def recognise_mxfp4(layer: Candidate) -> Scheme | None:
    """Transformers calls the codes X_blocks, and holds X transposed. OpenAI calls them X.blocks."""
    blocks, name = layer.weight, layer.name
    if not name.endswith("blocks") or blocks.dtype is not UINT8 or blocks.shape[-1:] != (16,):
        return None
    scale = layer.take(name.removesuffix("blocks") + "scales")
    if scale is None and not any(word in layer.path for word in ("weight", "proj")):
        return None

    def recipe() -> Recipe:
        need(scale, "its scales are missing")
        assert scale is not None
        fits = len(blocks.shape) > 2 and scale.shape == blocks.shape[:-1] and size_of(blocks)
        need(fits and scale.dtype.size == 1, "its scale does not fit its shape")
        *stack, rows, groups = scale.shape
        values = numbers(blocks, groups * 16, UINT8, FLOAT4_VALUES)
        scales = numbers(scale, groups, UINT8, POWERS_OF_TWO)
        if name == "blocks":
            return Recipe((*stack, rows, groups * 32), (rows, groups * 32), values, scales, (1, 32))
        need(len(stack) == 1, "it is not a stack of experts")
        values, scales = (_transposed(each, blocks, stack[0], rows) for each in (values, scales))
        matrix = groups * 32, rows
        return Recipe((*stack, *matrix), matrix, values._replace(down=True), scales, (32, 1))

    return Scheme("MXFP4", recipe, output=layer.path.removesuffix("blocks")[:-1])


def _transposed(stored: Numbers, like: Tensor, stack: int, rows: int) -> Numbers:
    shape = stack, stored.width, rows
    first, second, third = row_major((stack, rows, stored.width))
    stride = first, third, second
    view = like.view._replace(blob=stored.blob, offset=0, shape=shape, stride=stride)
    slab = min(math.prod(shape[1:]), _LARGEST_SLAB)
    return stored._replace(blob=in_order(view, slab=slab), width=rows)
