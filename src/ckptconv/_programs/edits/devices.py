"""Edits what names CUDA as a device: a string, and `.cuda()`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..findings.clues import last_name
from . import branches, notes, spellings, splices
from .helpers import HAS_CUDA, MPS_OR_CPU
from .program import Program, is_card_setting
from .scopes import assigned, bindings, scope_of, targets
from .source import Edit, Source, Splice

_COUNTS_CUDA = "$torch.cuda.device_count()"  # this leaves CUDA_VISIBLE_DEVICES free to be set
_PART_OF_A_CHOICE = re.compile(
    r"torch\.(device|cuda\.(is_available|device_count)|backends\.mps\.\w+)"
)


def device_at(file: Source, node: Any, program: Program) -> str:
    """An expression for the GPU that is sure to hold there: the program's own, if it has one."""
    for _, test, answer in branches.tests_passed(file, node):
        asked = re.fullmatch(r"([\w.]+\.device)\.type != 'cpu'", ast.unparse(test))
        if asked and answer and not asked[1].startswith(("args.", "self.")):
            return asked[1]
    return own_device(file, node, program) or "$DEVICE"


def own_device(file: Source, node: Any, program: Program) -> str:
    """The program's variable that is sure to hold the GPU there, if it has one."""
    for name in ("device", "DEVICE", "dev"):
        found = bindings(file, name, node)
        if found and all(_is_the_gpu(file, each, node, program) for each in found):
            return name
    return ""


def _is_the_gpu(file: Source, target: Any, use: Any, program: Program) -> bool:
    """Whether that assignment gives the GPU, and has run by then."""
    if (value := assigned(file, target)) is None:
        return False
    statement, text = file.statement(target), ast.unparse(value)
    while isinstance(outer := file.parents[statement], ast.If) and outer.orelse:
        if not re.fullmatch(r"\S+\.is_available\(\)", ast.unparse(outer.test)):
            break
        statement, text = outer, f"{text} {ast.unparse(outer.test)}"
    block = file.block(statement)
    later = block[block.index(statement) + 1 :]
    if isinstance(outer, ast.ClassDef) or set(later).isdisjoint(file.around(use)):
        return False
    ours = program.names["DEVICE"].removesuffix("()")
    passed = " ".join(ast.unparse(test) for _, test, _ in branches.tests_passed(file, use))
    is_gpu = re.search(f"cuda|mps|{ours}", text) is not None
    is_plain = _only_chooses(file, value, {file.torch, ours, *re.findall(r"\w+", passed)})
    return (is_gpu and is_plain) or spellings.is_gpu_option(text, program)


def _only_chooses(file: Source, value: Any, known: set[str]) -> bool:
    """Whether it is made of devices, questions about the machine and those names alone."""
    for node in ast.walk(value):
        called = file.called(node)
        if called and called not in known and not _PART_OF_A_CHOICE.fullmatch(called):
            return False
        if isinstance(node, ast.Name) and node.id not in known:
            return False
        if spellings.text_in(node) not in ("", "cuda", "cuda:0", "mps", "cpu"):
            return False
    return True


def literal_edits(file: Source, program: Program) -> Iterator[Edit]:
    for node in file.nodes:
        if spellings.is_cuda_device(file, node, program) and _needs_an_edit(file, node, program):
            yield Edit(notes.DEVICE, node, _literal(file, node, program))
        elif isinstance(node, ast.List | ast.Tuple | ast.Set):
            yield from _offering_mps(file, node, program)
        elif isinstance(node, ast.keyword) and node.arg == "map_location":
            yield from _storages_moved(file, node.value)


def _needs_an_edit(file: Source, node: Any, program: Program) -> bool:
    if program.may_be_scripted(file, node):
        return False
    callers = (file.called(outer) for outer in file.around(node))
    is_argument = any(called.startswith("torch.cuda.") for called in callers)
    return not is_argument and not branches.is_only_for_cuda(file, node)


def _literal(file: Source, node: Any, program: Program) -> list[Splice]:
    parent = file.parents[node]
    is_made = file.called(parent) == "torch.device"
    is_early = _may_precede_the_setting(file, node, program)
    has_cuda = _COUNTS_CUDA if is_early else HAS_CUDA
    other = (
        MPS_OR_CPU if is_early or _is_the_choice(file, parent if is_made else node) else "$DEVICE"
    )
    if is_made and len(parent.args) + len(parent.keywords) > 1:  # with the card's number
        return splices.otherwise(file, parent, f"if {has_cuda} else $torch.device({other})")
    if other == MPS_OR_CPU or not _is_any_card(spellings.text_in(node), program):
        return splices.otherwise(file, node, f"if {has_cuda} else {other}")
    is_used_here = spellings.is_given_to_torch(file, node) and not is_made
    return splices.replacing(file, node, device_at(file, node, program) if is_used_here else other)


def _is_any_card(name: object, program: Program) -> bool:
    return name == "cuda" or (name in ("cuda:0", 0) and not program.switches_cards)


def _is_the_choice(file: Source, value: Any) -> bool:
    """Whether it is assigned whatever happens, as in `device = "cuda"`."""
    return bool(targets(file, value)) and not any(
        "__name__" not in ast.unparse(test) for _, test, _ in branches.tests_passed(file, value)
    )


def _may_precede_the_setting(file: Source, node: Any, program: Program) -> bool:
    """Of CUDA_VISIBLE_DEVICES. A device that is only named does not start CUDA."""
    is_made = file.called(file.parents[node]) == "torch.device"
    if not program.sets_visible_cards or (spellings.is_given_to_torch(file, node) and not is_made):
        return False
    scopes = file.tree, scope_of(file, node)
    settings = (each for each in file.nodes if is_card_setting(each))
    return not any(s.lineno < node.lineno and scope_of(file, s) in scopes for s in settings)


def _offering_mps(file: Source, choices: Any, program: Program) -> Iterator[Edit]:
    """Among the devices that a flag offers, or that a check accepts."""
    offered = {spellings.text_in(each): each for each in choices.elts}
    match file.parents[choices]:
        case ast.keyword("choices") as given:
            names = [spellings.text_in(each).lstrip("-") for each in file.parents[given].args]
        case ast.Compare(left, [ast.In() | ast.NotIn()]) if "cpu" in offered:
            names = [last_name(left)]
        case _:
            return
    is_for_devices = any(spellings.is_device_name(name, program) for name in names)
    if is_for_devices and "cuda" in offered and "mps" not in offered:
        yield Edit(notes.DEVICE, choices, splices.wrapping(file, offered["cuda"], "", ', "mps"'))


def _storages_moved(file: Source, function: Any) -> Iterator[Edit]:
    """As in `lambda storage, _: storage.cuda()`. A storage has no `to` that takes a name."""
    is_move = isinstance(function, ast.Lambda) and spellings.is_method(function.body, "cuda")
    if is_move and not branches.is_only_for_cuda(file, function):
        kept = splices.wrapping(file, function, "(", f") if {HAS_CUDA} else $DEVICE")
        plain = splices.replacing(file, function, "$DEVICE")
        yield Edit(notes.LOADED, function, kept if function.body.args else plain)


def method_edits(file: Source, program: Program) -> Iterator[Edit]:
    """Where the program has a cuda() of its own, only a rehearsal can tell it from torch's."""
    if not program.has_own_cuda:
        calls = (node for node in file.nodes if spellings.is_method(node, "cuda"))
        yield from filter(None, (moved_portably(file, call, program) for call in calls))


def moved_portably(file: Source, call: Any, program: Program) -> Edit | None:
    """From `.cuda()` to `.to(device)`. A storage, as in a map_location, has no such method."""
    is_storage = re.search("storage", ast.unparse(call.func), re.IGNORECASE) or any(
        getattr(outer, "arg", "") == "map_location" for outer in file.around(call)
    )
    is_spread = any(isinstance(each, ast.Starred) for each in call.args)
    is_spread |= any(each.arg is None for each in call.keywords)
    if is_storage or is_spread or not _needs_an_edit(file, call, program):
        return None
    card = call.args[0] if call.args else spellings.keyword(call, "device")
    if card is None:
        device = splices.first_argument(file, call, device_at(file, call, program))
    elif isinstance(card, ast.Constant) and _is_any_card(card.value, program):
        device = splices.replacing(file, card, device_at(file, call, program))
    elif spellings.is_method(card, "get_device"):
        device = splices.replacing(file, card, f"{file.text_of(card.func.value)}.device")
    elif ast.unparse(card) == device_at(file, call, program):
        device = []
    else:
        device = splices.wrapping(file, card, "$gpu_or_best(", ")")
    is_extra = len(call.args) > 1  # `to` would take it for a dtype
    named = splices.wrapping(file, call.args[1], "non_blocking=", "") if is_extra else []
    return Edit(notes.DEVICE, call, [*splices.renaming(file, call.func, "to"), *device, *named])
