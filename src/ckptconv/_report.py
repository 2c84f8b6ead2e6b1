"""What a conversion or a check found. The text and the JSON both render this."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any, NamedTuple

SCHEMA_VERSION = 1


@dataclass(slots=True)
class Change:
    """One fix. Only casts have a shape and statistics; unmeasured ones are None."""

    kind: str
    path: str
    from_: str
    to: str
    aliases: tuple[str, ...] = ()
    shape: tuple[int, ...] | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    overflow: int | None = None
    underflow: int | None = None

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "kind": self.kind,
            "path": self.path,
            "from": self.from_,
            "to": self.to,
        }
        if self.shape is not None:
            result["shape"] = list(self.shape)
            result["max_abs_error"] = self.max_abs_error
            result["max_rel_error"] = self.max_rel_error
            result["overflow"] = self.overflow
            result["underflow"] = self.underflow
        if self.aliases:
            result["aliases"] = list(self.aliases)
        return result


@dataclass(slots=True)
class Finding:
    """Something that was not fixed. `severity` is `blocker`, `warning` or `note`."""

    code: str
    severity: str
    path: str
    message: str
    help: str
    _ways: tuple[str, ...] = field(default=(), repr=False, compare=False)  # not yet tried

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__ if name != "_ways"}


class Snippet(NamedTuple):
    """What to paste next: Python that loads the output, or a command that gets past a blocker."""

    lines: tuple[str, ...] = ()
    remark: str = ""


@dataclass(kw_only=True)
class Report:
    """The result of `convert` or `check`. docs/report.md describes each field."""

    source: str
    output: str | None = None
    target: str
    ready: bool
    convertible: bool
    written: bool = False
    up_to_date: bool = False
    verified: bool = False
    source_format: str
    output_format: str | None = None
    tensors: int
    selected: str | None = None
    changes: list[Change] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    weights_only: bool
    source_size: int | None = None
    output_size: int | None = None
    _snippet: Snippet = field(default=Snippet(), init=False, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        result = {"schema_version": SCHEMA_VERSION, **vars(self)}
        result.pop("_snippet", None)
        result["changes"] = [change.to_dict() for change in self.changes]
        result["findings"] = [finding.to_dict() for finding in self.findings]
        return result

    def to_json(self) -> str:
        return "".join(json_pieces(self))


def json_pieces(report: Report, more: dict[str, Any] | None = None) -> Iterator[str]:
    """`to_dict` as JSON, never all in memory. With `more` fields it is laid out for a file."""
    fields = {"schema_version": SCHEMA_VERSION, **vars(report), **(more or {})}
    fields.pop("_snippet", None)
    outer, inner = ("", "") if more is None else ("\n  ", "\n    ")
    lead = "{" + outer
    for key, value in fields.items():
        yield f'{lead}"{key}": '
        lead = "," + (outer or " ")
        if key not in ("changes", "findings") or not value:
            yield json.dumps(value, allow_nan=False)
            continue
        spell, between = _change_json if key == "changes" else _finding_json, "," + (inner or " ")
        for start in range(0, len(value), 1000):
            items = between.join(map(spell, value[start : start + 1000]))
            yield (between if start else "[" + inner) + items
        yield outer + "]"
    yield outer[:1] + "}" + outer[:1]


def _change_json(change: Change) -> str:
    """What like tensors share is spelled once."""
    if change.aliases or change.shape is None:
        return json.dumps(change.to_dict(), allow_nan=False)
    before, after = _around_path(change.kind, change.from_, change.to, tuple(change.shape))
    numbers = (
        f', "max_abs_error": {change.max_abs_error!s}, "max_rel_error": {change.max_rel_error!s}'
        f', "overflow": {change.overflow!s}, "underflow": {change.underflow!s}}}'
    )
    if numbers.count("n") > 1:  # besides that of "underflow": None, inf or nan
        numbers = numbers.replace("None", "null")
        if "inf" in numbers or "nan" in numbers:
            raise ValueError(f"JSON cannot hold the errors of {change.path}")
    return f"{before}{_quoted(change.path)}{after}{numbers}"


@functools.lru_cache(1024)
def _around_path(kind: str, old: str, new: str, shape: tuple[int, ...]) -> tuple[str, str]:
    after = json.dumps({"from": old, "to": new, "shape": shape})
    return f'{{"kind": {_quoted(kind)}, "path": ', f", {after[1:-1]}"


def _finding_json(finding: Finding) -> str:
    before, after = _around_place(finding.code, finding.severity, finding.message, finding.help)
    return before + _quoted(finding.path) + after


@functools.lru_cache(64)
def _around_place(code: str, severity: str, message: str, advice: str) -> tuple[str, str]:
    before = json.dumps({"code": code, "severity": severity})
    after = json.dumps({"message": message, "help": advice})
    return f'{before[:-1]}, "path": ', f", {after[1:]}"


def report_from_dict(data: dict[str, Any]) -> Report:
    """The inverse of `Report.to_dict`. Raises KeyError or TypeError for anything else."""
    known = {f.name: data[f.name] for f in dataclasses.fields(Report) if f.init and f.name in data}
    known["findings"] = [Finding(**finding) for finding in data["findings"]]
    known["changes"] = [_change_from_dict(dict(change)) for change in data["changes"]]
    return Report(**known)


def _change_from_dict(data: dict[str, Any]) -> Change:
    data["from_"] = data.pop("from")
    data |= {key: tuple(data[key]) for key in ("aliases", "shape") if key in data}
    return Change(**data)
