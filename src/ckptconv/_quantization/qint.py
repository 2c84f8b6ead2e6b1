"""torch's own quantized tensors, which carry their scales with them."""

from __future__ import annotations

import math
import struct

from .._checkpoint.structure import tensor_in
from .._checkpoint.tensors import Tensor
from .._pickles.nodes import Node
from .._streaming.blobs import Blob
from .._streaming.recipe import Numbers, Recipe
from .._tables.dtypes import BY_NAME, FLOAT64
from .layer import ROW, ceil_div, need, numbers, size_of

_STORED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def recipe_for(tensor: Tensor) -> Recipe:
    need(tensor.dtype.name in _STORED, f"{tensor.dtype.name} is packed")
    need(len(tensor.quantizer or ()) in (3, 4), "it has no scale")
    stored, shape = BY_NAME[_STORED[tensor.dtype.name]], tensor.shape
    scale, zero, *along = tensor.quantizer[1:]
    if not along:
        matrix = ceil_div(size_of(tensor), ROW), ROW
        values = numbers(tensor, ROW, stored)
        return Recipe(shape, matrix, values, _column([scale], 1), matrix, _column([zero], 1))
    axis = along[0]
    need(type(axis) is int and 0 <= axis < len(shape), "its scales lie along no dimension")
    rows, columns = shape[axis], math.prod(shape[axis + 1 :])
    values = numbers(tensor, columns, stored)
    scales, zeros = _column(scale, rows), _column(zero, rows)
    return Recipe(shape, (rows, columns), values, scales, (1, columns), zeros, same_scales=True)


def _column(node: Node, length: int) -> Numbers:
    """Scales or zero points, from a tensor or from the list that old versions saved."""
    if type(tensor := tensor_in(node)) is Tensor:
        need(size_of(tensor) == length, "its scales do not fit its shape")
        return numbers(tensor, 1)
    is_valid = type(node) is list and len(node) == length
    need(is_valid and all(map(_is_number, node)), "its scales are not numbers")
    return Numbers(Blob.of(struct.pack(f"<{length}d", *node)), FLOAT64, 1)


def _is_number(node: Node) -> bool:
    return type(node) is float or (type(node) is int and abs(node) < 1 << 62)
