"""What the passes work on, and where they record what they did."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .._checkpoint.checkpoint import Checkpoint, Remark
from .._checkpoint.inventory import Inventory, shown
from .._checkpoint.model import Model, Part
from .._checkpoint.patterns import Matches
from .._checkpoint.tensors import AnyTensor, Tensor
from .._checkpoint.walk import Site
from .._options import Options
from .._pickles.nodes import Node
from .._report import Change, Finding
from .._streaming.files import Files
from .._tables.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from .._tables.findings import BLOCKER, FINDINGS
from .._tables.limits import Budget
from .._tables.targets import TARGETS, Target
from .._trees.source import Source
from .._writers.writer import Writer

if TYPE_CHECKING:
    from .._quantization.survey import Survey


def first_sites(sites: Iterable[Site]) -> list[Site]:
    """The first site of each node, in the order of the nodes' last sites."""
    by_node = {id(site.node): site for site in reversed(list(sites))}
    return list(reversed(by_node.values()))


class QuantizedObject(NamedTuple):
    path: str
    library: str


class Dequantized(NamedTuple):
    scheme: str
    dtype: DType  # of the plain weight, unless --dtype applies


@dataclass(kw_only=True, eq=False)
class Notes:
    """What goes into the report."""

    changes: list[Change] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)

    def change(self, kind: str, path: str, old: str, new: str) -> None:
        self.changes.append(Change(kind, shown(path), old, new))

    def find(
        self,
        code: str,
        path: str,
        message: str,
        /,
        severity: str | None = None,
        advice: str | None = None,
        ways: tuple[str, ...] | None = None,
        **blanks: str,
    ) -> None:
        """Record a finding. FINDINGS supplies the defaults, and `blanks` fill in its advice."""
        usual = FINDINGS[code]
        advice = advice or (usual.advice.format(**blanks) if blanks else usual.advice)
        ways = usual.ways if ways is None else ways
        finding = Finding(code, severity or usual.severity, shown(path), message, advice, ways)
        self.findings.append(finding)

    @property
    def blockers(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == BLOCKER]


@dataclass(eq=False)
class Conversion(Notes):
    """One part of a source, on its way to the output. Its paths lack the part's label."""

    source: Source
    model: Model
    part: Part
    options: Options
    writer: Writer
    files: Files
    budget: Budget
    inventory: Inventory  # of what survives, under the source's paths
    matches: Matches  # shared by all the parts
    device: str = "cpu"  # the tag for its tensors. Only `load` asks for another
    loads: bool = False  # whether the output is for `load`, and not for a file
    only_checks: bool = False
    names_gpu: bool = False  # whether a tensor's tag, a value or the code names a GPU
    is_verbatim: bool = False  # whether the output must be a copy of the source
    dangers: set[str] = field(default_factory=set)  # the names in the source that can run code
    remarks: list[Remark] = field(default_factory=list)  # made by the part's reader
    operators_from: set[str] = field(default_factory=set)  # the packages that its code calls
    is_edited: bool = False  # whether a pass has taken entries out
    was_flat: bool = False  # whether making a state dict of it changed nothing
    from_arrays: bool = False  # whether its tensors were numpy arrays
    trusted: bool = False  # whether it will be loaded with weights_only=False
    path: str = ""  # of the root, in the source
    selected: str | None = None
    casts: list[Tensor] = field(default_factory=list)  # to be measured
    cast_changes: list[Change] = field(default_factory=list)  # one for each of `casts`
    spared: dict[AnyTensor, str] = field(default_factory=dict)  # from --dtype, with the reason
    survey: Survey | None = None  # of its quantized layers, if it may have any
    dequantized: dict[AnyTensor, Dequantized] = field(default_factory=dict)  # by the new weight
    not_dequantized: dict[str, str] = field(default_factory=dict)  # by path, the reason
    in_quantized_class: dict[AnyTensor, QuantizedObject] = field(default_factory=dict)
    wrapped: dict[str, bool] = field(default_factory=dict)  # by path, whether a wrapper holds it

    @property
    def checkpoint(self) -> Checkpoint:
        return self.part.checkpoint

    @property
    def target(self) -> Target:
        return TARGETS[self.options.target]

    @property
    def home(self) -> str:
        """The device that its weights will be on, once they are loaded."""
        return self.device if self.loads else self.target.name

    @property
    def flat(self) -> bool:
        """Whether the output is a state dict."""
        return self.options.state_dict or self.writer.holds_only_weights

    @property
    def is_cut(self) -> bool:
        return bool(self.options.drop or self.is_edited) or self.options.select is not None

    @property
    def reshapes(self) -> bool:
        """Whether anything may be cut away."""
        return self.flat or self.is_cut

    @property
    def named_casts(self) -> dict[DType, DType]:
        """What a dtype becomes where code or a config names it. No --keep can apply there."""
        casts = dict(self.target.casts)
        if wanted := self.options.wanted_dtype:
            casts |= {d: wanted for d in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16) if d is not wanted}
        return casts

    def replace(self, site: Site, node: Node) -> None:
        site.holder[site.at] = node
        if site.parent is None and site.path == self.path:
            self.checkpoint.pickles["data"].root = node

    def address(self, path: str) -> str:
        """A path as the user sees it, among those of the other parts."""
        label = self.part.label
        if not label:
            return path
        return label if path in ("", ".") else f"{label}:{path}"


@dataclass
class WholeConversion(Notes):
    """A source with all its parts, once they have been through the passes."""

    source: Source
    model: Model
    options: Options
    files: Files
    parts: list[Conversion] = field(default_factory=list)
