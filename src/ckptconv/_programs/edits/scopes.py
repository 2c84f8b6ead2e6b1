"""Where a name is bound, where it is read, and what is written through it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..findings.clues import last_name
from .source import Source

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_OF_A_DICT = ("items", "values")
_WRITES_TO_ITSELF = re.compile(r"[a-z]\w*[^_]_|fill|sort|put|itemset|resize|partition")
_WRITES_TO_ITS_FIRST = re.compile(r"[a-z]\w*[^_]_|shuffle|copyto|fill_diagonal|put|putmask|place")


def scope_of(file: Source, node: Any) -> Any:
    """A function or the module. A parameter's default belongs to the scope outside."""
    for inner in file.around(node):
        outer = file.parents.get(inner)
        is_inside = isinstance(inner, ast.stmt) or inner is getattr(outer, "body", None)
        if isinstance(outer, FUNCTIONS) and (is_inside or isinstance(node, ast.arg)):
            return outer
    return file.tree


def bound_name(node: Any) -> str:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return name
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
    return ""


def bindings(file: Source, name: str, at: Any) -> list[Any]:
    """Every node that binds what that name means at that node."""
    found = [node for node in file.nodes if bound_name(node) == name]
    if any(isinstance(n, ast.Global | ast.Nonlocal) and name in n.names for n in file.nodes):
        return found
    scope = scope_of(file, at)
    while True:
        own = [node for node in found if scope_of(file, node) is scope]
        if own or scope is file.tree:
            return own
        scope = scope_of(file, scope)


def reads(file: Source, target: Any) -> list[ast.Name]:
    """Of the variable or the parameter that is bound there."""
    names = (n for n in file.nodes if isinstance(n, ast.Name) and n.id == bound_name(target))
    return [n for n in names if not bound_name(n) and target in bindings(file, n.id, n)]


def assigned(file: Source, target: Any) -> Any:
    """The value that it is given, or None if it is bound in some other way."""
    parent = file.parents[target]
    if isinstance(parent, ast.Tuple) and isinstance(both := assigned(file, parent), ast.Tuple):
        return dict(zip(parent.elts, both.elts, strict=False)).get(target)
    return parent.value if isinstance(parent, ast.Assign | ast.AnnAssign) else None


def default_of(file: Source, parameter: Any) -> Any:
    if not isinstance(parameter, ast.arg):
        return None
    arguments = file.parents[parameter]
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    return (defaults | dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))).get(
        parameter
    )


def may_be_anything(file: Source, node: Any) -> bool:
    """A parameter, or an item of a batch: another run may bring other things."""
    name = node.slice if isinstance(node, ast.Subscript) else node
    for binding in bindings(file, name.id, name) if isinstance(name, ast.Name) else []:
        if any(isinstance(outer, ast.arg | ast.comprehension) for outer in file.around(binding)):
            return True
        loop = file.statement(binding)
        if isinstance(loop, ast.For) and (name is not node or last_name(loop.iter) in _OF_A_DICT):
            return True
    return False


def targets(file: Source, value: Any) -> list[Any]:
    """What it is assigned to."""
    parent = file.parents[value]
    if isinstance(parent, ast.Tuple):
        pairs = (each for each in targets(file, parent) if isinstance(each, ast.Tuple))
        at = parent.elts.index(value)
        return [each.elts[at] for each in pairs if len(each.elts) == len(parent.elts)]
    if isinstance(parent, ast.Assign) and value is parent.value:
        return parent.targets
    is_single = isinstance(parent, ast.AnnAssign | ast.NamedExpr) and value is parent.value
    return [parent.target] if is_single else []


def writes(file: Source, holder: Any) -> Iterator[Any]:
    """The places in the file that change, in place, the tensor or array that it names."""
    text, scope = ast.unparse(holder), scope_of(file, holder)
    for node in ast.walk(scope if isinstance(holder, ast.Name) else file.tree):
        if isinstance(node, type(holder)) and ast.unparse(node) == text and is_written(file, node):
            yield node


def is_written(file: Source, node: Any) -> bool:
    """Directly, or through an item or `.data`."""
    parent = file.parents[node]
    match parent:
        case ast.AugAssign(target):
            return node is target
        case ast.Subscript(value, _, context) if value is node:
            return isinstance(context, ast.Store) or is_written(file, parent)
        case ast.Attribute(_, name):
            is_view = name in ("data", "T", "flat") and is_written(file, parent)
            return is_view or _WRITES_TO_ITSELF.fullmatch(name) is not None
        case ast.Call(func, [first, *_]) if first is node:
            return _WRITES_TO_ITS_FIRST.fullmatch(last_name(func)) is not None
        case ast.keyword("out"):
            return True
    return False
