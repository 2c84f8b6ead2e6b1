"""Carries out a recipe with torch's own dtypes and arithmetic, for --verify."""

from __future__ import annotations

import torch

from .._streaming.expanded import Expanded
from .._streaming.recipe import Numbers


class ExpandedByTorch(Expanded):
    def fill(self, first: int, last: int, buffer: memoryview) -> None:
        recipe, columns = self.recipe, self.recipe.matrix[1]
        rows = torch.arange(first, last)
        groups = torch.arange(columns) // recipe.block[1]
        if recipe.groups is not None:
            groups = _read(recipe.groups, torch.tensor([0]))[0].long()
        values, blocks = _read(recipe.values, rows)[:, :columns], recipe.scale_rows(rows)
        if recipe.zeros is not None:
            values = values - _read(recipe.zeros, blocks)[:, groups]
        factor, divisor = torch.tensor([recipe.factor, recipe.divisor], dtype=torch.float32)
        values = values * (_read(recipe.scales, blocks) * factor / divisor)[:, groups]
        if recipe.offset:
            values = values + torch.tensor(recipe.offset, dtype=torch.float32)
        buffer[:] = values.contiguous().view(torch.uint8).reshape(-1).numpy().data


def _read(numbers: Numbers, rows: torch.Tensor) -> torch.Tensor:
    each = numbers.per_element
    stored = torch.div(rows, each if numbers.down else 1, rounding_mode="floor")
    first = int(stored.min())
    data = numbers.stored_rows(first, int(stored.max()) + 1)
    raw = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    elements = raw.view(getattr(torch, numbers.dtype.name)).reshape(-1, numbers.width)
    if numbers.table is None:
        return elements.float()[stored - first]
    elements = elements.long()[stored - first]
    if numbers.down:
        codes = elements >> (rows % each * numbers.bits)[:, None]
    else:
        shifts = torch.arange(each) * numbers.bits
        if numbers.high_first:
            shifts = shifts.flip(0)
        codes = (elements[..., None] >> shifts).flatten(1)
    return torch.tensor(numbers.table, dtype=torch.float32)[codes & (len(numbers.table) - 1)]
