"""One rehearsal or one repaired run, inside one process."""

from __future__ import annotations

import atexit
import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from .._errors import CheckpointError
from .._results import Rehearsal
from .._tables import releases
from .._tables.findings import BLOCKER
from .devices import choose_with_torch, choose_without_torch
from .findings import faults
from .findings.journal import Facts, Journal
from .findings.ledger import Ledger
from .findings.places import Place, nearest_own

_TESTED = releases.Releases(since=(2, 13), before=(2, 17))
_passed: list[bool] = []  # whether the self-test has, in this process
_for_good: list[Rehearsal] = []  # the result of the repairs that `repair` has turned on


def require_torch() -> None:
    """Try the stand-in out, so that a changed torch gives an error and not a false verdict."""
    if _passed:
        return
    import torch

    try:
        from .stand_in.install import try_out

        try_out()
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        what = f"{type(error).__name__}: {error}, at {last.filename}:{last.lineno}"
        if _TESTED.include_installed and not isinstance(error, ImportError | AttributeError):
            advice = "That torch is one that it is tested with, so please report this."
        else:
            advice = (
                "That torch may be too old or too changed. It is tested with 2.13 to 2.16: "
                "install one of those, or a newer ckptconv."
            )
        message = f"ckptconv's self-test failed with torch {torch.__version__} ({what}). {advice}"
        raise CheckpointError("torch-unsupported", message) from error
    _passed.append(True)


class Session:
    """With a journal, whatever is found is written there at once."""

    def __init__(self, journal: Journal | None = None, gathers_clues: bool = False) -> None:
        self._record_clue = journal.add_clue if journal and gathers_clues else None
        self.faults = Ledger("findings", journal)
        self.repairs = Ledger("repairs", journal)
        self.result = Rehearsal(findings=self.faults.entries, repairs=self.repairs.entries)

    def enter(self, stack: ExitStack, rehearses: bool, repair_for: str | None) -> None:
        """The repairs lie on top of the stand-in, as they would on a real device."""
        from .card.install import repairing
        from .stand_in.install import stand_in
        from .stand_in.shortcut import for_repairs
        from .stand_in.witness import Witness

        beneath = None
        if rehearses or repair_for == "cpu":
            stage = stack.enter_context(stand_in(self.faults, has_limits=rehearses))
            beneath = partial(for_repairs, stage)
            if self._record_clue is not None:
                stage.witness = Witness(self._record_clue)
                stack.callback(stage.witness.finish)
        if repair_for is not None:
            stack.enter_context(repairing(repair_for, self.repairs, beneath))

    def record_counts(self) -> None:
        self.faults.record_counts()
        self.repairs.record_counts()


def conclude(result: Rehearsal, facts: Facts, start: Place | None, succeeded: bool) -> None:
    """Give the verdict. `start` is the first line of what was rehearsed, if anything was."""
    result.used_mps = facts.used_mps and start is not None
    others = [finding for finding in result.findings if finding.code != faults.NEVER_USED.code]
    if facts.used_mps and not facts.took_the_offer:  # a library chose the device, and chose well
        result.findings[:] = others
    elif succeeded and start is not None and not facts.used_mps and others == result.findings:
        ledger = Ledger()
        ledger.add(faults.NEVER_USED, Place(*facts.cuda_asked or start))
        result.findings += ledger.entries
    result.ready = succeeded and not any(f.severity == BLOCKER for f in result.findings)


@contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    """For a block of a running program."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor() as pool:  # away from the caller's modes
        pool.submit(require_torch).result()
    session, start, succeeded = Session(), nearest_own(), False
    with ExitStack() as stack:
        session.enter(stack, rehearses=True, repair_for=None)
        try:
            yield session.result
            succeeded = True
        finally:
            conclude(session.result, session.faults.facts, start, succeeded)


def repair_from_now_on(device: str) -> Rehearsal:
    """For the rest of this process. A second call changes nothing."""
    if not _for_good:
        os.environ.setdefault(faults.FALLBACK_SETTING, "1")
        choice = choose_without_torch(device)
        choice = choice if choice.device == "cpu" else choose_with_torch(device)
        require_torch()
        session, stack = Session(), ExitStack()
        session.enter(stack, rehearses=False, repair_for=choice.device)
        atexit.register(stack.close)
        session.result.device, session.result.device_reason = choice
        _for_good.append(session.result)
    return _for_good[0]
