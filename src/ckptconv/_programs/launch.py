"""Runs a program in a Python of its own, and gathers what that recorded once it has gone."""

from __future__ import annotations

import importlib.util
import os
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
from .findings.places import Place
from .orders import Orders
from .session import conclude
from .signals import wait_for

_UNUSED = Choice("cpu", "the program never imported torch")


class Program(NamedTuple):
    name: str
    arguments: list[str]
    is_module: bool

    @property
    def start(self) -> Place:
        return Place(self.name if self.is_module else os.path.abspath(self.name), 1)

    @property
    def command(self) -> list[str]:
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


def _is_importable(name: str) -> bool:
    in_this_folder = name and PathFinder.find_spec(name, [os.getcwd()])
    return bool(name and (in_this_folder or importlib.util.find_spec(name)))


class Outcome(NamedTuple):
    result: Rehearsal
    code: int  # the program's. For one that a signal ended, 128 plus its number, as in a shell
    failure: Failure | None


def launch(program: Program, rehearses: bool, choice: Choice | None) -> Outcome:
    """`choice` is the device to repair for, or None for no repairs."""
    with tempfile.NamedTemporaryFile(prefix="ckptconv-", suffix=".jsonl") as file:
        module = program.name if program.is_module else ""
        orders = Orders(file.name, rehearses, choice.device if choice else None, module)
        fallback = {faults.FALLBACK_SETTING: "1"} if choice else {}
        environment = fallback | dict(os.environ) | orders.variables(os.environ)
        code = wait_for(subprocess.Popen(program.command, env=environment, close_fds=False))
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
    result = Rehearsal(findings=records.findings, repairs=records.repairs)
    if choice is not None and not rehearses:
        known = choice if choice.device == "cpu" else _UNUSED
        result.device, result.device_reason = facts.chosen or known
    conclude(result, facts, program.start if rehearses else None, succeeded=code == 0)
    return Outcome(result, code, chief_failure(records.failures) if code else None)
