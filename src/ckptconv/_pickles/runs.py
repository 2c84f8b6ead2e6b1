"""Reads many like opcodes at once, as in a history of losses or a vocabulary."""

from __future__ import annotations

import functools
import itertools
import re
import struct

_FLOATS = re.compile(rb"(?:G.{8})*", re.DOTALL)
_EACH_FLOAT = struct.Struct(">xd")
_STRING_START = re.compile("X.\0\0\0", re.DOTALL)


@functools.cache
def _strings() -> re.Pattern[str]:
    """Short and printable, so that nothing inside one looks like the start of the next."""
    sized = (rf"\x{size:02x}\0\0\0[ -~]{{{size}}}" for size in range(1, 25))
    return re.compile(f"(?:X(?:{'|'.join(sized)}))*")


def floats_at(data: bytes, pos: int) -> tuple[list[float], int]:
    """The BINFLOATs that start there, if any, and the position after them."""
    run = found[0] if (found := _FLOATS.match(data, pos)) else b""
    return list(itertools.chain.from_iterable(_EACH_FLOAT.iter_unpack(run))), pos + len(run)


def strings_at(text: str, pos: int) -> tuple[list[str], int]:
    """The same for BINUNICODEs. `text` is the data as Latin-1."""
    run = found[0] if (found := _strings().match(text, pos)) else ""
    return _STRING_START.split(run)[1:], pos + len(run)
