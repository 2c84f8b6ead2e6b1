"""What one rehearsal has seen, and what each of its threads is in the middle of."""

from __future__ import annotations

import os
import warnings
from functools import partial

from torch import Tensor

from ..._tables.findings import BLOCKER, WARNING
from ..calls import Args, Function, Keywords, tensors_in
from ..findings import choices, faults, places, probes
from ..findings.faults import Fault
from ..findings.ledger import Ledger
from ..findings.places import Place
from .marks import made_at
from .randomness import Randomness
from .unmoved import Unmoved, tensors_of, unmoved_module
from .witness import Witness


class Stage:
    """Without `has_limits` it judges nothing, and only keeps track of where each tensor is."""

    def __init__(self, has_limits: bool) -> None:
        self.has_limits = has_limits
        self.cuda_made_at: Place | None = None  # the last line that made a torch.device of it
        self._questions: set[Place] = set()  # the lines that were told that there is CUDA
        self.ledgers: list[Ledger] = []  # a block that is rehearsed inside a rehearsal adds one
        self.forked_from: int | None = None  # the process that used MPS, and then forked
        self.heeds_probes = True
        self.unmoved = Unmoved()
        self.witness = Witness()
        self.randomness = Randomness(partial(self.report, faults.CHECKPOINT_RANDOM))
        setting = os.environ.get(faults.FALLBACK_SETTING, "")  # torch reads it once, as a number
        self._falls_back = setting.strip().isdecimal() and int(setting) != 0
        self._warned: set[str] = set()

    def note(self, fact: str, value: object = True) -> None:
        for ledger in self.ledgers:
            ledger.note(fact, value)

    def fault(self, fault: Fault, made: Place | None = None, place: Place | None = None) -> None:
        """It returns, for the program to go on as if corrected, unless the program expects it."""
        if not self.has_limits:
            return
        place = place or places.here()
        self.witness.fault(fault)
        if fault is faults.CUDA and self._is_cured_by_a_question(place):
            self.note("used_mps")
            self.note("took_the_offer")
            return
        if self.heeds_probes and probes.is_expected(fault):
            self.report(fault, place, WARNING, made)
            raise fault.error(fault.message)
        if fault.code == "cuda":
            self.note("used_mps")
            self.note("took_the_offer")
        if fault is faults.CUDA and not choices.spells_cuda(place):
            choice = choices.where_cuda_was_chosen(self.cuda_made_at)
            made = choice.place if choice else None
        self.report(fault, place, BLOCKER, made)

    def is_cuda_available(self, is_a_count: bool = False) -> bool:
        """A program that knows no other GPU is told yes, to find the faults behind its question."""
        if places.direct_caller() is not places.Owner.PROGRAM or not self.has_limits:
            return False
        place = places.nearest_own()
        if not is_a_count:
            self.note("cuda_asked", place)
        if place in self._questions:
            return True
        if choices.hides_the_card() or choices.only_guards(place) or choices.knows_of_mps():
            return False
        if not (is_a_count and self._questions):
            self.report(faults.KNOWS_ONLY_CUDA, place)
        self._questions.add(place)
        return True

    def _is_cured_by_a_question(self, place: Place) -> bool:
        """Whether this use of CUDA would use mps, once those lines had been corrected."""
        if not self._questions or choices.spells_cuda(place):
            return place in self._questions
        choice = choices.where_cuda_was_chosen(self.cuda_made_at)
        return choice is None or choice.is_conditional

    def report(
        self, fault: Fault, place: Place, severity: str = BLOCKER, made: Place | None = None
    ) -> None:
        """For a fault that raises nothing on a Mac, this is all."""
        if self.has_limits:
            for ledger in self.ledgers:
                ledger.add(fault, place, severity, made)

    def stray(self, tensor: Tensor, fault: Fault) -> None:
        if not self.has_limits:
            return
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
        elif self.has_limits and name not in self._warned:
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
