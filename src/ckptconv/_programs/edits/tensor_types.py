"""Edits torch.cuda.FloatTensor and its kin, which have no twins for MPS."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from ..findings.clues import last_name
from . import branches, notes, spellings, splices
from .devices import device_at
from .helpers import DTYPES
from .program import Program
from .scopes import reads, targets
from .source import Edit, Source


def type_edits(program: Program) -> dict[str, list[Edit]]:
    found: dict[str, list[Edit]] = {path: [] for path in program.files}
    for file, node in program.nodes():
        if spellings.tensor_type(file, node) and not branches.is_only_for_cuda(file, node):
            for path, edit in _edits(file, node, program):
                found[path].append(edit)
    return found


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


def _casts_through(file: Source, node: Any, program: Program) -> list[tuple[Source, Any]] | None:
    """Where its variable goes to `.type()`. None if that has any other use but being called."""
    uses = []
    kept_in = targets(file, spellings.whole_value(file, node))
    for target in kept_in:
        if isinstance(target, ast.Name):
            uses += [(file, use) for use in reads(file, target)]
        uses += _uses_elsewhere(file, target, program)
    casts = [(f, use) for f, use in uses if _is_cast_to(f, use)]
    is_understood = all(_is_called(f, use) or _is_cast_to(f, use) for f, use in uses)
    return casts if kept_in and is_understood and not spellings.text_in(node) else None


def _uses_elsewhere(file: Source, target: Any, program: Program) -> Iterator[tuple[Source, Any]]:
    """As an attribute, or by an import."""
    name = last_name(target)
    for other, node in program.nodes():
        if last_name(node) != name or not isinstance(getattr(node, "ctx", None), ast.Load):
            continue
        full = other.dotted(node)
        if isinstance(target, ast.Attribute):
            is_same = ast.unparse(node) == ast.unparse(target)
        else:
            is_imported = full.partition(".")[0] not in ("self", "torch") and "." in full
            is_starred = "*" in other.imported and full == name and other is not file
            is_same = is_starred or (is_imported and full.split(".")[-2] in file.path)
        if is_same:
            yield other, node
