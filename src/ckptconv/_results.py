"""What `inspect`, `diff` and `rehearse` return."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from ._report import SCHEMA_VERSION, Finding


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Finding):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return value


class _Result:
    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, **_plain(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)


@dataclass(slots=True)
class TensorInfo:
    path: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    layout: str
    bytes: int
    aliases: tuple[str, ...]


@dataclass(slots=True)
class TreeRow:
    path: str
    depth: int
    summary: str


@dataclass(kw_only=True)
class Inspection(_Result):
    """The result of `inspect`. docs/python.md describes each field."""

    source: str
    format: str
    size: int
    tensors: list[TensorInfo]
    dtypes: dict[str, int]
    devices: dict[str, int]
    tree: list[TreeRow]
    findings: list[Finding]
    imports: list[str]
    weights_only: bool
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class TensorDiff:
    """The errors and the count are None where the two cannot be compared value by value."""

    path: str
    dtype_a: str
    dtype_b: str
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]
    mismatched: int | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None


@dataclass(kw_only=True)
class Diff(_Result):
    """The result of `diff`. docs/python.md describes each field."""

    a: str
    b: str
    equal: bool = True
    compared: str = "paths"
    identical: int = 0
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: list[TensorDiff] = field(default_factory=list)
    within_tolerance: list[TensorDiff] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


@dataclass(slots=True)
class ProgramFinding:
    """A fault or a repair at one line of a program. `source` is the text of that line."""

    code: str
    severity: str
    file: str
    line: int
    message: str
    help: str
    count: int
    source: str
    cell: int | None = None  # in a notebook, whose lines count from the top of their cell
    cause: str = ""  # another line, as FILE:LINE, whose edit would cure it


@dataclass(kw_only=True)
class Rehearsal(_Result):
    """The result of `rehearse`. docs/python.md describes each field."""

    ready: bool = False
    used_mps: bool = False
    device: str | None = None
    device_reason: str = ""
    findings: list[ProgramFinding] = field(default_factory=list)
    repairs: list[ProgramFinding] = field(default_factory=list)
