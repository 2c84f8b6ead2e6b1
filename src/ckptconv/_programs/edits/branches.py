"""Which code runs only with CUDA, and which tests decide where tensors go."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..findings.clues import last_name
from . import spellings
from .program import Program
from .scopes import assigned, bindings
from .source import Source

_LEAVES = (ast.Return, ast.Raise, ast.Continue, ast.Break)


def arms(file: Source, branch: ast.If | ast.IfExp) -> dict[bool, list[Any]]:
    """What runs for each answer. After an `if` that leaves, the rest of its block is its else."""
    if isinstance(branch, ast.IfExp):
        return {True: [branch.body], False: [branch.orelse]}
    block = file.block(branch)
    rest = block[block.index(branch) + 1 :] if leaves(branch.body[-1]) else []
    return {True: branch.body, False: branch.orelse or rest}


def leaves(statement: Any) -> bool:
    is_exit = last_name(getattr(statement, "value", statement)) in ("exit", "quit")
    return isinstance(statement, _LEAVES) or is_exit


def tests_passed(file: Source, node: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each test on the way to that node: its branch, itself and its answer."""
    for inner in file.around(node):
        outer = file.parents.get(inner)
        if isinstance(outer, ast.BoolOp) and inner in outer.values:
            earlier = outer.values[: outer.values.index(inner)]
            yield from ((outer, test, isinstance(outer.op, ast.And)) for test in earlier)
        siblings = file.block(inner) if isinstance(inner, ast.stmt) else []
        for branch in (outer, *siblings):
            if isinstance(branch, ast.If | ast.IfExp):
                taken = (answer for answer, arm in arms(file, branch).items() if inner in arm)
                yield from ((branch, branch.test, answer) for answer in taken)


def is_only_for_cuda(file: Source, node: Any) -> bool:
    """Whether a Mac cannot reach it, or could only under `run`."""
    return any(
        _means_cuda(file, test, answer)
        or _has_arm_for_mps(file, branch, answer)
        or _starts_a_group(file, branch, answer)
        for branch, test, answer in tests_passed(file, node)
    )


def _means_cuda(file: Source, test: Any, answer: bool, follows_names: bool = True) -> bool:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _means_cuda(file, operand, not answer, follows_names)
        case ast.BoolOp(op, values):
            enough = any if isinstance(op, ast.And) == answer else all
            return enough(_means_cuda(file, value, answer, follows_names) for value in values)
        case ast.Name(name) if follows_names:
            values = [assigned(file, each) for each in bindings(file, name, test)]
            return bool(values) and all(_means_cuda(file, v, answer, False) for v in values)
        case ast.Compare(left, [ast.Gt()]) if file.called(left) == "torch.cuda.device_count":
            return answer
    if file.called(test) == "torch.cuda.device_count":
        return answer
    return spellings.answer_with_cuda(file, test) == answer


def _has_arm_for_mps(file: Source, branch: Any, answer: bool) -> bool:
    """As in `if use_cuda: ... elif use_mps: ...`, where the author has seen to both."""
    if isinstance(branch, ast.BoolOp) or not answer:
        return False
    is_about_cuda = re.search("cuda", ast.unparse(branch.test), re.IGNORECASE)
    return bool(is_about_cuda) and any(
        map(spellings.mentions_mps, _choosing(arms(file, branch)[False]))
    )


def _choosing(arm: list[Any]) -> list[Any]:
    """The steps in which it may pick a device."""
    return arm[:1] + [step for step in arm[1:4] if isinstance(step, ast.Assign)]


def _starts_a_group(file: Source, branch: Any, answer: bool) -> bool:
    """As in `if distributed: init_process_group(...)`."""
    if not isinstance(branch, ast.If) or not answer or "__name__" in ast.unparse(branch.test):
        return False
    calls = (file.called(getattr(step, "value", None)) for step in branch.body)
    return any(called.endswith("init_process_group") for called in calls)


def knows_of_mps(file: Source, branch: ast.If | ast.IfExp) -> bool:
    """Whether it, or a test on the way to it, is part of a choice that includes MPS."""
    first_steps = [step for arm in arms(file, branch).values() for step in _choosing(arm)]
    tests = [test for _, test, _ in tests_passed(file, branch)]
    return any(map(spellings.mentions_mps, [branch.test, *tests, *first_steps]))


def names_cuda(file: Source, arm: list[Any], program: Program) -> list[Any]:
    """The nodes in it that put something on CUDA, and that can be edited."""
    return [
        node
        for step in arm
        for node in ast.walk(step)
        if spellings.is_method(node, "cuda")
        or spellings.is_cuda_device(file, node, program)
        or (
            spellings.tensor_type(file, node)
            and "set_default" not in file.called(file.parents[node])
        )
    ]


def moves(arm: list[Any], program: Program) -> bool:
    """Whether it sends something to the program's device, or brings it back."""
    for node in (node for step in arm for node in ast.walk(step)):
        given = node.args[:1] if spellings.is_method(node, "to") else []  # type: ignore[attr-defined]
        is_sent = any(spellings.is_device_name(last_name(each), program) for each in given)
        if is_sent or spellings.is_method(node, "cpu"):
            return True
    return False


def places_tensors(file: Source, branch: ast.If | ast.IfExp, program: Program) -> bool:
    """Whether its answer decides if tensors are on the GPU."""
    if knows_of_mps(file, branch):
        return False
    yes, no = arms(file, branch).values()
    if isinstance(branch, ast.IfExp) and program.names["DEVICE"] in ast.unparse(branch.orelse):
        return False  # a card's number, as a patch keeps it
    if any(spellings.is_gpu_option(ast.unparse(step), program) for step in (*yes, *no)):
        return True
    return bool(names_cuda(file, [*yes, *no], program)) or moves(yes, program) != moves(no, program)
