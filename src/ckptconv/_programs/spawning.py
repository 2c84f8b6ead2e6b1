"""What it takes to start a child process by spawn, as a Mac does. Linux forks."""

from __future__ import annotations

import ast
import linecache
import re
import sys
from collections.abc import Iterable
from types import FunctionType

from .findings import places

# Other ways in which a script may tell that it is in a child.
_KNOWS_ITS_PLACE = re.compile(r"__name__\s*(!=|not in)|__mp_main__|(parent|current)_process")


def spawn_by_default() -> None:
    """`set_start_method` would keep the program from calling that itself."""
    context = sys.modules["multiprocessing.context"]
    context._default_context._default_context = context._concrete_contexts["spawn"]


def default_method() -> str:
    """`get_start_method` would fix it, and keep the program from choosing another."""
    default = sys.modules["multiprocessing.context"]._default_context
    return str(default.get_start_method(allow_none=True) or default._default_context._name)


def is_importing_the_script() -> bool:
    """Whether this is a child that has not yet reached the work that it was started for."""
    return getattr(sys.modules["multiprocessing"].current_process(), "_inheriting", False)


def is_unguarded() -> bool:
    """Whether a child, as it imports the script, is certain to reach the line that is running."""
    main = vars(sys.modules["__main__"])
    file, name = main.get("__file__"), getattr(main.get("__spec__"), "name", "")
    if file is None or name.rpartition(".")[2] == "__main__":  # neither is imported again
        return False
    running = [frame for frame in places.frames() if frame.f_globals is main]
    text = "".join(linecache.getlines(file))
    if not running or running[-1].f_code.co_name != "<module>" or not text:
        return False
    guards = [node for node in ast.walk(ast.parse(text)) if _may_be_a_guard(node)]
    is_guarded = any(_holds(guard, frame.f_lineno) for guard in guards for frame in running)
    return not (is_guarded or _KNOWS_ITS_PLACE.search(text))


def _may_be_a_guard(node: ast.AST) -> bool:
    if not isinstance(node, ast.If | ast.IfExp):
        return False
    return re.search("__name__|main|environ|getenv", ast.unparse(node.test), re.I) is not None


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0))


def is_same_in_a_child(code: type | FunctionType) -> bool:
    """Not if it is the script's, and needs what only the main process has run."""
    if code.__module__ != "__main__":
        return True
    if (file := getattr(sys.modules["__main__"], "__file__", None)) is None:  # a notebook
        return False
    tree = ast.parse("".join(linecache.getlines(file)))
    defined = (node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef))
    own = [node for node in defined if node.name == code.__qualname__.partition(".")[0]]
    late = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    late |= _names(filter(_may_be_a_guard, tree.body), ast.Store)
    return bool(own) and late.isdisjoint(_names(own, ast.Load) - _names(own, ast.Store))


def _names(nodes: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    """Those that are read, or are set, in that code. A parameter counts as set."""
    inside = [inner for node in nodes for inner in ast.walk(node)]
    names = {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, use)}
    return names | {n.arg for n in inside if isinstance(n, ast.arg) and use is ast.Store}
