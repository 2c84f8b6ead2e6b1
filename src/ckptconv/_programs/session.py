"""One rehearsal or one repaired run, from its start to its result."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from .._errors import CheckpointError
from .._results import Rehearsal
from .._tables.findings import BLOCKER
from .findings import faults
from .findings.ledger import Ledger
from .findings.places import Place, nearest_own

if TYPE_CHECKING:
    from .stand_in.stage import Stage

_tried: list[bool] = []


def require_torch() -> None:
    """Whatever goes wrong on the way, the cause is a torch that differs from those we know."""
    import torch

    try:
        from .stand_in.install import try_out

        _tried[:] = _tried or [try_out()]
        why = "" if _tried[0] else "a trial gave other findings than it should"
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
    if why:
        raise CheckpointError(
            "torch-unsupported",
            f"torch {torch.__version__} is too old or too changed for this ({why}). It is tested "
            "with torch 2.13 to 2.16: install one of those, or a newer ckptconv.",
        )


class Session:
    def __init__(self, start: Place) -> None:
        self.result = Rehearsal()
        self.stage: Stage | None = None
        self._start = start
        self._faults, self._repairs = Ledger(self.result.findings), Ledger(self.result.repairs)
        self._uses_before = 0

    def enter(self, stack: ExitStack, rehearses: bool, repair_for: str | None) -> None:
        """The repairs lie on top of the stand-in, as they would on a real device."""
        from .card.install import repairing
        from .stand_in.install import stand_in

        if rehearses:
            self.stage = stack.enter_context(stand_in(self._faults))
            self._uses_before = self.stage.uses
        if repair_for is not None:
            stack.enter_context(repairing(repair_for, self._repairs))

    def finish(self, succeeded: bool) -> Rehearsal:
        result, stage = self.result, self.stage
        result.used_mps = stage is not None and stage.uses > self._uses_before
        if succeeded and stage is not None and not result.used_mps:
            self._faults.add(faults.NEVER_USED, stage.cuda_asked or self._start)
        result.ready = succeeded and not any(f.severity == BLOCKER for f in result.findings)
        return result


@contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    """For a block of a running program."""
    require_torch()
    session, succeeded = Session(nearest_own()), False
    with ExitStack() as stack:
        session.enter(stack, rehearses=True, repair_for=None)
        assert session.stage is not None
        session.stage.read_settings()
        try:
            yield session.result
            succeeded = True
        finally:
            session.finish(succeeded)


def allow_fallback() -> None:
    """Before torch is imported."""
    os.environ.setdefault(faults.FALLBACK_SETTING, "1")
