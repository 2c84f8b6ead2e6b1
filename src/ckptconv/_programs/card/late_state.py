"""Whether the program's code reads something that it may have set while it ran.

A forked worker sees such a value, as `config.size = args.size`. A spawned one imports the files
afresh, and silently sees the default.
"""

from __future__ import annotations

import ast
import inspect
import logging
import sys
import textwrap
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..findings.places import Owner, owner_of_file

_UNKNOWN = object()


def reads_late_state(code: type | FunctionType) -> bool:
    """When in doubt, it does."""
    return _may_differ(code, frozenset(), set())


def _may_differ(value: Any, names: frozenset[str], seen: set[object]) -> bool:
    """For a function, a class or a module, of which other code reads those names."""
    if (id(value), names) in seen or not is_own(value):
        return False
    seen.add((id(value), names))
    if isinstance(value, FunctionType):
        return _may_differ(sys.modules[value.__module__], _names_in(value.__code__), seen)
    is_class = isinstance(value, type)
    if is_class and any(_may_differ(base, names, seen) for base in value.__bases__):
        return True
    read = [name for name in vars(value) if is_class or name in names]
    return any(_member_may_differ(value, name, names, seen) for name in read)


def _member_may_differ(owner: Any, name: str, names: frozenset[str], seen: set[object]) -> bool:
    member = vars(owner)[name]
    if isinstance(member, staticmethod | classmethod | property):
        member = member.fget if isinstance(member, property) else member.__func__
    if isinstance(member, FunctionType):
        return _may_differ(member, frozenset(), seen)
    if isinstance(member, type | ModuleType):
        return _may_differ(member, names, seen)
    if name.startswith(("__", "_abc")) or callable(member) or isinstance(member, logging.Logger):
        return False
    written = _as_written(owner, name)
    return type(written) is not type(member) or repr(written) != repr(member)


def _as_written(owner: Any, name: str) -> object:
    """The literal that a module's or a class's source gives that name."""
    with suppress(OSError, TypeError, ValueError, SyntaxError):
        body: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for line in reversed(body[0].body if isinstance(owner, type) else body):
            if isinstance(line, ast.Assign) and name in map(ast.unparse, line.targets):
                return ast.literal_eval(line.value)
    return _UNKNOWN


def is_own(value: Any) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    file = module and vars(module).get("__file__")
    return bool(module and file and owner_of_file(file, module.__name__) is Owner.PROGRAM)


def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)
