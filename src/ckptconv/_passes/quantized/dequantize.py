"""--dequantize: puts plain weights in the place of quantized ones, and removes their scales."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import TYPE_CHECKING

from ..._checkpoint.inventory import take_inventory
from ..._checkpoint.structure import Role, entries, remove_entries, roots, tensor_in
from ..._checkpoint.tensors import Storage, Tensor
from ..._checkpoint.walk import Site, Walk
from ..._checkpoint.weights import unquoted
from ..._errors import OptionError
from ..._pickles.nodes import Call, Node, Tuple, text_of
from ..._streaming.expanded import Expanded
from ..._streaming.recipe import Recipe
from ..._streaming.sections import row_major
from ..._tables.dtypes import FLOAT32, DType
from ..conversion import Conversion, Dequantized

if TYPE_CHECKING:
    from ..._quantization.survey import Layer, Survey

_PACKED = "_packed_params._packed_params"
_PACKED_TABLE = "_packed_params._packed_weight"
_PACKED_DTYPE = "_packed_params.dtype"


def dequantize(conversion: Conversion) -> None:
    """Runs after --drop, whose patterns are for the source's names."""
    survey = conversion.survey
    if survey is None or not conversion.options.dequantize or conversion.checkpoint.format.has_code:
        return
    editor = _Editor(conversion)
    for layer in survey.layers:
        editor.replace_layer(layer, survey.settings.dtype)
    editor.replace_qints()
    editor.remove_descriptions(survey)
    editor.finish()


def remove_metadata(conversion: Conversion) -> None:
    """Remove the metadata that describes quantized layers, if none of them is kept."""
    survey, metadata = conversion.survey, conversion.checkpoint.metadata
    if survey is None or not conversion.options.dequantize:
        return
    from ..._quantization.settings import METADATA_KEYS

    if not any(layer.weight in conversion.inventory.tensors for layer in survey.layers):
        for key in METADATA_KEYS:
            if metadata.pop(key, None) is not None:
                conversion.omitted.append(f"__metadata__.{key}")


class _Editor:
    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._sites: dict[str, Site] = {}
        self._doomed: dict[int, list[Site]] = defaultdict(list)
        self._made: dict[object, Tensor] = {}  # so that tied weights stay tied
        self._added: list[tuple[list[Node], str, Node]] = []
        self._in_objects: set[int] = set()  # whose own code expects what they hold
        for site in Walk({"": conversion.checkpoint.root}, conversion.budget, scalars=True):
            is_object = type(site.node) is Call and entries(site.node) is None
            if is_object or (isinstance(site.node, list) and id(site.parent) in self._in_objects):
                self._in_objects.add(id(site.node))
            if site.role is not Role.KEY:
                self._sites.setdefault(unquoted(site.path), site)

    def _is_editable(self, site: Site) -> bool:
        """A whole model's own code expects its quantized tensors."""
        is_state = self._conversion.flat and site.role in (Role.PARAMETER, Role.BUFFER)
        return site.role is Role.ENTRY or is_state

    def replace_layer(self, layer: Layer, dtype: DType) -> None:
        from ..._quantization.layer import NotUnderstood, need

        site = self._sites.get(layer.path)
        try:
            if site is not None and site.node is not None:
                need(self._is_editable(site), "it is a part of a whole model, so add --state-dict")
                members = layer.weight, *layer.companions.values()
                stored = (t for t in members if type(t) is Tensor)
                key = tuple((t.storage, t.offset, t.shape, t.stride) for t in stored)
                self._replace(site, layer.weight, key, layer.recipe(), layer.scheme.name, dtype)
                self._rename(site, layer.path, layer.scheme.output or layer.path)
        except NotUnderstood as reason:
            self._conversion.not_dequantized[layer.path] = str(reason)
            return
        if layer.scheme.recipe:
            for path in layer.companions:
                self._remove(path)

    def _replace(
        self, site: Site, old: Node, key: object, recipe: Recipe, scheme: str, dtype: DType
    ) -> None:
        conversion, blob = self._conversion, Expanded(recipe).blob()
        storage = Storage(FLOAT32, blob.size, old.location, blob)
        new = Tensor(storage, 0, recipe.shape, row_major(recipe.shape))
        if recipe.transposed:
            new = Tensor(storage, 0, new.shape[::-1], new.stride[::-1])
        new = self._made.setdefault(key, new)
        new.path, new.shard = old.path, old.shard
        conversion.replace(site, new)
        conversion.dequantized[new] = Dequantized(scheme, dtype)
        if old in conversion.spared:
            conversion.spared[new] = conversion.spared[old]

    def _rename(self, site: Site, old: str, new: str) -> None:
        if new == old:
            return
        if new in self._sites and tensor_in(self._sites[new].node) is not None:
            raise OptionError(
                "name-collision",
                f"--dequantize would make a second {new} from {old}. Leave one out with --drop.",
            )
        key = text_of(site.holder[site.at - 1]) or ""
        start = len(old) - len(key)
        site.holder[site.at - 1] = new[start:] or key

    def _remove(self, path: str) -> None:
        site = self._sites.pop(path, None)
        if site is not None and self._is_editable(site):
            self._doomed[id(site.holder)].append(site)
            self._conversion.omitted.append(site.path)

    def replace_qints(self) -> None:
        """A Linear's packed parameters become a weight and a bias again."""
        packed = [(p, s) for p, s in self._sites.items() if p.endswith((_PACKED, _PACKED_TABLE))]
        holders = {id(site.holder) for _, site in packed if site.role is Role.ENTRY}
        for site in list(self._sites.values()):
            is_free = id(site.parent) not in self._in_objects and tensor_in(site.parent) is None
            tensor = tensor_in(site.node)
            if type(tensor) is Tensor and tensor.quantizer and (is_free or self._is_editable(site)):
                self._replace_qint(site, tensor)
                holders.add(id(site.holder))
        for path, site in packed:
            if site.role is Role.ENTRY:
                self._unpack(path, site)
        self._remove_output_scales(holders)

    def _remove_output_scales(self, holders: set[int]) -> None:
        """torch keeps a `scale` and a `zero_point` for the output of each quantized layer."""
        for zero_point in [path for path in self._sites if path.rpartition(".")[2] == "zero_point"]:
            paths = zero_point.removesuffix("zero_point") + "scale", zero_point
            sites = [self._sites[path] for path in paths if path in self._sites]
            shapes = [tensor.shape for site in sites if (tensor := tensor_in(site.node))]
            is_pair = len(sites) == 2 and all(shape in ((), (1,)) for shape in shapes)
            if is_pair and id(sites[0].holder) in holders:
                for path in paths:
                    self._remove(path)

    def _replace_qint(self, site: Site, tensor: Tensor) -> None:
        from ..._quantization.layer import NotUnderstood
        from ..._quantization.qint import recipe_for

        try:
            self._replace(site, tensor, tensor, recipe_for(tensor), tensor.dtype.name, FLOAT32)
        except NotUnderstood as reason:
            self._conversion.not_dequantized[site.path] = str(reason)

    def _unpack(self, path: str, site: Site) -> None:
        held = site.holder[site.at]
        weight, bias = held if type(held) is Tuple and len(held) == 2 else (held, None)
        if type(weight) is not Tensor or weight.quantizer:
            return
        stem = path.removesuffix(_PACKED).removesuffix(_PACKED_TABLE)
        site.holder[site.at] = weight
        self._rename(site, path, f"{stem}weight")
        if bias is not None:
            key = str(site.holder[site.at - 1]).removesuffix("weight") + "bias"
            self._added.append((site.holder, key, tensor_in(bias)))
        self._remove(stem + _PACKED_DTYPE)

    def remove_descriptions(self, survey: Survey) -> None:
        """Remove the activations' scales, except those of layers that stay quantized."""
        failed = sorted(self._conversion.not_dequantized)
        for path in survey.for_activations:
            stem = path[: path.rfind(".") + 1]
            at = bisect.bisect_left(failed, stem)
            if not (at < len(failed) and failed[at].startswith(stem)):
                self._remove(path)

    def finish(self) -> None:
        conversion = self._conversion
        for sites in self._doomed.values():
            remove_entries(sites[0].holder, {site.at for site in sites})
        for holder, key, node in self._added:
            holder += key, node
        conversion.is_edited = bool(self._made or self._doomed)
        conversion.inventory = take_inventory(roots(conversion.checkpoint), conversion.budget)
