"""What the passes work on, and where they record what they did."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._checkpoint.index import Index, shown
from .._checkpoint.model import Checkpoint
from .._checkpoint.tensors import AnyTensor, Tensor
from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from .._limits import Budget
from .._options import Options
from .._report import Change, Finding
from .._targets import TARGETS, Target


@dataclass
class Plan:
    checkpoint: Checkpoint
    options: Options
    budget: Budget
    index: Index  # of what survives, under the source's paths
    device: str = "cpu"  # only `load` asks for another
    path: str = ""  # of the root, in the source
    selected: str | None = None
    reshaped: bool = False  # whether storages may now hold data that nothing uses
    changes: list[Change] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    casts: list[tuple[Tensor, Change]] = field(default_factory=list)  # to be measured
    spared: dict[AnyTensor, str] = field(default_factory=dict)  # from --dtype, with the reason

    @property
    def target(self) -> Target:
        return TARGETS[self.options.target]

    @property
    def named_casts(self) -> dict[DType, DType]:
        """What a dtype becomes where code or a config names it. No --keep can apply there."""
        casts = dict(self.target.casts)
        if wanted := self.options.wanted_dtype:
            casts |= {d: wanted for d in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16) if d is not wanted}
        return casts

    @property
    def blocked(self) -> bool:
        return any(finding.severity == "blocker" for finding in self.findings)

    def change(self, kind: str, path: str, old: str, new: str) -> None:
        self.changes.append(Change(kind, shown(path), old, new))

    def find(self, code: str, severity: str, path: str, message: str, advice: str) -> None:
        self.findings.append(Finding(code, severity, shown(path), message, advice))
