"""Edits the program's questions for CUDA, where the answer decides if tensors go to the GPU.

A question that only guards something of NVIDIA's, such as a seed or a kernel, stays.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..findings.clues import last_name
from . import branches, notes, spellings, splices
from .devices import own_device
from .flag_edits import at_least_one, kept_for_cuda
from .flags import LIKELY, Flags, cannot_leave_cuda, flags_of
from .helpers import MPS_OR_CPU
from .program import Program
from .scopes import assigned, bindings, scope_of
from .source import Edit, Source, Splice

_HARMLESS = re.compile(r"print\(|(\w+\.)*(cuda|cudnn|logger|logging)\.|.*DataParallel\(")
_KERNEL = re.compile(r"(?<!is)_cuda\b|\b_?(C|ext)\b|_ext\b|kernel\b|triton|cupy|extension")


def guard_edits(program: Program) -> dict[str, list[Edit]]:
    flags = flags_of(program)
    found = {path: list(_edits(file, program, flags)) for path, file in program.files.items()}
    if any(edit.note is notes.GUARD for edits in found.values() for edit in edits):
        for path, file in program.files.items():
            found[path] += kept_for_cuda(file, program, flags)
    return found


def _edits(file: Source, program: Program, flags: Flags) -> Iterator[Edit]:
    for node in file.nodes:
        if spellings.answer_with_cuda(file, node) is not None:
            edit = _question(file, node, program, flags)
        elif file.called(node) == "torch.cuda.device_count":
            edit = at_least_one(file, node, program, flags)
        else:
            continue
        if edit is not None and not branches.is_only_for_cuda(file, node):
            yield edit


def _condition(file: Source, question: Any) -> Any:
    """The whole of the truth value that it is part of."""
    parent = file.parents[question]
    match parent:
        case ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Call(ast.Name("bool")):
            return _condition(file, parent)
        case ast.IfExp(_, ast.Constant(bool()), ast.Constant(bool())):
            return _condition(file, parent)
    return question


def _question(file: Source, node: Any, program: Program, flags: Flags) -> Edit | None:
    condition = _condition(file, node)
    user = file.parents[condition]
    if spellings.mentions_mps(condition) or not _is_about_a_device(file, node, program):
        return None
    if _is_refusal(user, condition):
        return _refusal(file, node, user, program)
    if isinstance(user, ast.If | ast.IfExp) and condition is user.test:
        if not _should_widen(file, node, user, program, flags):
            return None
        return _branch(file, node, user, program)
    is_flag = any(map(flags.include, spellings.names_given(file, condition, program)))
    return _widened(file, node, program) if is_flag else None


def _branch(file: Source, node: Any, branch: Any, program: Program) -> Edit | None:
    choice = _tensors_device(file, branch) or _choice(file, node, branch, program)
    if cannot_leave_cuda(file, branch, program):
        return choice if choice and choice.note is notes.DEVICE else None
    says_cpu = re.search(r"(print|info|warn\w*)\(.*\bcpu\b", ast.unparse(branch), re.IGNORECASE)
    return choice if choice and not says_cpu else _widened(file, node, program)


def _subject(node: Any) -> Any:
    """What a question about a tensor or a device asks about."""
    match node:
        case ast.Attribute(value) | ast.Call(ast.Attribute(value)):
            return value
        case ast.Compare(_, [ast.In() | ast.NotIn()], [right]):
            return right
    return node.left


def _is_about_a_device(file: Source, node: Any, program: Program) -> bool:
    """And not about the name of an implementation, or a flag of the program's called is_cuda."""
    if spellings.asks_the_machine(file, node):
        return True
    if isinstance(node, ast.Attribute):
        is_set = (n for _, n in program.nodes() if isinstance(getattr(n, "ctx", None), ast.Store))
        is_own = any(isinstance(n, ast.Attribute) and n.attr == "is_cuda" for n in is_set)
        return not is_own and last_name(node.value) not in ("self", "args", "opt")
    names = re.findall(r"\w+", ast.unparse(_subject(node)))
    return any(spellings.is_device_name(name, program) for name in names[-2:])


def _should_widen(file: Source, node: Any, branch: Any, program: Program, flags: Flags) -> bool:
    steps = [step for arm in branches.arms(file, branch).values() for step in arm]
    if any(_sets_flag(file, step, flags) for step in steps):
        return not branches.knows_of_mps(file, branch)
    if not branches.places_tensors(file, branch, program):
        return False
    # Of a tensor or a device, the question may mean "will NVIDIA's kernel take it?"
    return spellings.asks_the_machine(file, node) or all(
        branches.names_cuda(file, [step], program)
        or branches.moves([step], program)
        or _HARMLESS.match(ast.unparse(step))
        for step in branches.arms(file, branch)[True]
    )


def _sets_flag(file: Source, step: Any, flags: Flags) -> bool:
    return any(
        flags.include(last_name(target)) and isinstance(assigned(file, target), ast.Constant)
        for target in getattr(step, "targets", ())
    )


def _widened(file: Source, node: Any, program: Program) -> Edit:
    """From "is it CUDA?" to "is it a GPU?" """
    is_positive, parent = spellings.answer_with_cuda(file, node), file.parents[node]
    whole = parent if isinstance(parent, ast.UnaryOp) else node
    sign = "!=" if is_positive == (whole is node) else "=="
    if spellings.asks_the_machine(file, node):
        subject = _name_of_the_gpu(file, node, program)
    else:
        subject = file.text_of(_subject(node)) + ".device.type" * isinstance(node, ast.Attribute)
    return Edit(notes.GUARD, node, splices.comparison(file, whole, f'{subject} {sign} "cpu"'))


def _name_of_the_gpu(file: Source, node: Any, program: Program) -> str:
    """From the program's own variable, if that depends on the machine alone."""
    name = own_device(file, node, program)
    values = [assigned(file, each) for each in bindings(file, name, node)] if name else []
    if not values or any(spellings.is_gpu_option(ast.unparse(v), program) for v in values):
        return "$DEVICE"
    kinds = {file.called(value) for value in values}
    return name if kinds == {""} else f"{name}.type" if kinds == {"torch.device"} else "$DEVICE"


def _tensors_device(file: Source, branch: Any) -> Edit | None:
    """For a branch that only names the device of a tensor."""
    match branch:
        case ast.IfExp(ast.Attribute(tensor, "is_cuda"), yes, no):
            choice = ast.unparse(yes), ast.unparse(no)
            named = {
                ("'cuda'", "'cpu'"): "device.type",
                (f"{file.torch}.device('cuda')", f"{file.torch}.device('cpu')"): "device",
            }
            if choice in named:
                text = f"{file.text_of(tensor)}.{named[choice]}"
                return Edit(notes.GUARD, branch, splices.replacing(file, branch, text))
    return None


def _choice(file: Source, node: Any, branch: Any, program: Program) -> Edit | None:
    """For a branch that only picks one of two devices."""
    if not spellings.asks_the_machine(file, node):
        return None
    is_negated = isinstance(branch.test, ast.UnaryOp)
    with_cuda = spellings.answer_with_cuda(file, node) != is_negated
    arms = branches.arms(file, branch)
    named = branches.names_cuda(file, arms[with_cuda], program)
    others = (inner for step in arms[not with_cuda] for inner in ast.walk(step))
    cpus = [
        n for n in others if spellings.text_in(n) == "cpu" and spellings.is_device(file, n, program)
    ]
    if not named or not all(map(spellings.says_cuda, named)) or len(cpus) != 1:
        return None
    if branches.moves(arms[with_cuda], program) and not branches.moves(
        arms[not with_cuda], program
    ):
        return None
    if node is (branch.test.operand if is_negated else branch.test):
        return Edit(notes.DEVICE, node, splices.otherwise(file, cpus[0], MPS_OR_CPU, is_kept=False))
    match branch:
        case ast.IfExp(ast.BoolOp(ast.And(), [first, second])) if with_cuda and node in (
            first,
            second,
        ):
            rest = file.text_of(second if node is first else first)  # the device will ask by itself
            return Edit(notes.GUARD, node, splices.replacing(file, branch.test, rest))
    return None


def _is_refusal(user: Any, condition: Any) -> bool:
    match user:
        case ast.Assert(test):
            return condition is test
        case ast.If(_, [*_, ast.Raise() | ast.Expr() as last], []):
            return branches.leaves(last)
    return False


def _refusal(file: Source, node: Any, statement: Any, program: Program) -> Edit | None:
    if _KERNEL.search(ast.unparse(scope_of(file, node))) and scope_of(file, node) is not file.tree:
        return None
    is_whole = statement.test in (node, file.parents[node]) and not hasattr(
        statement.test, "values"
    )
    with_cuda = spellings.answer_with_cuda(file, node) != isinstance(statement.test, ast.UnaryOp)
    if not is_whole:
        return _widened(file, node, program)
    if with_cuda != isinstance(statement, ast.Assert):  # it is CUDA that is refused
        return None
    if isinstance(node, ast.Attribute):
        text = f"{file.text_of(node.value)}.device.type {'==' if with_cuda else '!='} $DEVICE"
        return Edit(notes.GUARD, node, splices.replacing(file, statement.test, text))
    is_asked_for = any(
        LIKELY.search(ast.unparse(t)) for _, t, _ in branches.tests_passed(file, statement)
    )
    removal = None if is_asked_for else _removing(file, statement)
    return Edit(notes.REFUSAL, node, removal) if removal else _widened(file, node, program)


def _removing(file: Source, statement: Any) -> list[Splice] | None:
    """Its comments stay."""
    indentation = splices.indentation(file, statement)
    if indentation is None or len(file.block(statement)) == 1:
        return None
    first, last = statement.lineno, statement.end_lineno
    comments = re.findall(
        r"""(?m)^(?:[^#"'\n]|"[^"\n]*"|'[^'\n]*')*(#[^\r\n]*)""", file.lines(first, last)
    )
    kept = "".join(f"{indentation}{comment}\n" for comment in comments)
    return [Splice(file.line_starts[first - 1], file.line_starts[last], kept)]
