"""Printing. Whatever came from a file is escaped here, so that it stays text."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from .._shell import is_visible

_COLOURS = {
    "bold": "1",
    "dim": "2",
    "red": "1;31",
    "green": "1;32",
    "yellow": "1;33",
    "blue": "1;34",
}
_LONGEST = 2000  # the characters printed of any one text
_WIDEST_COLUMN = 60
_status: list[str] = []  # the characters of the status line that is showing


class Line(NamedTuple):
    """`head` takes the colour. On a terminal, long text folds at the indentation `wrap`."""

    text: str = ""
    head: str = ""
    colour: str = "bold"
    wrap: int | None = 2  # None for what must stay one line, such as code


def escaped(text: str) -> str:
    if len(text) > _LONGEST:
        text = text[:_LONGEST] + "..."
    if text.isprintable():
        return text
    return "".join(c if is_visible(c) else ascii(c)[1:-1] for c in text)


def columns() -> int:
    return max(shutil.get_terminal_size((100, 24)).columns, 40)


def _format(line: Line, on_terminal: bool) -> str:
    head = escaped(line.head)
    text = head + escaped(line.text)
    if line.wrap is not None and on_terminal:
        import textwrap

        indent = " " * line.wrap
        text = textwrap.fill(
            text,
            min(columns(), 100) - 1,
            subsequent_indent=indent,
            break_long_words=False,  # a path can then be copied
            break_on_hyphens=False,
        )
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if head and on_terminal and not plain and text.startswith(head):
        text = f"\x1b[{_COLOURS[line.colour]}m{head}\x1b[0m{text[len(head) :]}"
    return text


def show(lines: Iterable[Line], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    on_terminal = stream is not None and stream.isatty()
    write("".join(_format(line, on_terminal) + "\n" for line in lines), stream)


def show_status(text: str) -> None:
    """One line on stderr, which the next one or any other output replaces."""
    text = text[: columns() - 1] if text else ""
    if text or _status:
        _write("\r" + text.ljust(len(_status)) + "\r", sys.stderr)
    _status[:] = text


def write(text: str, stream: TextIO | None = None) -> None:
    show_status("")
    _write(text, stream)


def _write(text: str, stream: TextIO | None) -> None:
    """A reader that has gone away (`| head`) stops the printing, not the work."""
    stream = stream or sys.stdout
    if stream is None:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError) and stream is sys.stdout:
            write(f"error: Cannot print the result: {error.strerror}.\n", sys.stderr)
            raise SystemExit(2) from None


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if number < 999.5:
            return f"{number:.3g} {unit}"
        number /= 1000
    return f"{number:.3g} TB"


def some(names: list[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def table(rows: list[list[str]], indent: int = 2) -> list[Line]:
    """For stdout. On a terminal it is made to fit; in a pipe every row stays whole."""
    rows = [[escaped(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    room = columns() - 1 - indent if sys.stdout is not None and sys.stdout.isatty() else sys.maxsize
    if widths and (excess := sum(widths) + 2 * len(widths) - 2 - room) > 0:
        widest = widths.index(max(widths))
        widths[widest] = max(widths[widest] - excess, 0)
    lines = (line for row in rows for line in _fitted(row, widths, room))
    return [Line(" " * indent + line, wrap=None) for line in lines]


def _fitted(row: list[str], widths: list[int], room: int) -> list[str]:
    """A row that is too long continues below, as names are of more use whole."""
    aligned = "  ".join(map(str.ljust, row, widths)).rstrip()
    if len(aligned) <= room:
        return [aligned]
    lines = [_shortened(row[0], room)]
    for cell in filter(None, row[1:]):
        if len(lines[-1]) + 2 + len(cell) <= room:
            lines[-1] += f"  {cell}"
        else:
            lines.append("    " + _shortened(cell, room - 4))
    return lines


def _shortened(text: str, room: int) -> str:
    start = room // 3
    return text if len(text) <= room else f"{text[:start]}...{text[start + 3 - room :]}"
