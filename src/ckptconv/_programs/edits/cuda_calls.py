"""Edits the calls that only CUDA takes. Those that are harmless on a Mac are not listed."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from . import branches, notes, spellings, splices
from .helpers import HAS_CUDA
from .program import Program
from .source import Edit, Source, Splice

_ANSWERS = {  # what serves in the place of each, without CUDA
    "current_device": "$DEVICE",
    "get_device_name": "$DEVICE",
    "get_device_capability": "(0, 0)",
    "get_rng_state": "None",
    "memory_summary": '""',
}
_NEEDLESS = re.compile(  # without CUDA, as is any line that only prints them
    r"set_device|init|ipc_collect|set_per_process_memory_fraction|reset_(peak|max)_memory_\w+"
    r"|nvtx\.(range_push|range_pop|mark)|get_device_properties|mem_get_info"
)
_FAILS = re.compile(r"Event|Stream|CUDAGraph|\w+_stream|get_device_properties|mem_get_info")
_PRINTS = re.compile(r"print|.*\.(info|debug|warning)")


def call_edits(file: Source, program: Program) -> Iterator[Edit]:
    for node in (node for node in file.nodes if isinstance(node, ast.Call)):
        if (found := _call(file, node)) and not branches.is_only_for_cuda(file, node):
            yield Edit(notes.CUDA_CALL, node, found)
        is_move = spellings.is_method(node, "to", "copy_")
        flag = spellings.keyword(node, "non_blocking") if is_move else None
        if getattr(flag, "value", None) is True and not branches.is_only_for_cuda(file, node):
            yield Edit(notes.BLOCKING, flag, splices.replacing(file, flag, HAS_CUDA))


def stays_for_cuda(file: Source, node: Any) -> bool:
    """Whether it is a call that would fail on a Mac, and that has no edit."""
    is_fatal = _FAILS.fullmatch(file.called(node).removeprefix("torch.cuda."))
    return file.called(node).startswith("torch.cuda.") and bool(is_fatal) and not _call(file, node)


def _call(file: Source, call: Any) -> list[Splice]:
    if spellings.is_method(call, "pin_memory") and isinstance(call.func.value, ast.Name):
        return splices.otherwise(file, call, f"if {HAS_CUDA} else {call.func.value.id}")
    if spellings.is_method(call, "pin_memory") and spellings.is_method(file.next_call(call), "to"):
        return splices.dropping(file, call)
    before, _, name = file.called(call).partition("torch.cuda.")
    statement = file.statement(call)
    if before or not name:
        return []
    if name == "current_stream" and spellings.is_method(file.next_call(call), "synchronize"):
        return splices.replacing(file, file.next_call(call), "$synchronize()")
    if name == "synchronize":
        return splices.replacing(file, call.func, "$synchronize")
    if name == "device" and call.args and not isinstance(call.args[0], ast.IfExp):
        return splices.otherwise(file, call.args[0], f"if {HAS_CUDA} else -1")  # -1 does nothing
    if name in _ANSWERS:
        return _answered(file, call, _ANSWERS[name])
    if isinstance(statement, ast.Expr) and _NEEDLESS.fullmatch(name):
        is_needless = statement.value is call or _PRINTS.fullmatch(file.called(statement.value))
        return _guarded(file, statement) if is_needless else []
    return []


def _answered(file: Source, call: ast.Call, answer: str) -> list[Splice]:
    """Inside a call that is itself for CUDA alone, it needs no answer."""
    _, *outer = file.around(call)
    if any(file.called(each).startswith("torch.cuda.") for each in outer):
        return []
    return splices.otherwise(file, call, f"if {HAS_CUDA} else {answer}")


def _guarded(file: Source, statement: ast.Expr) -> list[Splice]:
    indentation = splices.indentation(file, statement)
    if indentation is None:
        return splices.wrapping(file, statement, "", f" if {HAS_CUDA} else None")
    guard = f"if {HAS_CUDA}:\n{indentation}{splices.one_level(file)}"
    return splices.wrapping(file, statement, guard, "")
