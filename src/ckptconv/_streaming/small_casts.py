"""float64 to float32 without numpy, for files so small that importing it would take longer."""

from __future__ import annotations

import itertools
import math
import operator
import sys
from array import array
from collections.abc import Sequence

from .sections import NOTICEABLE, Stats

_MOST_BYTES = 1_250_000
_spent: list[int] = []  # the sizes so far, as a batch of small files is better off with numpy


def is_worth_trying(size: int) -> bool:
    """`size` is that of all the data that one output casts."""
    if "numpy" in sys.modules or sys.byteorder != "little" or not size:
        return False
    _spent.append(size)
    return sum(_spent) <= _MOST_BYTES


def cast(raw: bytes | memoryview, starts: Sequence[int]) -> tuple[memoryview, list[Stats]] | None:
    """Like `Caster.cast`, or None if any value suffers more than a small rounding error."""
    exact = memoryview(raw).cast("d").tolist()
    out = array("f", exact)
    errors = list(map(operator.sub, out, exact))
    if not math.isfinite(sum(errors)):
        return None
    absolute, relative = [], []
    for start, end in itertools.pairwise([*starts, len(exact)]):
        own, values = errors[start:end], exact[start:end]
        if not all(values):
            own, values = list(itertools.compress(own, values)), list(filter(None, values))
        absolute.append(_peak(own))
        relative.append(_peak(list(map(operator.truediv, own, values))))
    if max(absolute) >= NOTICEABLE or max(relative) >= 1:
        return None
    return memoryview(out).cast("B"), list(map(Stats, absolute, relative))


def _peak(values: list[float]) -> float:
    return abs(max(max(values), -min(values))) if values else 0.0
