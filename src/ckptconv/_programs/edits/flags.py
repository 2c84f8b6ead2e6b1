"""The program's own variables that say whether to use the GPU, and what lies behind them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..findings.clues import last_name
from . import branches, spellings, tensor_types
from .cuda_calls import stays_for_cuda
from .program import Program
from .scopes import targets
from .source import Source

LIKELY = re.compile("cuda|gpu", re.IGNORECASE)
_NVIDIAS = re.compile(r"\b(cupy|apex|triton|pycuda|numba|xformers|flash_attn|pynvml|\w+_cuda)\b")
_OPTION = re.compile(r"--[\w-]*(cuda|gpu|cpu|device)[\w-]*")
_BRANCHES = ast.If | ast.IfExp


class Flags(NamedTuple):
    """The names that the program's tests read."""

    placing: set[str]  # of tests that decide where tensors go
    settled: set[str]  # of choices that include MPS already, or that cannot
    handed_on: set[str]  # those that are read outside a test too

    def include(self, name: str) -> bool:
        """A flag that is handed on often changes its name, so a likely one counts too."""
        is_likely = bool(self.placing and LIKELY.search(name)) and "pin" not in name
        is_placing = name in self.placing or (is_likely and name in self.handed_on)
        return is_placing and name not in self.settled


def flags_of(program: Program) -> Flags:
    flags = Flags(set(), set(), set())
    for file, node in program.nodes():
        if isinstance(node, _BRANCHES):
            if branches.knows_of_mps(file, node) or cannot_leave_cuda(file, node, program):
                flags.settled.update(names_tested(node.test))
            elif branches.places_tensors(file, node, program):
                flags.placing.update(names_tested(node.test))
        elif _is_handed_on(file, node):
            flags.handed_on.add(last_name(node))
    for file, node in program.nodes():  # as in `n_used = n_gpus`
        if isinstance(node, ast.Name) and flags.placing & set(map(last_name, targets(file, node))):
            flags.placing.add(node.id)
    return flags


def _is_handed_on(file: Source, node: Any) -> bool:
    if not LIKELY.search(last_name(node)) or isinstance(getattr(node, "ctx", None), ast.Store):
        return False
    return not any(getattr(file.parents.get(n), "test", None) is n for n in file.around(node))


def names_tested(test: Any) -> Iterator[str]:
    match test:
        case ast.BoolOp(_, values):
            yield from (name for value in values for name in names_tested(value))
        case ast.UnaryOp(_, inner) | ast.Compare(inner):
            yield from names_tested(inner)
        case _ if last_name(test) not in ("", "is_available", "is_cuda"):
            yield last_name(test)


def needs_cuda(file: Source, steps: list[Any]) -> bool:
    """Whether they hold something of NVIDIA's that no edit makes portable."""
    for node in (node for step in steps for node in ast.walk(step)):
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if stays_for_cuda(file, node) or (is_import and _NVIDIAS.search(ast.unparse(node))):
            return True
    return False


def cannot_leave_cuda(file: Source, branch: ast.If | ast.IfExp, program: Program) -> bool:
    """Whether it decides where tensors go, but a Mac would fail in its arm for the GPU."""
    yes, no = branches.arms(file, branch).values()
    steps = yes + no if branch.orelse else yes
    nodes = (node for step in steps for node in ast.walk(step))
    if any(tensor_types.is_left(file, node, program) for node in nodes):
        return True
    return needs_cuda(file, steps) and branches.places_tensors(file, branch, program)


def may_stay_on_the_cpu(program: Program) -> bool:
    """Whether a flag or a setting can keep it there, on a machine with a GPU."""
    for file, node in program.nodes():
        if _OPTION.fullmatch(spellings.text_in(node)):
            return True
        is_choice = isinstance(node, _BRANCHES) and any(map(LIKELY.search, names_tested(node.test)))
        if is_choice and branches.places_tensors(file, node, program):
            return True
    return False
