"""An expression of the program, with all that a rehearsal saw there."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..findings.clues import Clue, Operand, Seen
from .devices import device_at
from .flags import may_stay_on_the_cpu
from .program import Program
from .source import Source


@dataclass
class Site:
    program: Program
    file: Source
    node: Any
    clues: list[Clue] = field(default_factory=list)

    def details(self, seen: Seen) -> set[str]:
        return {clue.detail for clue in self.clues if clue.seen is seen}

    def operands(self, seen: Seen) -> dict[Any, Operand]:
        """By their nodes, as they were the first time."""
        first = next((clue.operands for clue in self.clues if clue.seen is seen), ())
        return {self.file.by_span[each.span]: each for each in first}

    def on(self, device: str, seen: Seen) -> dict[Any, Operand]:
        return {node: each for node, each in self.operands(seen).items() if device in each.devices}

    @cached_property
    def devices(self) -> list[str]:
        """Expressions for the device that hold here under any flags, the best first."""
        seen = [text for clue in self.clues for text in clue.devices]
        of_modules = [text for text in seen if text.startswith("next(")]
        gpu = (
            []
            if may_stay_on_the_cpu(self.program)
            else [device_at(self.file, self.node, self.program)]
        )
        return [*(text for text in seen if text not in of_modules), *gpu, *of_modules]


def sites_of(program: Program, clues: Iterable[Clue]) -> list[Site]:
    """`clues` are from a rehearsal of just that text."""
    found: dict[Any, Site] = {}
    for clue in clues:
        file = program.files.get(os.path.realpath(clue.file))
        if file is not None and (node := file.by_span.get(clue.span)) is not None:
            found.setdefault(node, Site(program, file, node)).clues.append(clue)
    return list(found.values())
