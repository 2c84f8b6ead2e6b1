"""Where in a checkpoint its weights are."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._pickles.nodes import Dict, Node
from .._tables import limits
from .._tables.pieces import WEIGHT_NAME
from .checkpoint import Archive
from .structure import (
    Role,
    compiled_module,
    entries,
    is_module,
    is_script_object,
    members,
    module_versions,
    tensor_in,
    values_of,
)
from .tensors import AnyTensor, Storage
from .walk import Site, Walk, join, labels

_WRAPPER_KEYS = (  # the likeliest first
    *("ema", "state_dict", "model_state_dict", "model", "module", "net", "network"),
    *("params_ema", "params", "weights"),
)
_VAGUE_KEYS = ("params", "weights")
_SKORCH_KEYS = ("__cuda_dependent_attributes__", "module_")
_CAFFE2_KEYS = ("blobs",)
_EMA = re.compile(r"(^|_)ema(_|$)")
_OPTIMIZER = re.compile(r"(^|[._])optim(izer)?s?(_[^.]*|\d*)$", re.IGNORECASE)
_NOT_A_NETWORK = re.compile(r"criterion|loss|metric|callback|scaler|scheduler", re.IGNORECASE)
_NETWORK = re.compile(
    r"(^|[._])((net_?)?[GD]|generator|discriminator|actor|critic|teacher|student)(_\w+)?$"
)


class Place(NamedTuple):
    path: str
    node: Node
    rivals: list[str]  # other places that could have been meant
    passed_over: list[str]  # what lay beside the way there, tensors apart


def is_whole_module(node: Node) -> bool:
    return is_script_object(node) or is_module(node) or compiled_module(node) is not None


def other_entries(path: str, node: Node, chosen: Node) -> list[str]:
    items = entries(node) or Dict()
    return [
        join(path, label)
        for label, value in zip(labels(items), items[1::2], strict=True)
        if value is not chosen and tensor_in(value) is None
    ]


def _is_optimizer(site: Site) -> bool:
    if site.parent is None or tensor_in(site.node) is not None:
        return False
    named = site.role is not Role.SUBMODULE and _OPTIMIZER.search(site.path[-100:])
    if named and (named[2] or not _is_network(site)):  # `optim_net` may be a model
        return True
    return members(site.node).keys() >= {"state", "param_groups"}


def _is_network(site: Site) -> bool:
    """A plain dict of a weight and a bias is more often a layer, so there the name decides."""
    if is_whole_module(site.node) or module_versions(site.node) is not None:
        return True
    names = _tensor_names(site.node)
    return bool(names) if _NETWORK.search(site.path[-100:]) else _has_dotted_weights(names)


def _tensor_names(node: Node) -> list[str]:
    return [key for key, value in values_of(entries(node)).items() if tensor_in(value) is not None]


def _has_dotted_weights(names: list[str]) -> bool:
    return any("." in name and WEIGHT_NAME.search(name) for name in names)


def _elements(tensors: Iterable[AnyTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


class Search:
    """Finds the weights. Bytes are opened only in a skorch net, or if no tensor is outside them."""

    def __init__(
        self,
        root: Node,
        budget: limits.Budget,
        opens_bytes: bool = False,
        from_arrays: bool = False,
    ) -> None:
        self._root = root
        self._budget = budget
        self._keys = (*_WRAPPER_KEYS, *(_CAFFE2_KEYS if from_arrays else ()))
        # Beside its trained module, a skorch net may hold the untrained one that it was given.
        self._is_skorch = any(type(members(root).get(key)) is Archive for key in _SKORCH_KEYS)
        if self._is_skorch:
            self._keys = _SKORCH_KEYS
        self._opens_bytes = opens_bytes or self._is_skorch
        self._opens_bytes = self._opens_bytes or not self._has_tensors(root)

    def opened(self, node: Node) -> Node:
        while self._opens_bytes and type(node) is Archive:
            node = node.top[0]
        return node

    def _may_enter(self, site: Site) -> bool:
        kind = type(site.node)
        is_shut = kind is Storage or (kind is Archive and not self._opens_bytes)
        return not is_shut and site.role is not Role.KEY and tensor_in(site.node) is None

    def tensors(self, node: Node, optimizers: bool = True) -> Iterator[tuple[Site, AnyTensor]]:
        def enter(site: Site) -> bool:
            return self._may_enter(site) and (optimizers or not _is_optimizer(site))

        for site in Walk({"": node}, self._budget, enter=enter):
            if site.role is not Role.KEY and (tensor := tensor_in(site.node)) is not None:
                yield site, tensor

    def _has_tensors(self, node: Node) -> bool:
        return next(self.tensors(node), None) is not None

    def networks(self, node: Node, besides: Node = None) -> list[str]:
        """The paths, inside `node`, of whole modules and state dicts."""
        found: dict[int, Site] = {}

        def enter(site: Site) -> bool:
            if site.parent is None:
                return True
            if site.node is besides or not self._may_enter(site) or _is_optimizer(site):
                return False
            if _NOT_A_NETWORK.search(site.path[-100:]):
                return False
            if _is_network(site):
                found.setdefault(id(site.node), site)
            return id(site.node) not in found

        for _ in Walk({"": node}, self._budget, enter=enter):
            pass
        return [site.path for site in found.values() if self._has_tensors(site.node)]

    def choose(self, path: str) -> Place:
        """Follow the keys that people keep weights under, noting what is passed over."""
        place = Place(path, self.opened(self._root), [], [])
        seen: set[int] = set()
        while not is_whole_module(place.node) and id(place.node) not in seen and len(seen) < 16:
            found = self._candidates(place.node)
            key = next((key for key, held in found.items() if self._may_be_chosen(key, held)), None)
            is_doubtful = key in _VAGUE_KEYS or bool(seen)
            if key is None or self._outweighs(place.node, found[key], is_doubtful):
                break
            seen.add(id(place.node))
            rivals = self._rivals(place.node, found, key)
            place.rivals.extend(join(place.path, name) for name in rivals)
            place.passed_over.extend(other_entries(place.path, place.node, found[key]))
            place = place._replace(path=join(place.path, key), node=self.opened(found[key]))
        return place

    def _candidates(self, node: Node) -> dict[str, Node]:
        """Averaged weights under other names come last: they are rivals, and are never chosen."""
        held = members(node) if self._opens_bytes else values_of(entries(node))
        averaged = [key for key in held if "ema" in key and _EMA.search(key)][:4]
        return {
            key: held[key]
            for key in dict.fromkeys((*self._keys, *averaged))
            if key in held and tensor_in(held[key]) is None and self._has_tensors(held[key])
        }

    def _outweighs(self, node: Node, candidate: Node, is_doubtful: bool) -> bool:
        """Whether the tensors at this level are the weights, and the candidate only one entry."""
        own = {k: t for k, v in values_of(entries(node)).items() if (t := tensor_in(v)) is not None}
        weights = [
            t
            for name, t in own.items()
            if t.dtype.kind == "float" and t.shape and (is_doubtful or WEIGHT_NAME.search(name))
        ]
        inside = (tensor for _, tensor in self.tensors(candidate))
        return bool(weights) and _elements(weights) >= _elements(inside)

    def _rivals(self, node: Node, found: dict[str, Node], key: str) -> list[str]:
        if self._is_skorch and key == _SKORCH_KEYS[0]:
            return []
        named = [other for other, held in found.items() if held is not found[key]]
        inside = tuple(f"{other}." for other in found)
        networks = self.networks(node, besides=found[key])
        rivals = named + [path for path in networks if not f"{path}.".startswith(inside)]
        if _has_dotted_weights(_tensor_names(node)):
            rivals.append("")  # this level is a state dict itself
        return rivals

    def _may_be_chosen(self, key: str, held: Node) -> bool:
        return key in self._keys and (key != "ema" or is_whole_module(held))
