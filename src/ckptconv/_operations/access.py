"""An output is no more readable than its source, nor than what it replaces."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .._streaming.atomic import Access
from .steps import Work


def _statuses(paths: Iterable[Path]) -> list[os.stat_result]:
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(os.stat(path))
    return found


def _sources(work: Work) -> list[os.stat_result]:
    """A model on the Hub has no permissions here. Its copy in the cache is not the source."""
    if not work.source.is_local:
        return []
    return _statuses([work.source.whole]) + _above(work) + [f.status for f in work.files.opened]


def _above(work: Work) -> list[os.stat_result]:
    """A private folder in a searched tree keeps what is in it private."""
    return _statuses(work.source.path.parents[: work.source.depth])


def access_of_file(work: Work, output: Path) -> Access:
    """For an output file that draws on the whole source."""
    statuses = _sources(work) + _statuses([output])
    return lambda _: statuses


def access_of_folder(work: Work, output: Path) -> Access:
    """Each file and folder follows its namesake in the source, if it has one."""
    everything = _sources(work)

    def access(name: str) -> list[os.stat_result]:
        namesake = _statuses([work.source.whole / name]) if everything else []
        return (namesake or everything) + _above(work) + _statuses([output / name])

    return access
