"""Where a program stopped, and whether the fault was its own or ours."""

from __future__ import annotations

import functools
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple, NoReturn

from . import places
from .explanations import explanation, fault_behind
from .faults import Fault
from .places import Owner, Place

# Our code passes a call on only under these names, so an error from any other line is our own.
_PASSES_ON = re.compile(
    r"\b(compile|exec|func|original|hook|run|real|_read|redispatch_function|past_modes|decompose)\("
    r"|(original|_real)[.,]|^raise |^yield|raise_error"
)
_IN_A_CHILD = re.compile(r'File "([^"\n]+)", line (\d+)')  # a traceback that an error quotes
_ABOUT_A_CHILD = ("CalledProcessError", "ChildFailedError", "ProcessExitedException")
_exits: list[Place] = []  # the last call of sys.exit, if it was for a failure


class Failure(NamedTuple):
    place: Place  # the innermost line of the program
    explanation: str = ""
    our_line: str = ""  # where our own code went wrong, if it did
    is_secondhand: bool = False  # whether it may only pass on a child's failure
    source: str = ""  # the text of its place
    fault: Fault | None = None


def watch_endings() -> None:
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback
    original = sys.exit

    @functools.wraps(original)
    def exit(status: object = None, /) -> NoReturn:
        _exits[:] = [places.nearest_own()] if status else []
        original(status)  # type: ignore[arg-type]

    sys.exit = exit


def last_failure() -> Failure | None:
    """As the process exits. Python keeps an error that nothing caught, whatever the excepthook."""
    error, steps = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if isinstance(error, Exception) and not _exits:  # pytest keeps its last one there too
        return describe(error, steps)
    is_own = _exits and not places.is_installed(_exits[0].file)
    return Failure(_exits[0], is_secondhand=True) if is_own else None


def describe(error: BaseException, steps: TracebackType | None) -> Failure:
    text = "".join(traceback.format_exception_only(error)).strip()
    lines = [
        Place(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(steps)
        if places.owner_of(frame) is Owner.PROGRAM
    ]
    quoted = (Place(file, int(line)) for file, line in _IN_A_CHILD.findall(text))
    lines += [place for place in quoted if places.owner_of_file(place.file, "") is Owner.PROGRAM]
    place = lines[-1] if lines else Place("", 0)
    if (ours := _our_line(error, steps)) is not None:
        return Failure(place, our_line=f"{os.path.basename(ours.file)}:{ours.line}")
    if type(error).__name__ in _ABOUT_A_CHILD:
        return Failure(place, is_secondhand=True)
    if isinstance(error, SyntaxError):
        return Failure(Place(error.filename or "", error.lineno or 0))
    said = _headline(text)
    return Failure(place, explanation(said), fault=fault_behind(said) if place.file else None)


def _headline(text: str) -> str:
    """An error's first line. If it quotes a child's traceback, that of the child's error."""
    lines = text.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line[:1].strip()), "")


def chief_failure(failures: list[Failure]) -> Failure | None:
    """The last one, unless that only passes on an earlier one."""
    placed = [failure for failure in failures if failure.place.file or failure.our_line]
    firsthand = [failure for failure in placed if not failure.is_secondhand]
    return (firsthand or placed)[-1] if placed else None


def _our_line(error: BaseException, steps: TracebackType | None) -> Place | None:
    frames = list(traceback.walk_tb(steps))
    ours = [at for at, (frame, _) in enumerate(frames) if _is_watching(frame.f_globals)]
    if not ours or not isinstance(error, Exception):
        return None
    frame, line = frames[ours[-1]]
    place = Place(frame.f_code.co_filename, line)
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, RecursionError)
    is_torchs &= all(places.owner_of(inner) is Owner.TORCH for inner, _ in frames[ours[-1] :])
    return None if is_torchs or _PASSES_ON.search(place.source) else place


def _is_watching(names: dict[str, object]) -> bool:
    return str(names.get("__name__")).startswith("ckptconv._programs.")


def _print_traceback(
    kind: type[BaseException], error: BaseException, steps: TracebackType | None
) -> None:
    """Without our own frames, unless the fault is ours."""
    if _our_line(error, steps) is None:
        kept = [step for step in _each(steps) if not _is_watching(step.tb_frame.f_globals)]
        steps = None
        for step in reversed(kept):
            steps = TracebackType(steps, step.tb_frame, step.tb_lasti, step.tb_lineno)
    sys.__excepthook__(kind, error.with_traceback(steps), steps)


def _each(steps: TracebackType | None) -> Iterator[TracebackType]:
    while steps is not None:
        yield steps
        steps = steps.tb_next
