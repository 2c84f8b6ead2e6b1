"""Edits for a number of GPUs, and for what lies behind a flag that now holds on a Mac."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..findings.clues import last_name
from . import branches, notes, spellings, splices
from .flags import Flags, names_tested, needs_cuda
from .helpers import HAS_CUDA
from .program import Program
from .source import Edit, Source


def at_least_one(file: Source, node: Any, program: Program, flags: Flags) -> Edit | None:
    """A number of GPUs that is calculated with, or that turns the GPU on, must not be 0."""
    if file.called(file.parents[node]) == "max":
        return None
    names = set(spellings.names_given(file, node, program)) - {""}
    uses = [(file, node), *((f, n) for f, n in program.nodes() if last_name(n) in names)]
    is_factor = any(
        isinstance(getattr(f.parents[n], "op", None), ast.Mult | ast.Div | ast.FloorDiv)
        for f, n in uses
    )
    test = file.parents[node]
    branch = file.parents[test] if isinstance(test, ast.Compare) else None
    is_asked_for = (  # as in `if device_count() > n: return f"cuda:{n}"`
        isinstance(branch, ast.If | ast.IfExp)
        and not isinstance(test.comparators[0], ast.Constant)
        and branches.places_tensors(file, branch, program)
    )
    if not is_factor and not is_asked_for and not names & flags.placing - flags.settled:
        return None
    return Edit(notes.GUARD, node, splices.wrapping(file, node, "max(", ", 1)"))


def kept_for_cuda(file: Source, program: Program, flags: Flags) -> Iterator[Edit]:
    """Once a flag holds on a Mac too, what it kept for NVIDIA needs a guard of its own."""
    for node in file.nodes:
        if isinstance(node, ast.For) and needs_cuda(file, node.body):
            if any(flags.include(last_name(each)) for each in getattr(node.iter, "args", ())):
                guard = splices.otherwise(file, node.iter, f"if {HAS_CUDA} else ()")
                yield Edit(notes.CUDA_CALL, node.iter, guard)
        elif isinstance(node, ast.If) and any(map(flags.include, names_tested(node.test))):
            is_for_cuda = needs_cuda(file, node.body) or _loads_with_its_tags(file, node)
            is_plain = not re.search(r"\b(not|or|if|is_available)\b|==|<", ast.unparse(node.test))
            if is_for_cuda and is_plain and not branches.places_tensors(file, node, program):
                guard = splices.wrapping(file, node.test, "", f" and {HAS_CUDA}")
                yield Edit(notes.CUDA_CALL, node.test, guard)


def _loads_with_its_tags(file: Source, branch: ast.If) -> bool:
    """Where the other arm has a map_location."""
    yes, no = (" ".join(map(ast.unparse, arm)) for arm in (branch.body, branch.orelse))
    return f"{file.torch}.load(" in yes and "map_location" in no and "map_location" not in yes
