"""Opens the checkpoints that a pickle holds as bytes, as skorch and e3nn do."""

from __future__ import annotations

import re

from .._checkpoint import inline
from .._checkpoint.checkpoint import Archive, Checkpoint, Remark
from .._checkpoint.dialect import Context
from .._checkpoint.inventory import Inventory, take_inventory
from .._checkpoint.structure import Role, roots
from .._checkpoint.walk import Site
from .._errors import ReadError
from .._pickles.nodes import Node
from .._streaming.blobs import Blob
from .._tables import limits
from .._trees.zip import MAGIC

# How a zip starts, a pickle from protocol 2 on, an older one, and a pre-1.6 stream in protocol 0.
_START = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|[(c}\]]|\)\x81|L119547")
_TENSOR_MODULES = (b"torch._utils", b"torch.storage")


def open_embedded(checkpoint: Checkpoint, context: Context) -> Inventory:
    """Put an Archive in place of each embedded checkpoint, and return the new inventory.

    One in a slot that cannot be assigned, such as a call's function, stays as bytes.
    """
    whole = take_inventory(roots(checkpoint), context.budget)
    opener = _Opener(checkpoint, context)
    found = opener.open_all(whole)
    if not found:
        return whole
    for _ in range(limits.NESTED_PICKLES):
        if not (found := opener.open_all(take_inventory(found, context.budget))):
            return take_inventory(roots(checkpoint), context.budget)
    raise limits.exceeded(f"it has more than {limits.NESTED_PICKLES} pickles inside each other")


class _Opener:
    def __init__(self, checkpoint: Checkpoint, context: Context) -> None:
        self._checkpoint = checkpoint
        self._context = context
        self._tried: dict[int, tuple[Node, Archive | None]] = {}  # the node keeps its id in use

    def open_all(self, inventory: Inventory) -> dict[str, Node]:
        """Returns the new archives, by path."""
        found: dict[str, Node] = {}
        arrays = {id(inline.numpy_data(site.node)) for site in inventory.calls}
        for site in (*inventory.calls, *inventory.strings):
            node = site.node
            if type(node) is str or site.role is Role.KEY or id(node) in arrays:
                continue
            if id(node) not in self._tried:
                self._tried[id(node)] = node, (new := self._open(site))
                if new is not None:
                    path = f"{site.path}#{len(found)}" if site.path in found else site.path
                    found[path] = new
            if (archive := self._tried[id(node)][1]) is not None:
                site.holder[site.at] = archive
                if node is self._checkpoint.root:
                    self._checkpoint.pickles["data"].root = archive
        return found

    def _open(self, site: Site) -> Archive | None:
        if not _START.match(inline.first_bytes(site.node, 8)):
            return None
        blob = inline.bytes_of(site.node, self._context.files)
        if blob is None or not _is_torchs(blob):
            return None
        try:
            inner = self._context.open_nested(blob)
        except ReadError as error:
            is_archive = blob.read(0, 4) == MAGIC and error.code != "not-a-checkpoint"
            if is_archive or error.code in ("limit", "source-changed", "checksum"):
                raise
            inner = None
        if inner is not None and not inner.wrapping and not inner.remarks:
            return Archive(inner, site.node)
        if any(map(blob.contains, _TENSOR_MODULES)):
            message = "These bytes look like a pickle of tensors, but cannot be read as one. "
            message += "They were left as they are, with whatever dtypes and devices they hold."
            self._checkpoint.remarks.append(Remark("unread-bytes", site.path, message))
        return None


def _is_torchs(blob: Blob) -> bool:
    """Whether torch seems to have written these bytes. Any other zip or pickle is only data."""
    if blob.read(0, 4) != MAGIC:
        return blob.contains(b"torch")
    ends = blob.read(0, 4096) + blob.read(max(blob.size - 4096, 0), 4096)
    return b"/data.pkl" in ends or b"/constants.pkl" in ends
