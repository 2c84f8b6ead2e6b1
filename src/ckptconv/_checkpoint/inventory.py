"""What the passes need from one walk."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._pickles.nodes import Call, Dict, Global, Node, Payload, Py2Str
from .._tables import limits
from .checkpoint import Archive
from .structure import DICT_CLASSES, Role, attributes, class_of
from .tensors import AnyTensor, StoragelessTensor, Tensor
from .walk import Site, Walk


@dataclass
class Inventory:
    """`tensors` gives each tensor's paths. The lists have each slot once, under its first path."""

    tensors: dict[AnyTensor, tuple[str, ...]] = field(default_factory=dict)
    calls: list[Site] = field(default_factory=list)
    names: list[Site] = field(default_factory=list)
    strings: list[Site] = field(default_factory=list)  # and bytes
    archives: list[Site] = field(default_factory=list)
    keys: list[Node] = field(default_factory=list)
    param_groups: list[Site] = field(default_factory=list)  # of optimizers
    # By the id of a state dict, its first entry whose name may have a wrapper's prefix.
    prefixed: dict[int, Site] = field(default_factory=dict)
    entered: dict[int, int] = field(default_factory=dict)  # by a container's id, how often

    @property
    def has_objects(self) -> bool:
        """Whether the checkpoint holds an object with attributes, whose code may act on them."""
        nodes = (site.node for site in self.calls)
        return any(attributes(node) and class_of(node) not in DICT_CLASSES for node in nodes)

    @property
    def has_undecoded_strings(self) -> bool:
        """Python 2 kept binary data in its strings, numpy's above all."""
        return any(
            node.type is Py2Str if type(node) is Payload else not node.isascii()
            for node in (site.node for site in self.strings)
            if type(node) in (Payload, Py2Str)
        )

    def add(self, tensor: AnyTensor, path: str) -> None:
        paths = self.tensors.get(tensor, ())
        if len(paths) < limits.ALIASES and path not in paths:
            self.tensors[tensor] = (*paths, path)

    def add_state_dict(self, paths: list[str], items: Dict, found_in: Site) -> None:
        tensors = items[1::2]
        for tensor, path in zip(tensors, paths, strict=True):
            self.add(tensor, path)
        for number, path in enumerate(paths):
            if _may_be_wrapped(path):
                at, depth, first = 2 * number + 1, found_in.depth + 1, found_in.first
                site = Site(path, items[at], items, at, Role.ENTRY, depth, first, found_in.node)
                self.prefixed.setdefault(id(items), site)
                break

    def add_other(self, site: Site) -> None:
        node, kind = site.node, type(site.node)
        if site.role is Role.KEY:
            self.keys.append(node)
        if kind is Call and not _is_empty_table(node):
            self.calls.append(site)
        elif isinstance(node, Global):
            self.names.append(site)
        elif kind in (str, Py2Str, bytes, bytearray, Payload):
            self.strings.append(site)
        elif kind is Archive:
            self.archives.append(site)
        elif kind is list and site.path.endswith("param_groups") and site.parent is not None:
            self.param_groups.append(site)

    def keep_only(self, other: Inventory) -> None:
        """Forget whatever `other` does not reach."""
        self.tensors = {t: paths for t, paths in self.tensors.items() if t in other.tensors}
        for sites in (self.calls, self.names, self.strings, self.archives, self.param_groups):
            sites[:] = [s for s in sites if s.parent is None or id(s.parent) in other.entered]
        for tensor, paths in other.tensors.items():
            self.tensors.setdefault(tensor, paths)


def shown(path: str) -> str:
    """The root's path is empty, but is shown and selected as a dot."""
    return path or "."


def take_inventory(roots: dict[str, Node], budget: limits.Budget) -> Inventory:
    inventory = Inventory()
    walk = Walk(roots, budget, in_bulk=inventory.add_state_dict)
    inventory.entered = walk.visits
    for site in walk:
        if type(site.node) is Tensor or type(site.node) is StoragelessTensor:
            inventory.add(site.node, shown(site.path))
            if _may_be_wrapped(site.path) and site.role is Role.ENTRY:
                inventory.prefixed.setdefault(id(site.holder), site)
        elif site.first:
            inventory.add_other(site)
    return inventory


def _is_empty_table(call: Call) -> bool:
    """Every module has a dozen of these, for its hooks."""
    return not call.steps and not call.args and call.name == "collections.OrderedDict"


def _may_be_wrapped(path: str) -> bool:
    return "module." in path or "_orig_mod." in path
