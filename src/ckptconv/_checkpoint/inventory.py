"""What the passes need from one walk."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._pickles.nodes import Call, Global, Node, Payload, Py2Str
from .._tables import limits
from .checkpoint import Archive
from .structure import Role
from .tensors import AnyTensor, StoragelessTensor, Tensor
from .walk import Site, Walk


@dataclass
class Inventory:
    """`tensors` gives each tensor's paths. The lists have each slot once, under its first path."""

    tensors: dict[AnyTensor, list[str]] = field(default_factory=dict)
    calls: list[Site] = field(default_factory=list)
    names: list[Site] = field(default_factory=list)
    strings: list[Site] = field(default_factory=list)  # and bytes
    archives: list[Site] = field(default_factory=list)
    keys: list[Node] = field(default_factory=list)
    param_groups: list[Site] = field(default_factory=list)  # of optimizers
    prefixed: dict[int, Site] = field(
        default_factory=dict
    )  # by state dict, an entry that may be wrapped
    entered: dict[int, int] = field(default_factory=dict)  # by id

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
    walk = Walk(roots, budget)
    inventory = Inventory(entered=walk.visits)
    tensors = inventory.tensors
    for site in walk:
        node = site.node
        kind = type(node)
        if kind is Tensor or kind is StoragelessTensor:
            paths = tensors.get(node)
            if paths is None:
                tensors[node] = [shown(site.path)]
            elif len(paths) < limits.ALIASES and shown(site.path) not in paths:
                paths.append(shown(site.path))
            if "mod" in site.path and site.role is Role.ENTRY and _may_be_wrapped(site.path):
                inventory.prefixed.setdefault(id(site.holder), site)
        elif site.first:
            if site.role is Role.KEY:
                inventory.keys.append(node)
            if kind is Call:
                if not node.steps and not node.args and node.name == "collections.OrderedDict":
                    continue  # every module has a dozen of these
                inventory.calls.append(site)
            elif isinstance(node, Global):
                inventory.names.append(site)
            elif kind in (str, Py2Str, bytes, bytearray, Payload):
                inventory.strings.append(site)
            elif kind is Archive:
                inventory.archives.append(site)
            elif kind is list and site.path.endswith("param_groups") and site.parent is not None:
                inventory.param_groups.append(site)
    return inventory


def _may_be_wrapped(path: str) -> bool:
    return "module." in path or "_orig_mod." in path
