"""Runs a program in a Python of its own, and gathers what that recorded once it has gone."""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from importlib.machinery import PathFinder
from typing import NamedTuple

from .._errors import CheckpointError, ReadError
from .._results import Rehearsal
from .devices import Choice
from .findings import faults, journal
from .findings.failures import Failure, chief_failure
from .findings.places import CELL, Place
from .notebook import read_cells
from .orders import Orders
from .session import conclude
from .signals import wait_for

_RUN_CELLS = "import sys, ckptconv._programs.notebook as n; n.run_cells(sys.argv[1])"
_STDERR = 2
_UNUSED = Choice("cpu", "the program never imported torch")


class Command(NamedTuple):
    """What would follow `python`, to start the program."""

    name: str
    arguments: list[str]
    is_module: bool

    @property
    def start(self) -> Place:
        return Place(self.name if self.is_module else os.path.abspath(self.name), 1)

    @property
    def is_notebook(self) -> bool:
        return not self.is_module and self.name.lower().endswith(".ipynb")

    @property
    def words(self) -> list[str]:
        if self.is_notebook:
            return [sys.executable, "-c", _RUN_CELLS, self.start.file, *self.arguments]
        how = ["-m"] if self.is_module else []
        return [sys.executable, *how, self.name, *self.arguments]

    def check(self) -> None:
        """Raises ReadError if it is not there. Nothing of it runs."""
        if self.is_module and not _is_importable(self.name.partition(".")[0]):
            message = f"Python finds no module named {self.name}. Check its name."
            raise ReadError("not-found", message)
        if not self.is_module and not os.path.exists(self.name):
            raise ReadError(
                "not-found",
                f"There is no script at {self.name}. Leave out `python`; for a module, use -m.",
            )
        if self.is_notebook:
            read_cells(self.name)


def _is_importable(name: str) -> bool:
    in_this_folder = name and PathFinder.find_spec(name, [os.getcwd()])
    return bool(name and (in_this_folder or importlib.util.find_spec(name)))


class Outcome(NamedTuple):
    result: Rehearsal
    code: int  # the program's. For one that a signal ended, 128 plus its number, as in a shell
    failure: Failure | None
    records: journal.Records
    signals: set[int]


def launch(
    program: Command,
    rehearses: bool,
    choice: Choice | None,
    drafts: str = "",
    seconds: float | None = None,
) -> Outcome:
    """`choice` is the device to repair for, or None for no repairs.

    The last two are for `fix`. With its folder of `drafts`, the program's output goes to stderr.
    """
    with tempfile.NamedTemporaryFile(prefix="ckptconv-", suffix=".jsonl") as file:
        module = program.name if program.is_module else ""
        orders = Orders(file.name, rehearses, choice.device if choice else None, module, drafts)
        fallback = {faults.FALLBACK_SETTING: "1"} if choice else {}
        environment = fallback | dict(os.environ) | orders.variables(os.environ)
        output = _STDERR if drafts else None
        process = subprocess.Popen(program.words, env=environment, stdout=output, close_fds=False)
        code, signals = wait_for(process, seconds)
        records = journal.read(file)
    facts = records.facts
    if facts.refusal is not None:
        raise CheckpointError(*facts.refusal)
    if not facts.has_started and code < 128:
        raise CheckpointError(
            "not-watched",
            f"{sys.executable} ran the program without ckptconv, which it could not import. "
            "Install ckptconv with pip, in the program's own environment.",
        )
    if code == 1 and facts.was_interrupted:  # an exit handler can make Python forget that
        code = 128 + signal.SIGINT
    result = Rehearsal(findings=records.findings, repairs=records.repairs)
    if choice is not None and not rehearses:
        known = choice if choice.device == "cpu" else _UNUSED
        result.device, result.device_reason = facts.chosen or known
    conclude(result, facts, program.start if rehearses else None, succeeded=code == 0)
    for entry in (*result.findings, *result.repairs):
        if cell := CELL.search(entry.file):
            entry.file, entry.cell = entry.file[: cell.start()], int(cell[1])
    failure = chief_failure(records.failures) if code else None
    return Outcome(result, code, failure, records, signals)
