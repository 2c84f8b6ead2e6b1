"""Findings as text: alike ones are printed once, with their places."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .._report import Finding
from .._tables.findings import FINDINGS
from .terminal import Line, count, some

COLOURS = {"blocker": "red", "warning": "yellow", "note": "blue"}
_COUNTED = re.compile(r"([\d,]+) values? (.*)")
_GROUPS = 20
_ADVICE_PER_GROUP = 4


def findings_text(findings: list[Finding]) -> Iterator[Line]:
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        message = "" if FINDINGS[finding.code].varies else finding.message
        groups.setdefault((finding.severity, finding.code, message), []).append(finding)
    for group in list(groups.values())[:_GROUPS]:
        yield from _group_text(group)
    if len(groups) > _GROUPS:
        yield from (Line(), Line(f"And {len(groups) - _GROUPS:,} more (--json lists them)."))


def _group_text(group: list[Finding]) -> Iterator[Line]:
    first = group[0]
    yield Line()
    yield Line(f": {_headline(group)}", f"{first.severity}[{first.code}]", COLOURS[first.severity])
    for advice in list(dict.fromkeys(finding.help for finding in group))[:_ADVICE_PER_GROUP]:
        yield from _places([finding for finding in group if finding.help == advice], first)
        text, has_command, command = advice.partition(" ckptconv convert ")
        yield Line(f"  help: {text}", wrap=8)
        if has_command:
            yield Line(f"    ckptconv convert {command}", wrap=None)


def _headline(group: list[Finding]) -> str:
    """The group's message. Where each finding counts values, their sum is given."""
    messages = (finding.message for finding in group if finding.message[:1].isdigit())
    counted = [match for message in messages if (match := _COUNTED.match(message))]
    if len(counted) < 2:
        return group[0].message
    total = sum(int(match[1].replace(",", "")) for match in counted)
    return f"{total:,} values in {count(len(counted), 'tensor')} {counted[0][2]}"


def _places(group: list[Finding], first: Finding) -> Iterator[Line]:
    def is_alike(finding: Finding) -> bool:
        return finding.message == first.message or _COUNTED.match(finding.message) is not None

    alike = [f.path for f in group if is_alike(f) and f.path != "."]
    others = [f.path for f in group if not is_alike(f)]
    names_all = first.code == "overflow" and first.severity == "blocker"  # each needs a --keep
    for label, paths in (("at", alike), ("likewise", others)):
        if names_all:
            rows = [", ".join(paths[start : start + 10]) for start in range(0, len(paths), 10)]
        else:
            rows = [some(paths, 3)] if paths else []
        yield from (Line(f"  {label}: {row}", wrap=6) for row in rows)
