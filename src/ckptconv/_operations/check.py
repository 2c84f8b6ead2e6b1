"""Whether a source is ready as it is."""

from __future__ import annotations

from .._options import Options
from .._report import Report
from .._trees.source import Source
from .collector import collector_paused
from .steps import opened


@collector_paused()
def check(source: Source, options: Options) -> Report:
    with opened(source, options, wants_data=False) as work:
        for conversion in work.parts:
            conversion.only_checks = True
        work.run_passes()
        work.files.confirm_unchanged()
        return work.report()
