"""Whether a source is ready as it is."""

from __future__ import annotations

from .._options import Options
from .._report import Report
from .._trees.source import Source
from .collector import collector_paused
from .destination import Asked
from .steps import as_it_is
from .ways_out import Advisor


@collector_paused()
def check(source: Source, options: Options) -> Report:
    report = as_it_is(source, options)
    if not report.ready:
        Advisor(source, options, Asked()).advise(report)
    return report
