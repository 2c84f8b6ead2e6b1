"""Gives a spawned child the settings that a forked one would have, as `config.size = args.size`.

A setting is plain data in one of the program's own modules, or in a class at the top of one.
"""

from __future__ import annotations

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..imports import AfterImport
from .late_state import is_own

_SINGLE = (bool, int, float, complex, str, bytes, type(None))
_DEEPEST = 8  # which also ends a cycle

Values = dict[tuple[str, str], Any]  # by the name of their class, or "", and their own name


class Settings:
    """As they are now. Unpickling this in a child puts them in place."""

    def __init__(self) -> None:
        modules = [each for each in list(sys.modules.items()) if type(each[1]) is ModuleType]
        self._modules = {name: _settings_of(module) for name, module in modules if is_own(module)}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_all, (self._modules,)


def _members(module: ModuleType) -> Iterator[tuple[tuple[str, str], Any]]:
    for name, value in list(vars(module).items()):
        if name.startswith("__"):
            continue
        yield ("", name), value
        if isinstance(value, type) and value.__module__ == module.__name__:
            inner = vars(value).items()
            yield from (((name, key), each) for key, each in inner if not _is_private(key, each))


def _is_private(name: str, value: Any) -> bool:
    """As what Enum and dataclass keep in a class is."""
    return name.startswith("_") and type(value) is not FunctionType


def _settings_of(module: ModuleType) -> tuple[Values, set[tuple[str, str]]]:
    """With the names of its other values."""
    members = dict(_members(module))
    plain = {key: value for key, value in members.items() if _is_plain(value, _DEEPEST)}
    return plain, members.keys() - plain.keys()


def _is_plain(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in _SINGLE or issubclass(kind, PurePath):
        return True
    if kind in (list, tuple, set):
        parts = value
    elif kind is dict:
        parts = [*value, *value.values()]
    elif kind in (Namespace, SimpleNamespace) or _is_importable_record(kind):
        parts = getattr(value, "__dict__", {"slots": object()}).values()
    else:
        return False
    return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)


def _is_importable_record(kind: type) -> bool:
    is_at_top = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    return dataclasses.is_dataclass(kind) and is_at_top


def _restore_all(modules: dict[str, tuple[Values, set[tuple[str, str]]]]) -> None:
    for name, (plain, others) in modules.items():
        AfterImport(name, partial(_restore, name, plain, others))


def _restore(name: str, plain: Values, others: set[tuple[str, str]]) -> None:
    module = sys.modules[name]
    members = dict(_members(module))
    # The parent has made something that this child lacks, and a flag may say that it is there.
    lacks_something = any(key in members and members[key] is None for key in others)
    namespaces = _namespaces(module, members.values())
    for (owner, key), value in plain.items():
        is_flag = lacks_something and type(value) is bool
        if is_flag or repr(members.get((owner, key), ...)) == repr(value):
            continue
        if not owner:
            for namespace in namespaces:
                namespace[key] = value
        elif hasattr(module, owner):
            setattr(getattr(module, owner), key, value)


def _namespaces(module: ModuleType, members: Iterable[Any]) -> list[dict[str, Any]]:
    """In a child, the script's module is a copy of the globals that its functions use."""
    used = (member.__globals__ for member in members if type(member) is FunctionType)
    own = (names for names in used if names.get("__name__") == module.__name__)
    return [vars(module), next(own, vars(module))]
