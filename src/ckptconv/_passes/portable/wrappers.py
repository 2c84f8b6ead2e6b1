"""Whole models inside a wrapper object, such as DataParallel."""

from __future__ import annotations

from ..._checkpoint.structure import (
    attributes,
    class_of,
    compiled_module,
    entries,
    fields,
    is_bookkeeping,
    set_class,
    values_of,
)
from ..._checkpoint.walk import join
from ..._pickles.nodes import Node
from ..._tables.wrappers import (
    CHILD_OF,
    DATA_PARALLEL,
    DISTRIBUTED,
    DISTRIBUTED_ATTRIBUTE,
    OWN_ATTRIBUTES,
    PARALLEL_ATTRIBUTES,
)
from ..conversion import Conversion

_MOST_WRAPPERS = 8  # around one model; a crafted one may wrap itself


def child_name(node: Node) -> str | None:
    """The name of a wrapper's module. A subclass of a parallel one is known by its attributes."""
    is_parallel = fields(attributes(node)).keys() >= PARALLEL_ATTRIBUTES
    return CHILD_OF.get(class_of(node), "module" if is_parallel else None)


def _child(node: Node) -> Node:
    if (name := child_name(node)) is None:
        return None
    children = values_of(entries(values_of(attributes(node)).get("_modules")))
    return compiled_module(node) or children.get(name)


def unwrapped(node: Node) -> Node:
    for _ in range(_MOST_WRAPPERS):
        if (inner := _child(node)) is None:
            break
        node = inner
    return node


def added_attributes(wrapper: Node) -> list[str]:
    """What training code has set on a wrapper, as YOLOv5 does with its class names."""
    names = values_of(attributes(wrapper))
    return [n for n in names if not n.startswith(OWN_ATTRIBUTES) and not is_bookkeeping(n)]


def stop_scattering(conversion: Conversion) -> None:
    """A DataParallel with no devices only calls its module, and keeps the model's key names."""
    for site in conversion.inventory.calls:
        name = class_of(site.node)
        if child_name(site.node) != "module" or (state := attributes(site.node)) is None:
            continue
        if name not in CHILD_OF and DISTRIBUTED_ATTRIBUTE in fields(state):
            message = "This is a kind of DistributedDataParallel, which loads only in a cluster."
            conversion.find("needs-cluster", site.path, message)
            continue
        if name in DISTRIBUTED:
            set_class(site.node, DATA_PARALLEL)
            conversion.change("class", site.path, name, DATA_PARALLEL)
        if (at := fields(state).get("device_ids")) is None:
            state += "device_ids", []
        elif state[at]:
            state[at] = []
            conversion.change("attribute", join(site.path, "device_ids"), "GPU numbers", "[]")
