"""A quantized weight as a source of plain bytes, which are worked out as they are read."""

from __future__ import annotations

import math

from .._tables.dtypes import FLOAT32
from .blobs import Blob
from .joined import checksum_of
from .recipe import Recipe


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
        """Write the rows from `first` up to `last` into the buffer."""
        from .expand import expand  # it needs numpy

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
