"""A torch archive with other bytes before it, as a careless upload or download leaves one."""

from __future__ import annotations

import pickle
import re

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._trees.source import Input
from . import archive
from .reader import Reader

_SEARCHED = 1 << 16
_PICKLE_STARTS = (pickle.PROTO, b"L119547")  # the second is torch's magic number, below protocol 2
_FIRST_MEMBER = (
    rb"PK\x03\x04.{26}[^/\0]{1,255}/(data[./]|code/|constants|extra/|version|byteorder|\.)"
)


def _start(found: Input) -> int:
    """Where the archive begins, or 0 if there is none. One that a pickle holds does not count."""
    if found.head.startswith(_PICKLE_STARTS):
        return 0
    start = found.blob.read(0, _SEARCHED)
    match = re.search(_FIRST_MEMBER, start, re.DOTALL)
    return match.start() if match and b"c_codecs\n" not in start[: match.start()] else 0


def _read(found: Input, context: Context) -> Checkpoint:
    rest = found.blob.after(_start(found))
    return archive.unwrapped(rest, "zip with leading bytes", context)


READER = Reader(lambda found: _start(found) > 0, _read)
