"""Reports the floats in TorchScript code that a narrower dtype cannot hold.

A trace keeps `torch.finfo(x.dtype).min` as float64's. Such a number may meet a tensor or only other
numbers, so it is never rewritten.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator

from ..._tables.dtypes import FLOAT64, RANGES
from ..._tables.findings import WARNING
from ..conversion import Conversion

# The printer gives a small float an exponent. Strings are matched only to pass over them.
_EXTREME = re.compile(r'"[^"\n]*"?|(?<![\w.])(\d+(?:\.\d*)?e[+-]?\d+|\d{5,}\.\d*)')


def floats_in(conversion: Conversion, member: str, code: str) -> Iterator[tuple[str, float]]:
    """The very large and very small floats in the code, each with its member and line."""
    line, counted = 1, 0
    for match in _EXTREME.finditer(code):
        conversion.budget.spend(steps=50 if match[1] else 4)
        if match[1]:
            conversion.budget.spend(text=len(member))
            line, counted = line + code.count("\n", counted, match.start()), match.start()
            yield f"{member}:{line}", float(match[1])


def check_range(
    conversion: Conversion, numbers: Iterable[tuple[str, float]], narrowed: bool
) -> None:
    """Where nothing was `narrowed`, the model may have run with these numbers all along."""
    dtype = conversion.options.wanted_dtype or conversion.target.casts.get(FLOAT64)
    if dtype is None:
        return
    smallest, largest = RANGES[dtype]
    for where, value in dict.fromkeys(numbers):
        too_large = largest < abs(value) < math.inf
        if too_large or 0 < abs(value) <= smallest / 2:
            effect = "fail or give inf" if too_large else "take it as zero"
            conversion.find(
                "script-range",
                where,
                f"{abs(value):.3g} does not fit {dtype.name}. An operator may {effect}.",
                severity=None if narrowed else WARNING,
                dtype=dtype.name,
            )
