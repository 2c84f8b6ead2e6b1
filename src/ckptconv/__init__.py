"""Make a PyTorch checkpoint load on a Mac, without the model's code.

The names here are the public API. Every other module is private.
"""

from ._api import check, convert, diff, inspect, load, rehearse, repair
from ._errors import CheckpointError, NotReady, OptionError, ReadError, WriteError
from ._report import Change, Finding, Report
from ._results import Diff, Inspection
from ._version import __version__

__all__ = [
    "Change",
    "CheckpointError",
    "Diff",
    "Finding",
    "Inspection",
    "NotReady",
    "OptionError",
    "ReadError",
    "Report",
    "WriteError",
    "__version__",
    "check",
    "convert",
    "diff",
    "inspect",
    "load",
    "rehearse",
    "repair",
]
