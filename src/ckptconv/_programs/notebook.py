"""Runs a notebook's cells in order, as a program.

Nothing of IPython is used unless a cell needs it.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import json
import linecache
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .._errors import ReadError

# These change only what a notebook shows, so IPython is not needed for them.
_FOR_DISPLAY = re.compile(
    r"^%(matplotlib|config|(re)?load_ext autoreload|autoreload)\b.*|^%%time *$|^%time +", re.M
)
_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


class Cell(NamedTuple):
    number: int  # from 1, among all the cells
    text: str

    @property
    def code(self) -> str:
        return _FOR_DISPLAY.sub("", self.text)

    @property
    def needs_ipython(self) -> bool:
        try:
            compile(self.code, "", "exec", _FLAGS, dont_inherit=True)
        except SyntaxError:
            return re.search(r"^\s*([%!?]|\w+ *= *[%!])|\?$", self.code, re.M) is not None
        return "get_ipython(" in self.code


def read_cells(path: str) -> list[Cell]:
    """Those with code. Raises ReadError if they cannot be run."""
    try:
        listed = enumerate(json.loads(Path(path).read_bytes())["cells"], 1)
        cells = [
            Cell(n, "".join(cell["source"])) for n, cell in listed if cell["cell_type"] == "code"
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        message = f"{path} is not a notebook of version 4 ({error!r}). Save it again from Jupyter."
        raise ReadError("damaged", message) from None
    if not any(cell.text.strip() for cell in cells):
        raise ReadError(
            "not-found", f"{path} has no cell with code. Check that it is the right file."
        )
    magic = next((cell for cell in cells if cell.needs_ipython), None)
    if magic is not None and find_spec("IPython") is None:
        message = (
            f"Cell {magic.number} of {path} has IPython's own syntax. Run: pip install ipython"
        )
        raise ReadError("missing-code", message)
    return cells


def _ipython(main: ModuleType) -> Callable[[str], str]:
    """What turns a cell into plain Python, with each line where it was."""
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance(user_module=main, user_ns=vars(main))
    vars(shell)["run_cell"] = partial(_run_or_raise, shell.run_cell)

    def translate(code: str) -> str:
        blank = re.match(r"([ \t]*\n)*", code)
        return "\n" * (blank[0].count("\n") if blank else 0) + str(shell.transform_cell(code))

    return translate


def _run_or_raise(run_cell: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a magic such as %%capture, which would hide the error and go on."""
    result = run_cell(*args, **kwargs)
    result.raise_error()
    return result


def run_cells(path: str) -> None:
    """In the notebook's folder, as Jupyter does."""
    cells, main = read_cells(path), ModuleType("__main__")
    sys.modules["__main__"] = main
    os.chdir(os.path.dirname(path))
    sys.path[0], sys.argv[:] = os.getcwd(), [path, *sys.argv[2:]]
    os.environ.setdefault("MPLBACKEND", "Agg")  # a window would wait to be closed
    vars(builtins).setdefault("display", print)
    translate = _ipython(main) if any(cell.needs_ipython for cell in cells) else str
    for cell in cells:
        name = f"{path}:cell {cell.number}"
        linecache.cache[name] = len(cell.text), None, cell.text.splitlines(keepends=True), name
        code = compile(translate(cell.code), name, "exec", _FLAGS, dont_inherit=True)
        run = partial(eval, code, vars(main))
        if inspect.iscoroutine(waiting := run()):
            import asyncio

            asyncio.run(waiting)
