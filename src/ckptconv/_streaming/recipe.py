"""How quantized numbers become plain ones. Every scheme is said in these terms."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .._tables.dtypes import DType
from .blobs import Blob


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
        wanted = (last - first) * size
        return self.blob.read(first * size, wanted).ljust(wanted, b"\0")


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
        """The row of scales for each of an array of rows, which are counted through the stack."""
        height = self.matrix[0]
        above = 0 if self.same_scales else rows // height * -(-height // self.block[0])
        return above + rows % height // self.block[0]
