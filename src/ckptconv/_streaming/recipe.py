"""How quantized numbers become plain ones. Every scheme is said in these terms."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .._tables.dtypes import FLOAT32, DType
from .blobs import Blob
from .joined import checksum_of


class Numbers(NamedTuple):
    """A row-major matrix, as it is stored. Its last row may be short."""

    blob: Blob
    dtype: DType
    width: int  # stored elements in a row
    table: tuple[float, ...] | None = None  # what each code means, if the elements hold codes
    high_first: bool = False  # where a byte holds two codes
    down: bool = False  # whether an element's codes are for successive rows, and not columns

    @property
    def bits(self) -> int:
        return 8 * self.dtype.size if self.table is None else int(math.log2(len(self.table)))

    @property
    def per_element(self) -> int:
        return 8 * self.dtype.size // self.bits

    def stored_rows(self, first: int, last: int) -> bytes:
        size = self.width * self.dtype.size
        return self.blob.read(first * size, (last - first) * size).ljust(
            (last - first) * size, b"\0"
        )


class Recipe(NamedTuple):
    """(value - zero) * (scale * factor / divisor) + offset, for a stack of matrices, in float32."""

    shape: tuple[int, ...]  # of the result, which is the matrices' elements in order
    matrix: tuple[int, int]  # rows and columns
    values: Numbers
    scales: Numbers
    block: tuple[int, int]  # the rows and columns that share a scale. Edge blocks are short
    zeros: Numbers | None = None  # one for each scale
    factor: float = 1.0
    divisor: float = 1.0
    offset: float = 0.0
    groups: Numbers | None = None  # each column's block, where those are not in order
    same_scales: bool = False  # for every matrix of the stack
    transposed: bool = False  # whether the weight is a transposed view of the result

    def scale_rows(self, rows: Any) -> Any:
        """For an array of row numbers, counted through the stack."""
        height = self.matrix[0]
        above = 0 if self.same_scales else rows // height * -(-height // self.block[0])
        return above + rows % height // self.block[0]


class Expanded:
    """The result of a recipe as a source of float32 bytes."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def blob(self) -> Blob:
        recipe, size = self.recipe, math.prod(self.recipe.shape) * FLOAT32.size
        stored = [n.blob for n in (recipe.values, recipe.scales, recipe.zeros, recipe.groups) if n]
        checked = [blob for blob in stored if blob.checksum is not None]
        return Blob(self, 0, size, checksum_of(self, size, lambda: checked) if checked else None)

    def fill(self, first: int, last: int, buffer: memoryview) -> None:
        """With these rows."""
        from .expand import expand

        expand(self.recipe, first, last, buffer)

    def read(self, offset: int, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        self.read_into(offset, buffer)
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        row = self.recipe.matrix[1] * FLOAT32.size
        while buffer:
            first, skipped = divmod(offset, row)
            size = 0 if skipped else len(buffer) - len(buffer) % row
            if size:
                self.fill(first, first + size // row, buffer[:size])
            else:  # a part of one row
                size, whole = min(row - skipped, len(buffer)), memoryview(bytearray(row))
                self.fill(first, first + 1, whole)
                buffer[:size] = whole[skipped : skipped + size]
            offset, buffer = offset + size, buffer[size:]
