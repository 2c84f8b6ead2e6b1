"""One rehearsal or one repaired run, inside one process."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._errors import CheckpointError
from .._results import Rehearsal
from .._tables import releases
from .._tables.findings import BLOCKER
from .findings import faults
from .findings.journal import Facts, Journal
from .findings.ledger import Ledger
from .findings.places import Place, nearest_own

_TESTED = releases.Releases(since=(2, 13), before=(2, 17))
_passed: list[bool] = []  # whether the self-test has, in this process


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

    def __init__(self, journal: Journal | None = None) -> None:
        self.faults = Ledger("findings", journal)
        self.repairs = Ledger("repairs", journal)
        self.result = Rehearsal(findings=self.faults.entries, repairs=self.repairs.entries)

    def enter(self, stack: ExitStack, rehearses: bool, repair_for: str | None) -> None:
        """The repairs lie on top of the stand-in, as they would on a real device."""
        from .card.install import repairing
        from .stand_in.install import stand_in

        if rehearses:
            stack.enter_context(stand_in(self.faults))
        if repair_for is not None:
            stack.enter_context(repairing(repair_for, self.repairs))

    def record_counts(self) -> None:
        self.faults.record_counts()
        self.repairs.record_counts()


def conclude(result: Rehearsal, facts: Facts, start: Place | None, succeeded: bool) -> None:
    """Give the verdict. `start` is the first line of what was rehearsed, if anything was."""
    result.used_mps = facts.used_mps
    if succeeded and start is not None and not facts.used_mps:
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
