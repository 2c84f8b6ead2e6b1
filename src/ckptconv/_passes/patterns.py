"""Matching the paths that a user gives."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from .._errors import OptionError


def unquoted(path: str) -> str:
    return path.replace('["', ".").replace('"]', "").removeprefix(".") if '["' in path else path


def matches(pattern: str, path: str) -> bool:
    """`*` is the only wildcard, and crosses dots. A pattern without quotes ignores them."""
    if '["' not in pattern:
        path = unquoted(path)
    if "*" not in pattern:
        return path == pattern
    first, *middle, last = pattern.split("*")
    at = len(first) if path.startswith(first) else -1
    for piece in middle:
        if at < 0 or (at := path.find(piece, at)) < 0:
            return False
        at += len(piece)
    return 0 <= at <= len(path) - len(last) and path.endswith(last)


def covers(pattern: str, path: str) -> bool:
    """Whether the pattern matches the path or something that it is inside."""
    return matches(pattern, path) or matches(f"{pattern}.*", path)


def no_match(flag: str, pattern: str, paths: Iterable[str]) -> OptionError:
    import difflib

    known = {path: None for path in itertools.islice(paths, 20_000) if 0 < len(path) < 200}
    word = pattern.strip("*.")
    near = [path for path in known if word and word in path][:3]
    near = near or difflib.get_close_matches(word, known, 3, 0.5)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return OptionError(
        "no-match", f"{flag} {pattern} matches nothing.{hint} `ckptconv inspect` lists the paths."
    )
