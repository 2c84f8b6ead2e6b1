"""A DTensor that has all its values becomes an ordinary tensor, which loads outside a cluster."""

from __future__ import annotations

from ..._checkpoint.inventory import take_inventory
from ..._checkpoint.structure import class_of, roots, tensor_in, values_of
from ..._checkpoint.tensors import Subclassed
from ..._checkpoint.walk import Walk
from ..._pickles.nodes import Dict, Node
from ..._tables import pieces
from ..conversion import Conversion


def unwrap_whole_dtensors(conversion: Conversion) -> None:
    if not any(site.node.full in pieces.DTENSORS for site in conversion.inventory.names):
        return
    for site in list(Walk(roots(conversion.checkpoint), conversion.budget)):
        if site.first and (local := _whole_values(conversion, site.node)) is not None:
            conversion.replace(site, local)
            conversion.change("class", site.path, "DTensor", "Tensor")
            conversion.is_edited = True
    conversion.inventory = take_inventory(roots(conversion.checkpoint), conversion.budget)


def _whole_values(conversion: Conversion, node: Node) -> Node:
    if type(node) is not Subclassed or getattr(node.cls, "full", "") not in pieces.DTENSORS:
        return None
    state = node.state[0]
    parts = state if isinstance(state, list) and type(state) is not Dict else [state]
    held = {k: v for part in parts if type(part) is Dict for k, v in values_of(part).items()}
    local, whole = tensor_in(held.get("_local_tensor")), tensor_in(node)
    if local is None or whole is None or local.shape != whole.shape:
        return None
    inside = Walk({"": held.get("_spec")}, conversion.budget)
    is_summand = any("Partial" in class_of(site.node) for site in inside)
    return None if is_summand else held["_local_tensor"]
