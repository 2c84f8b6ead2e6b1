"""bitsandbytes' NF4, FP4 and int8."""

from __future__ import annotations

import math
from typing import Any

from .._checkpoint.tensors import Tensor
from .._streaming.expanded import Expanded
from .._streaming.recipe import Numbers, Recipe
from .._tables.dtypes import FLOAT32, UINT8
from .layer import Candidate, Scheme, ceil_div, json_in, need, numbers, scaled, size_of, values_in

_WITH_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder")
_WITH_LINEAR = ("gpt_bigcode", "gpt_neo", "starcoder2", "qwen", "exaone", "exaone4")
_COMPANIONS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_LARGEST_BLOCK = 1 << 20


def recognise_4_bits(layer: Candidate) -> Scheme | None:
    """The weight is bytes, whatever dtype it claims."""
    kinds = [k for k in ("nf4", "fp4") if layer.peek(f"{layer.name}.quant_state.bitsandbytes__{k}")]
    if not kinds:
        return None
    state = layer.take(f"{layer.name}.quant_state.bitsandbytes__{kinds[0]}")
    absmax, table, nested, nested_table = (layer.take(f"{layer.name}.{n}") for n in _COMPANIONS)

    def recipe() -> Recipe:
        need(absmax and table, "its scales or its table are missing")
        assert state is not None and absmax is not None and table is not None
        said = json_in(state)
        shape, width = _shape_and_block_size(said)
        count = math.prod(shape)
        rows = ceil_div(count, width)
        weight_fits = size_of(layer.weight) * layer.weight.dtype.size == ceil_div(count, 2)
        rest_fit = size_of(absmax) == rows and size_of(table) == 16
        need(weight_fits and rest_fit, "its tensors do not fit its description")
        values = numbers(layer.weight, width // 2, UINT8, values_in(table), high_first=True)
        if nested is None and nested_table is None and absmax.dtype.kind == "float":
            scales = numbers(absmax, 1)
        else:
            scales = _nested_scales(absmax, nested, nested_table, said)
        transposed = _was_conv1d(layer)
        return Recipe(shape, (rows, width), values, scales, (1, width), transposed=transposed)

    return Scheme(f"bitsandbytes {kinds[0].upper()}", recipe, runs_with="bitsandbytes")


def _shape_and_block_size(said: dict[str, Any]) -> tuple[tuple[int, ...], int]:
    shape, width = said.get("shape", ()), said.get("blocksize", 0)
    has_shape = isinstance(shape, list) and 0 < len(shape) < 9 and all(map(_is_size, shape))
    need(has_shape, "its description has no shape")
    need(_is_block_size(width) and width % 2 == 0, "its description has no block size")
    return tuple(shape), width


def _was_conv1d(layer: Candidate) -> bool:
    """Transformers quantizes GPT-2's Conv1D as a Linear, whose weight lies the other way."""
    if not layer.stem.endswith(("c_attn.", "q_attn.", "c_proj.", "c_fc.")):
        return False
    kinds = layer.settings.model_types
    need(kinds, "only the model's config.json shows whether it is transposed")
    need(
        not kinds.isdisjoint(_WITH_CONV1D + _WITH_LINEAR),
        "ckptconv does not know whether this type of model holds it transposed",
    )
    return not kinds.isdisjoint(_WITH_CONV1D)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _is_block_size(value: Any) -> bool:
    return _is_size(value) and value <= _LARGEST_BLOCK


def _nested_scales(
    absmax: Tensor, scale: Tensor | None, table: Tensor | None, said: dict[str, Any]
) -> Numbers:
    """With double quantization, the scales have a recipe of their own."""
    width, offset = said.get("nested_blocksize", 0), said.get("nested_offset")
    is_whole = scale and table and _is_block_size(width) and type(offset) is float
    need(is_whole, "its scales are quantized too, but not all of that is here")
    assert scale is not None and table is not None and offset is not None
    rows = ceil_div(size_of(absmax), width)
    fits = absmax.dtype is UINT8 and size_of(scale) == rows and size_of(table) == 256
    need(fits, "its scales do not fit their description")
    values, scales = numbers(absmax, width, UINT8, values_in(table)), numbers(scale, 1)
    recipe = Recipe(absmax.shape, (rows, width), values, scales, (1, width), offset=offset)
    return Numbers(Expanded(recipe).blob(), FLOAT32, 1)


def recognise_int8(layer: Candidate) -> Scheme | None:
    weight = layer.weight
    is_int8_weight = layer.name == "weight" and weight.dtype.name == "int8"
    if not is_int8_weight or layer.peek("SCB", "weight_format") is None:
        return None
    scale, order = layer.take("SCB"), layer.take("weight_format")

    def recipe() -> Recipe:
        fits = scale and len(weight.shape) == 2 and scale.shape == weight.shape[:1]
        need(fits, "it has no scale for each row")
        need(order is None or values_in(order) == (0,), "its rows are tiled for an old GPU")
        assert scale is not None
        by_rows = scaled(numbers(weight), weight.shape, scale, ())
        return by_rows._replace(divisor=127.0, transposed=_was_conv1d(layer))

    return Scheme("bitsandbytes int8", recipe, runs_with="bitsandbytes")
