"""Edits torch.cuda.FloatTensor and its kin, which have no twins for MPS."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..findings.clues import last_name
from . import branches, notes, spellings, splices
from .devices import device_at
from .helpers import DTYPES, HAS_CUDA
from .program import Program
from .scopes import bound_name, reads, scope_of, targets
from .source import Edit, Source

Use = tuple[Source, Any]
_IMPORTS = ast.Import | ast.ImportFrom


def type_edits(program: Program) -> dict[str, list[Edit]]:
    found: dict[str, list[Edit]] = {path: [] for path in program.files}
    for file, node in program.nodes():
        if spellings.tensor_type(file, node) and not branches.is_only_for_cuda(file, node):
            for path, edit in _edits(file, node, program):
                found[path].append(edit)
    return found


def is_left(file: Source, node: Any, program: Program) -> bool:
    """Whether it is such a type, and has no edit."""
    return bool(spellings.tensor_type(file, node)) and not any(_edits(file, node, program))


def _edits(file: Source, node: Any, program: Program) -> Iterator[tuple[str, Edit]]:
    asked = spellings.tensor_type(file, node)
    kind, note = ("Float", notes.FLOAT32) if asked == "Double" else (asked, notes.DEVICE)
    if kind not in DTYPES:
        return
    call, device = file.parents[node], device_at(file, node, program)
    maker = splices.replacing(file, node, f"${kind.lower()}_tensor")
    if _is_cast_to(file, node):
        to = splices.replacing(file, node, f"{device}, $torch.{DTYPES[kind]}")
        yield file.path, Edit(note, node, [*splices.renaming(file, call.func, "to"), *to])
    elif _is_called(file, node) and _takes_no_tensor(call):
        plain = splices.replacing(file, node, f"$torch.{kind}Tensor")
        yield file.path, Edit(note, node, [*plain, *splices.calling(file, call, f"to({device})")])
    elif _is_called(file, node):
        yield file.path, Edit(note, node, maker)
    elif (casts := _casts_through(file, node, program)) is not None:
        if asked == kind and _is_shared(file, node, program):  # so CUDA keeps the real type
            maker = splices.otherwise(file, node, f"if {HAS_CUDA} else ${kind.lower()}_tensor")
        yield file.path, Edit(note, node, maker)
        for other, use in casts:  # an empty tensor of that type says both the device and the dtype
            to = splices.renaming(other, other.parents[use].func, "to")
            yield other.path, Edit(note, use, [*to, *splices.wrapping(other, use, "", "()")])


def _is_called(file: Source, node: Any) -> bool:
    call = file.parents[node]
    is_plain = isinstance(call, ast.Call) and all(each.arg is None for each in call.keywords)
    return is_plain and node is call.func


def _is_cast_to(file: Source, node: Any) -> bool:
    call = file.parents[node]
    return spellings.is_method(call, "type") and call.args == [node]


def _takes_no_tensor(call: ast.Call) -> bool:
    return len(call.args) != 1 or isinstance(call.args[0], ast.Constant | ast.List | ast.Starred)


def _is_shared(file: Source, node: Any, program: Program) -> bool:
    """Whether a file that was not imported might use its variable."""
    name = Path(file.path).stem
    imports = (ast.unparse(n) for _, n in program.nodes() if isinstance(n, _IMPORTS))
    is_global = scope_of(file, node) is file.tree
    kept_in = targets(file, spellings.whole_value(file, node))
    is_attribute = not all(isinstance(target, ast.Name) for target in kept_in)
    return is_attribute or (is_global and any(name in re.split(r"\W", text) for text in imports))


def _casts_through(file: Source, node: Any, program: Program) -> list[Use] | None:
    """Where it goes to `.type()`. None if it has any other use but being called or handed on."""
    if spellings.text_in(node):
        return None
    casts, seen, pending = [], {node}, [(file, node)]
    while pending:
        other, use = pending.pop()
        if _is_cast_to(other, use):
            casts.append((other, use))
        elif not _is_called(other, use):
            if (further := _handed_on(other, use, program)) is None:
                return None
            pending += [each for each in further if each[1] not in seen]
            seen.update(each for _, each in further)
    return casts


def _handed_on(file: Source, node: Any, program: Program) -> list[Use] | None:
    """The uses of the variable or the parameter that it is given to."""
    value = spellings.whole_value(file, node)
    if kept_in := targets(file, value):
        near = (use for t in kept_in if isinstance(t, ast.Name) for use in reads(file, t))
        far = (use for target in kept_in for use in _uses_elsewhere(file, target, program))
        return [*((file, use) for use in near), *far]
    call = file.parents[value]
    call = file.parents[call] if isinstance(call, ast.keyword) else call
    functions = program.functions.get(last_name(call), []) if isinstance(call, ast.Call) else []
    name = spellings.names_given(file, value, program)[0] if len(functions) == 1 else ""
    if not name or not _gets_only(last_name(call), name, last_name(node), program):
        return None
    home = next(each for each in program.files.values() if functions[0] in each.parents)
    found = (each for each in ast.walk(functions[0].args) if bound_name(each) == name)
    parameter = next(found, None)
    return [(home, use) for use in reads(home, parameter)] if parameter else None


def _gets_only(function: str, parameter: str, variable: str, program: Program) -> bool:
    """Another caller might pass a dtype, which cannot be called."""
    for file, call in program.nodes():
        if isinstance(call, ast.Call) and last_name(call) == function:
            given = (*call.args, *(each.value for each in call.keywords))
            passed = [v for v in given if spellings.names_given(file, v, program) == [parameter]]
            if list(map(last_name, passed)) != [variable]:
                return False
    return True


def _uses_elsewhere(file: Source, target: Any, program: Program) -> Iterator[Use]:
    """As an attribute, or by an import."""
    name = last_name(target)
    for other, node in program.nodes():
        if last_name(node) != name or not isinstance(getattr(node, "ctx", None), ast.Load):
            continue
        full = other.dotted(node)
        if isinstance(target, ast.Attribute):
            is_ours = isinstance(node, ast.Attribute) and not full.startswith("torch.")
            is_same = ast.unparse(node) == ast.unparse(target) or (is_ours and "Tensor" in name)
        else:
            is_imported = full.partition(".")[0] not in ("self", "torch") and "." in full
            is_starred = "*" in other.imported and full == name and other is not file
            is_same = is_starred or (is_imported and full.split(".")[-2] in file.path)
        if is_same:
            yield other, node
