"""What one rehearsal has seen, and what each of its threads is in the middle of."""

from __future__ import annotations

import os
import warnings
from functools import partial

from torch import Tensor

from ..._tables.findings import BLOCKER, WARNING
from ..calls import Args, Function, Keywords, tensors_in
from ..findings import faults, places, probes
from ..findings.faults import Fault
from ..findings.ledger import Ledger
from ..findings.places import Place
from .marks import made_at
from .randomness import Randomness
from .unmoved import Unmoved, tensors_of, unmoved_module


class Stage:
    def __init__(self) -> None:
        self.ledgers: list[Ledger] = []  # a block that is rehearsed inside a rehearsal adds one
        self.heeds_probes = True
        self.unmoved = Unmoved()
        self.randomness = Randomness(partial(self.report, faults.CHECKPOINT_RANDOM))
        setting = os.environ.get(faults.FALLBACK_SETTING, "")  # torch reads it once, as a number
        self._falls_back = setting.strip().isdecimal() and int(setting) != 0
        self._warned: set[str] = set()

    def note(self, fact: str, value: object = True) -> None:
        for ledger in self.ledgers:
            ledger.note(fact, value)

    def fault(self, fault: Fault, made: Place | None = None, place: Place | None = None) -> None:
        """It returns, for the program to go on as if corrected, unless the program expects it."""
        place = place or places.here()
        if self.heeds_probes and probes.is_expected(fault):
            self.report(fault, place, WARNING, made)
            raise fault.error(fault.message)
        if fault.code == "cuda":
            self.note("used_mps")
        self.report(fault, place, BLOCKER, made)

    def report(
        self, fault: Fault, place: Place, severity: str = BLOCKER, made: Place | None = None
    ) -> None:
        """For a fault that raises nothing on a Mac, this is all."""
        for ledger in self.ledgers:
            ledger.add(fault, place, severity, made)

    def stray(self, tensor: Tensor, fault: Fault) -> None:
        if (known := self.unmoved.fault_of(tensor)) is not None:
            self.fault(known[0], None, known[1])
        elif (found := unmoved_module(tensor)) is None:
            self.fault(fault, made_at(tensor))
        else:
            module, advice = found
            fault, place = fault._replace(help=advice), places.here()
            self.fault(fault, made_at(tensor), place)  # a probe ends here, and excuses nothing more
            self.unmoved.add(list(tensors_of(module)), (fault, place))

    def missing_kernel(self, name: str) -> None:
        if not self._falls_back:
            self.fault(faults.saying(faults.NO_KERNEL, name))
        elif name not in self._warned:  # as torch does
            self._warned.add(name)
            warnings.warn(f"The operator 'aten::{name}' {faults.FALLBACK_WARNING}.", stacklevel=1)


class Call:
    """One call of the program into torch's C++, which may run many operators."""

    __slots__ = ("args", "func", "is_judged", "is_mixed", "kwargs", "needs_a_look", "on_mps")

    def __init__(self, func: Function, args: Args, kwargs: Keywords) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.on_mps = False  # whether the program asked for a new tensor there
        self.is_judged = False  # whether its operands' devices have been
        self.is_mixed = False
        self.needs_a_look = False  # whether its results may be unsettled, or more than MPS holds

    def tensors(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))


class ThreadState:
    __slots__ = ("call", "is_loading", "is_scripted", "is_tracing")

    def __init__(self) -> None:
        self.call: Call | None = None
        self.is_loading = False
        self.is_scripted = False
        self.is_tracing = False
