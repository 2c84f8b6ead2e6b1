"""All that a source yields: its parts, and the files that come with them."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .._streaming.blobs import Blob
from .._tables.formats import Format
from .._tables.libraries import STEMS
from .._tables.limits import Budget
from .checkpoint import Checkpoint, Remark

if TYPE_CHECKING:
    from .._trees.tree import Entry

_FAMILIES = {bin_stem: stem for stem, bin_stem in STEMS.items()}


class WeightsName(NamedTuple):
    """What the name of a library's weights, or of their index, says."""

    folder: str
    stem: str
    variant: str
    is_safetensors: bool
    is_index: bool

    @staticmethod
    def of(name: str) -> WeightsName | None:
        folder, base = posixpath.split(name)
        if index := re.fullmatch(r"(.+?)\.(safetensors|bin)(\..+)?\.index(\..+)?\.json", base):
            variant = (index[3] or index[4] or "")[1:]  # diffusers once put it first
            return WeightsName(folder, index[1], variant, index[2] != "bin", True)
        file = re.fullmatch(r"([^.]+)(\..+)?(?<!-of-\d{5})\.(safetensors|bin)", base)
        if file is None:
            return None
        found = WeightsName(folder, file[1], (file[2] or "")[1:], file[3] != "bin", False)
        return found if found.family in STEMS else None

    @property
    def family(self) -> str:
        """The stem that these weights have in safetensors: `model` for `pytorch_model`."""
        return _FAMILIES.get(self.stem, self.stem)

    @property
    def identity(self) -> tuple[str, str, str]:
        """What all copies of one set of weights have in common, whatever their format."""
        return self.folder, self.family, self.variant

    def stem_for(self, is_safetensors: bool) -> str:
        if is_safetensors == self.is_safetensors:
            return self.stem
        return self.family if is_safetensors else STEMS.get(self.family, self.stem)


@dataclass(eq=False)
class Shards:
    """How a part's tensors were spread over files."""

    index_name: str
    index: dict[str, object]  # with its weight_map emptied
    format: Format  # of the files
    listed: int  # how many names the weight_map had


@dataclass(eq=False)
class Part:
    """Tensors that share one set of names, and so go through the passes together.

    Shards are scanned into one flat catalogue of their tensors, and their own graphs let go.
    Whatever crosses shards is settled there: a pattern, a name collision, a weight's scale.
    """

    checkpoint: Checkpoint
    shards: Shards | None = None
    name: str = ""  # of its file or index, in a whole model
    weights: WeightsName | None = None  # None where its name and format must stay
    label: str = ""  # what its paths start with. The main part has none
    original: Blob | None = None
    budget: Budget | None = None  # if it has one to itself


class Packing(NamedTuple):
    """The archive that a model came in."""

    container: str  # "zip" or "tar"
    entries: list[Entry]
    is_gzipped: bool = False


class Wanted(NamedTuple):
    """What of a source is to be read."""

    whole: bool | None = False  # or only one checkpoint. None leaves that to the kind of source
    variant: str | None = None
    drop: tuple[str, ...] = ()


@dataclass(eq=False)
class Model:
    format: Format
    parts: list[Part]  # the main one, if there is one, comes first
    is_whole: bool = False  # whether the output is a folder or an archive like the source
    files: dict[str, Blob] = field(default_factory=dict)  # all but the parts
    packed: list[str] = field(default_factory=list)  # the files that may hold checkpoints
    supplied: list[str] = field(default_factory=list)  # indexes that the source lacks
    left_out: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # what --drop added to `left_out`
    remarks: list[Remark] = field(default_factory=list)
    packing: Packing | None = None
    is_offline: bool = False  # whether it is only what the Hub's cache has of it
    patterns_used: set[str] = field(default_factory=set)  # --drop's patterns that matched a file
