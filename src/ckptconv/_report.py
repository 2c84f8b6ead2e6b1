"""What a conversion or a check found. The text and the JSON both render this."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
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
        return {
            "code": self.code,
            "severity": self.severity,
            "path": self.path,
            "message": self.message,
            "help": self.help,
        }


class Snippet(NamedTuple):
    """What to paste next: Python that loads the output, or a command that gets past a blocker."""

    lines: tuple[str, ...] = ()
    remark: str = ""


@dataclass(kw_only=True)
class Report:
    """The result of `convert` or `check`. docs/python.md describes each field."""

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
    _shared_size: int = field(default=0, init=False, repr=False, compare=False)  # with the source

    def to_dict(self) -> dict[str, Any]:
        changes = [change.to_dict() for change in self.changes]
        findings = [finding.to_dict() for finding in self.findings]
        return public_fields(self) | {"changes": changes, "findings": findings}

    def to_json(self) -> str:
        return as_json(public_fields(self))


def public_fields(report: Report) -> dict[str, Any]:
    """Its changes and findings stay objects, as dicts of them all would take far more memory."""
    own = {name: value for name, value in vars(report).items() if not name.startswith("_")}
    return {"schema_version": SCHEMA_VERSION, **own}


as_json = json.JSONEncoder(
    check_circular=False, allow_nan=False, default=lambda item: item.to_dict()
).encode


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
