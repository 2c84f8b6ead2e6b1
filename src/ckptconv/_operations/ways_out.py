"""Finds the flags that get past a source's blockers, by trying them."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from .._errors import CheckpointError
from .._options import Options
from .._passes.dtypes.losses import report_losses
from .._passes.model.copies import leave_out_blocked_copies
from .._report import Finding, Report, Snippet
from .._shell import UNTYPABLE, path_word
from .._streaming.engine import write_sections
from .._streaming.sections import Gather
from .._tables.findings import BLOCKER
from .._tables.ways import WAYS
from .._trees.source import Source
from .destination import Asked, choose_destination
from .names import cached_repository
from .steps import Work, opened

_MOST_PATHS = 8  # in one command
_MOST_WAYS = 3  # on top of each other
_MOST_MEASURED = 2000
_FROM_DATA = ("overflow", "underflow", "large-integers")


class Advisor:
    def __init__(
        self, source: Source, options: Options, asked: Asked, reads_data: bool = False
    ) -> None:
        self._source = source
        self._options = options
        is_stuck = not (asked.output or asked.out_dir) and cached_repository(Path())
        self._asked = asked._replace(out_dir=Path.home()) if is_stuck else asked
        self._reads_data = reads_data
        self._suspects: set[str] = set()  # the tensors whose data is known to block
        self._try = functools.cache(self._blockers_with)

    def advise(self, report: Report) -> None:
        """Put the ways that work into each blocker's help, and the first into the closing text."""
        blockers = _blockers(report.findings)
        if not blockers:
            report._snippet = Snippet((self._command(self._options),), "To fix it")
            return
        self._suspects = {finding.path for finding in blockers if finding.code in _FROM_DATA}
        names = dict.fromkeys(name for finding in blockers for name in finding._ways)
        tried = {name: self._follow(name, self._options, blockers) for name in names}
        working = {name: options for name, options in tried.items() if options is not None}
        help_for = functools.cache(lambda ways, advice: self._help(ways, advice, working))
        for finding in blockers:
            finding.help = help_for(finding._ways, finding.help)
        if working:
            name, options = next(iter(working.items()))
            report._snippet = Snippet((self._command(options),), WAYS[name].purpose)

    def _follow(
        self, name: str, options: Options, blockers: list[Finding], depth: int = 1
    ) -> Options | None:
        """The options with the way `name` taken, and any more that other blockers then need."""
        taken = _take(name, options, blockers)
        left = None if taken in (None, options) else self._try(taken)
        if taken is None or left is None:
            return None
        if not left:
            return taken
        meant = {(f.code, f.path) for f in blockers if name in f._ways}
        if depth == _MOST_WAYS or meant <= {(f.code, f.path) for f in left}:
            return None
        further = (way for way in left[0]._ways if way not in ("cpu", "best-effort"))
        followed = (self._follow(way, taken, left, depth + 1) for way in further)
        return next(filter(None, followed), None)

    def _blockers_with(self, options: Options) -> list[Finding] | None:
        """The blockers that are left with these options, or None if the command would fail."""
        try:
            place = choose_destination(self._source, options, self._asked)
            if options.best_effort:
                return []
            with opened(self._source, options, place.flag, place.whole, wants_data=False) as work:
                work.run_passes()
                if self._reads_data and not work.blocked:
                    self._measure(work)
                return _blockers(work.all_findings)
        except CheckpointError:
            return None

    def _measure(self, work: Work) -> None:
        """Try the casts that may block: any that already have, or else all from 64 bits."""
        for each in work.parts:
            casts = [
                tensor
                for tensor, change in zip(each.casts, each.cast_changes, strict=True)
                if each.address(change.path) in self._suspects
                or (not self._suspects and tensor.dtype.unit == 8)
            ]
            for tensor in (t for t in casts[:_MOST_MEASURED] if not t.streams):
                tensor.streams = [Gather(tensor.view, tensor.target)]
                write_sections(tensor.streams, None, each.options.clamps)
            report_losses(each)
        leave_out_blocked_copies(work)

    def _help(self, ways: tuple[str, ...], advice: str, working: dict[str, Options]) -> str:
        sentences, own = [], self._options.flags()
        for name in filter(working.__contains__, ways):
            added = [flag for flag in working[name].flags() if flag not in own]
            gone = [flag.split()[0] for flag in own if flag not in working[name].flags()]
            how = f"with {' '.join(added)}" if added else f"without {' or '.join(gone)}"
            sentences.append(f"{WAYS[name].purpose}, convert {how}.")
        otherwise = f"Otherwise, {advice[0].lower()}{advice[1:]}" if sentences else advice
        return " ".join([*sentences, otherwise])

    def _command(self, options: Options) -> str:
        words = [path_word(self._source), *self._asked.flags(), *options.flags()]
        return f"ckptconv convert {' '.join(words)}"


def _blockers(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == BLOCKER]


def _take(name: str, options: Options, blockers: list[Finding]) -> Options | None:
    way = WAYS[name]
    changes = dict(way.options)
    if way.names_in:
        paths = (UNTYPABLE.sub("*", each.path) for each in blockers if name in each._ways)
        named = dict.fromkeys(path.partition(":")[0] if way.names_files else path for path in paths)
        if len(named) > _MOST_PATHS:
            return None
        changes[way.names_in] = (*getattr(options, way.names_in), *named)
    try:
        return replace(options, **changes)
    except CheckpointError:
        return None
