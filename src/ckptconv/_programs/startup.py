"""What happens inside each of the program's Pythons, from its start to its exit."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import ExitStack

from .._errors import CheckpointError
from . import inheritance, spawning
from .devices import Choice, choose_with_torch
from .findings import failures, places
from .findings.journal import Journal
from .imports import AfterImport, apart_from
from .orders import Orders
from .patches import include_running_threads
from .session import Session, require_torch


def begin() -> None:
    """Nothing of the program has run yet, and torch is left for it to import."""
    if (orders := Orders.given(os.environ)) is None:
        return
    places.adopt(orders.module)
    if orders.drafts:
        from . import drafts  # only `fix` needs it

        drafts.substitute(orders.drafts, Journal(orders.journal))
    process = _Process(orders)
    atexit.register(process.end)  # the first to be registered runs last
    failures.watch_endings()
    if orders.rehearses:
        AfterImport("multiprocessing.context", spawning.spawn_by_default)
    inheritance.pass_on(orders)
    AfterImport("torch", process.meet_torch)


class _Process:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._journal = Journal(orders.journal)
        self._session = Session(self._journal, gathers_clues=bool(orders.drafts))
        self._stack = ExitStack()
        self._journal.note("has_started", True)

    def meet_torch(self) -> None:
        try:
            with apart_from([*sys.path[:1], os.getcwd()]):
                self._put_in_place()
        except CheckpointError as error:  # raised here, the program could catch it and go on
            self._journal.note("refusal", (error.code, error.message))
            for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
                stream.flush()
            os._exit(2)

    def _put_in_place(self) -> None:
        orders = self._orders
        if not orders.is_tried:
            if not orders.rehearses and orders.device in ("auto", "mps"):
                choice: Choice = choose_with_torch(orders.device)
                self._journal.note("chosen", choice)
                orders = orders._replace(device=choice.device)
            require_torch()
            os.environ.update(orders._replace(is_tried=True).variables(os.environ))
        include_running_threads()
        self._session.enter(self._stack, orders.rehearses, orders.device)

    def end(self) -> None:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self._journal.note("was_interrupted", True)
        if (failure := failures.last_failure()) is not None:
            self._journal.add_failure(failure)
            if self._orders.rehearses and failure.fault is not None:
                self._session.faults.add_once(failure.fault, failure.place)
        self._session.record_counts()
        self._stack.close()
