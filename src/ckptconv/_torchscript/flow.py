"""Where values may come from, by name alone: it may see a flow that is not there.

Each step counts the containers that it enters and leaves. That tells the 7 of `x.to(dtypes[0])`,
which is a dtype, from the 7 of `x.view(shape)`, which is a size.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import TypeAlias

# A literal, variable, attribute, parameter or result, and how many containers deep to look in it.
Spot: TypeAlias = tuple[Hashable, int]

DEEPEST = 4


class Flow:
    def __init__(self) -> None:
        self._sources: dict[Hashable, list[Spot]] = {}

    def add(self, into: Spot, sources: Iterable[Spot]) -> None:
        place, depth = into
        self._sources.setdefault(place, []).extend((p, d - depth) for p, d in sources)

    def sources(self, start: Iterable[Spot]) -> Iterator[Spot]:
        """Everything that may end up in `start`."""
        return _reach(self._sources, start)

    def uses(self, start: Iterable[Spot]) -> Iterator[Spot]:
        """Everywhere that `start` may end up."""
        edges: dict[Hashable, list[Spot]] = {}
        for place, sources in self._sources.items():
            for source, step in sources:
                edges.setdefault(source, []).append((place, -step))
        return _reach(edges, start)


def _reach(edges: dict[Hashable, list[Spot]], start: Iterable[Spot]) -> Iterator[Spot]:
    stack, seen = list(start), set()
    while stack:
        place, depth = stack.pop()
        spot = place, min(depth, DEEPEST)
        if depth >= 0 and spot not in seen:
            seen.add(spot)
            yield spot
            stack += ((other, spot[1] + step) for other, step in edges.get(place, ()))
