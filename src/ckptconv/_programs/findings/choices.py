"""What a program's own files say about its device."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from . import places
from .places import Owner, Place

_MPS = re.compile(r"(?<![a-z])mps(?![a-z])|torch\.accelerator|import accelerator\b", re.IGNORECASE)
_SPELLS_CUDA = re.compile(r"""\.cuda[.(]|["']cuda""")
_CUDA = re.compile(r"cuda(:\d*|:\{.*|:%.*)?")
_HARMLESS = re.compile(r"(\w+\.)*(cuda|cudnn|backends|logger|logging|log)\.|print\(")


class Choice(NamedTuple):
    place: Place
    is_conditional: bool


def hides_the_card() -> bool:
    setting = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    return not setting or setting.startswith("-")


def spells_cuda(place: Place) -> bool:
    return _SPELLS_CUDA.search(place.source) is not None


def knows_of_mps() -> bool:
    """Going by the files of its own that it has loaded so far, and by its arguments."""
    return any(map(_MPS.search, sys.argv[1:])) or any(map(_mentions_mps, _own_files()))


def only_guards(place: Place) -> bool:
    """Whether that line is an `if` around calls that a Mac can do without, such as seeding CUDA."""
    for node in ast.walk(tree_of(place.file)):
        if isinstance(node, ast.If) and node.lineno == place.line and not node.orelse:
            is_negated = any(isinstance(inner, ast.Not) for inner in ast.walk(node.test))
            return not is_negated and all(_HARMLESS.match(ast.unparse(step)) for step in node.body)
    return False


def where_cuda_was_chosen(made_at: Place | None) -> Choice | None:
    """`made_at` is the last line that made a torch.device of it. None if there is any doubt."""
    found = [choice for file in _own_files() for choice in _choices(file)]
    own = [choice for choice in found if choice.place == made_at]
    if own or len({choice.place for choice in found}) == 1:
        return (own or found)[0]
    return None


def _own_files() -> list[str]:
    running = (f.f_code.co_filename for f in places.frames() if places.owner_of(f) is Owner.PROGRAM)
    cells = (file for file in linecache.cache if places.CELL.search(file))
    return list(dict.fromkeys([*running, *cells, *_own_modules(len(sys.modules))]))


@functools.lru_cache(1)
def _own_modules(count: int) -> list[str]:
    """They are looked for again whenever `count` changes."""
    loaded = [(name, m) for name, m in list(sys.modules.items()) if type(m) is type(sys)]
    files = ((name, vars(module).get("__file__")) for name, module in loaded)
    return [
        file for name, file in files if file and places.owner_of_file(file, name) is Owner.PROGRAM
    ]


def _mentions_mps(file: str) -> bool:
    return _searched("".join(linecache.getlines(file)))


@functools.cache
def _searched(text: str) -> bool:
    return _MPS.search(text) is not None


def tree_of(file: str) -> ast.AST:
    return _parsed("".join(linecache.getlines(file)))


@functools.cache
def _parsed(text: str) -> ast.AST:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # a notebook's cell may not be plain Python
        return ast.Module([], [])


def _choices(file: str) -> list[Choice]:
    return [Choice(Place(file, line), maybe) for line, maybe in _lines_naming_cuda(tree_of(file))]


@functools.cache
def _lines_naming_cuda(tree: ast.AST) -> list[tuple[int, bool]]:
    return list(_strings(tree, is_conditional=False))


def _strings(node: ast.AST, is_conditional: bool) -> Iterator[tuple[int, bool]]:
    """Each "cuda" that may be a device, and whether a condition governs it."""
    if isinstance(node, ast.Constant) and _CUDA.fullmatch(str(node.value)):
        yield node.lineno, is_conditional
    is_amp = isinstance(node, ast.Call) and re.search("autocast|Scaler", ast.unparse(node.func))
    if isinstance(node, ast.Compare) or is_amp:
        return
    if isinstance(node, ast.If | ast.IfExp) and "__name__" not in ast.unparse(node.test):
        is_conditional = True
    for child in ast.iter_child_nodes(node):
        yield from _strings(child, is_conditional)
