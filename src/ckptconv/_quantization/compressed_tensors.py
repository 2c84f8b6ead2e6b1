"""The layouts of compressed-tensors. Only its config shows that they are not rotated."""

from __future__ import annotations

from .._checkpoint.tensors import Tensor
from .._streaming.recipe import Numbers, Recipe
from .._tables.dtypes import UINT8
from . import float4
from .layer import (
    Candidate,
    Scheme,
    ceil_div,
    need,
    numbers,
    one_number,
    scaled,
    scales_in,
    size_of,
    values_in,
)

METHOD = "compressed-tensors"
_KINDS = ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
_FORMATS = {"mixed-precision", "dense", *(f"{kind}-quantized" for kind in _KINDS)}


def recognise(layer: Candidate) -> Scheme | None:
    is_stored_small = layer.weight.dtype.size == 1 and layer.peek("weight_scale") is not None
    is_ours = layer.name == "weight" and layer.settings.method == METHOD and is_stored_small
    if layer.name != "weight_packed" and not is_ours:
        return None
    scale, zero, overall, shape, groups = (
        layer.take(f"weight_{name}")
        for name in ("scale", "zero_point", "global_scale", "shape", "g_idx")
    )

    def recipe() -> Recipe:
        _check_settings(layer, zero)
        need(scale, "its scale is missing")
        assert scale is not None
        if layer.name == "weight_packed" and layer.weight.dtype.size == 1:
            need(zero is None and groups is None, "its four-bit floats have zero points or groups")
            return _four_bit_floats(layer.weight, scale, overall)
        need(overall is None, "it has an overall scale, but is not NVFP4")
        if layer.name == "weight_packed":
            values, size = _packed(layer, shape)
        else:
            values, size = _plain(layer.weight)
        zeros = _zeros(zero, scale, values) if zero else None
        result = scaled(values, size, scale, layer.settings.blocks, zeros)
        return result._replace(groups=_groups(groups, result))

    return Scheme(METHOD, recipe, output=f"{layer.stem}weight")


def _check_settings(layer: Candidate, zero: Tensor | None) -> None:
    settings = layer.settings
    need(settings.method == METHOD and settings.weight_groups, "its config.json is missing")
    unknown = {str(name) for name in settings.every("format")} - _FORMATS
    need(not unknown, f"its format is {' and '.join(sorted(unknown))}")
    may_be_symmetric = any(group.get("symmetric", True) for group in settings.weight_groups)
    need(zero is not None or may_be_symmetric, "its zero points are missing")


def _plain(weight: Tensor) -> tuple[Numbers, tuple[int, ...]]:
    is_readable = weight.dtype.name == "int8" or weight.dtype.is_float8
    need(is_readable, f"it is stored as {weight.dtype.name}")
    return numbers(weight), weight.shape


def _packed(layer: Candidate, shape: Tensor | None) -> tuple[Numbers, tuple[int, ...]]:
    """The shapes show which of the config's widths this layer has."""
    weight, size = layer.weight, values_in(shape) if shape else ()
    is_valid = weight.dtype.name == "int32" and len(size) == len(weight.shape) == 2
    has_shape = all(type(n) is int and n > 0 for n in size)
    need(is_valid and has_shape, "it is not a packed matrix with a shape")
    stated = (group.get("num_bits") for group in layer.settings.weight_groups)
    widths = {bits for bits in stated if type(bits) is int}
    fitting = [bits for bits in widths if (size[0], ceil_div(size[1] * bits, 32)) == weight.shape]
    need(len(fitting) == 1, "its config does not settle how many bits it has")
    need(fitting[0] in (4, 8), f"it has {fitting[0]} bits, and not 4 or 8")
    half = 2 ** (fitting[0] - 1)
    return numbers(weight, dtype=UINT8, table=tuple(map(float, range(-half, half)))), size


def _zeros(zero: Tensor, scale: Tensor, values: Numbers) -> Numbers:
    if zero.dtype.name != "int32":
        need(size_of(zero) == size_of(scale), "its zero points do not fit its scales")
        return numbers(zero, scales_in(scale).width)
    rows = ceil_div(scale.shape[0] * values.bits, 32) if len(scale.shape) == 2 else None
    fits = values.table and zero.shape == (rows, *scale.shape[1:])
    need(fits, "its zero points do not fit its scales")
    return numbers(zero, table=values.table, down=True)


def _groups(groups: Tensor | None, recipe: Recipe) -> Numbers | None:
    if groups is None:
        return None
    fits = groups.shape == recipe.matrix[1:] and groups.dtype.kind == "int"
    need(fits, "its groups do not fit it")
    return None if -1 in values_in(groups) else numbers(groups)  # -1 means that they are in order


def _four_bit_floats(weight: Tensor, scale: Tensor, overall: Tensor | None) -> Recipe:
    """NVFP4's overall scale divides here."""
    values, (rows, width) = float4.codes(weight), weight.shape[:2]
    shape, group = (rows, 2 * width), 16 if overall else 32
    need(scale.shape == (rows, 2 * width / group), "its scale does not fit its shape")
    if overall is None:
        return Recipe(shape, shape, values, scales_in(scale), (1, group))
    scales = float4.float8_scales(scale)
    return Recipe(shape, shape, values, scales, (1, group), divisor=one_number(overall))
