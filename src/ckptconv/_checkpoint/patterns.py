"""Matching the paths that a user gives."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from .._errors import OptionError
from .weights import unquoted

PATHS_TO_SUGGEST_FROM = 20_000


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


def file_patterns(patterns: Iterable[str], name: str) -> list[str]:
    """The patterns that match a model's file. A wildcard needs a folder, or `*bias` might."""
    return [p for p in patterns if p == name or ("/" in p and ":" not in p and matches(p, name))]


class Matches:
    """Which of the user's patterns have matched anything, in any part of a model."""

    def __init__(self) -> None:
        self._used: set[tuple[str, str]] = set()
        self._paths: dict[str, list[str]] = {}

    def note(self, flag: str, used: Iterable[str], paths: Iterable[str] = ()) -> None:
        """Record the patterns that matched, and `paths` to suggest for any that never does."""
        self._used.update((flag, pattern) for pattern in used)
        self._paths.setdefault(flag, []).extend(itertools.islice(paths, PATHS_TO_SUGGEST_FROM))

    def require(self, flag: str, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            if (flag, pattern) not in self._used:
                raise no_match(flag, pattern, self._paths.get(flag, ()))


def _dots(path: str) -> list[int]:
    return [at for at, char in enumerate(path.partition('["')[0]) if char == "." and at][:8]


def is_inside(path: str, parent: str) -> bool:
    """Whether `path` is `parent` or leads through it."""
    return path == parent or not parent or path.startswith((f"{parent}.", f'{parent}["'))


def no_match(flag: str, pattern: str, paths: Iterable[str]) -> OptionError:
    import difflib

    some = itertools.islice(paths, PATHS_TO_SUGGEST_FROM)
    known = {path: None for path in some if 0 < len(path) < 200}
    parents = (path[:at] for path in list(known)[:2000] for at in _dots(path))
    known |= dict.fromkeys(parents)  # in a flat state dict, a prefix can be meant too
    word = pattern.strip("*.")
    near = [path for path in known if word and word in path][:3]
    near = near or difflib.get_close_matches(word, known, 3, 0.5)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return OptionError(
        "no-match", f"{flag} {pattern} matches nothing.{hint} `ckptconv inspect` lists the paths."
    )
