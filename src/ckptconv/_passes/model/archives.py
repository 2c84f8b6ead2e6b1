"""An embedded archive keeps its bytes unless something inside it changes."""

from __future__ import annotations

import bisect

from ..conversion import Conversion


def mark_changed(conversion: Conversion) -> None:
    if not (sites := conversion.inventory.archives):
        return
    edits = (path for change in conversion.changes for path in (change.path, *change.aliases))
    changed = sorted((*edits, *conversion.omitted))
    for site in sites:
        site.node.changed |= conversion.device != "cpu" or _any_inside(changed, site.path)


def _any_inside(paths: list[str], path: str) -> bool:
    """Whether one of the sorted `paths` is `path` or lies under it."""

    def first_from(start: str) -> str:
        at = bisect.bisect_left(paths, start)
        return paths[at] if at < len(paths) else ""

    if not paths:
        return False
    starts = [path + mark for mark in ".:["] if path else [""]
    return first_from(path) == path or any(first_from(each).startswith(each) for each in starts)
