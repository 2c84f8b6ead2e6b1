"""Opens checkpoints that a pickle holds as bytes, as e3nn does with its TorchScript."""

from __future__ import annotations

from .._checkpoint import inline
from .._checkpoint.checkpoint import Archive, Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.inventory import Inventory, take_inventory
from .._checkpoint.structure import Role, roots
from .._errors import ReadError
from .._pickles.nodes import Node
from .._trees.zip import MAGIC


def open_embedded(checkpoint: Checkpoint, context: Context) -> Inventory:
    """Put an Archive in place of each one, and return the inventory of the result.

    Only a newly opened one causes another round. One in a slot that cannot be assigned, such as
    a call's function, is met again in every round, and stays as bytes.
    """
    opened: dict[int, tuple[Node, Archive | None]] = {}
    while True:
        inventory = take_inventory(roots(checkpoint), context.budget)
        found = False
        for site in (*inventory.calls, *inventory.strings):
            node = site.node
            if site.parent is None or site.role is Role.KEY or type(node) is str:
                continue
            if id(node) not in opened and inline.starts_with(node, MAGIC):
                opened[id(node)] = node, _open(node, context)
                found |= opened[id(node)][1] is not None
            if id(node) in opened and opened[id(node)][1] is not None:
                site.holder[site.at] = opened[id(node)][1]
        if not found:
            return inventory
        context = context._replace(depth=context.depth + 1)


def _open(node: Node, context: Context) -> Archive | None:
    blob = inline.bytes_of(node, context.files)
    if blob is None:
        return None
    ends = blob.read(0, 4096) + blob.read(max(blob.size - 4096, 0), 4096)
    if b"/data.pkl" not in ends and b"/constants.pkl" not in ends:
        return None  # some other zip, which is only data
    try:
        checkpoint = context.open_nested(blob)
    except ReadError as error:
        if error.code == "not-a-checkpoint":
            return None
        raise
    return None if checkpoint.wrapping else Archive(checkpoint, node)
