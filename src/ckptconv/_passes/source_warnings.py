"""What holds for the source, whatever is then cut from it."""

from __future__ import annotations

from .._checkpoint.imports import is_dangerous
from .._checkpoint.inventory import Inventory
from .._checkpoint.walk import is_container
from .conversion import Conversion


def report_source(conversion: Conversion) -> None:
    checkpoint = conversion.checkpoint
    archives = [site.node.checkpoint for site in conversion.inventory.archives]
    names = checkpoint.names.union(*(archive.names for archive in archives))
    for name in sorted(filter(is_dangerous, names)):
        conversion.find(
            "dangerous-import",
            "",
            f"The pickle names {name}, which can run any code on your computer. ckptconv did not "
            "run it, but loading with weights_only=False would.",
        )
    holders = [
        (site.path, site.node, site.node.checkpoint) for site in conversion.inventory.archives
    ]
    reached: set[int] = set()
    for path, archive, each in [("", None, checkpoint), *holders]:
        discarded = [node for pickle in each.pickles.values() for node in pickle.discarded]
        reached = reached or (_reached(conversion.inventory) if discarded else set())
        if any(id(node) not in reached and is_container(node) for node in discarded):
            conversion.find(
                "discarded-call",
                path,
                "The pickle makes a call and throws its result away. torch writes no such thing, "
                "so the file may have been tampered with. The output leaves the call out.",
            )
            if archive is not None:
                archive.changed = True
    for remark in checkpoint.remarks:
        conversion.find(*remark)
    for wrapping in checkpoint.wrapping:
        conversion.change("container", "", wrapping, "plain file")


def _reached(inventory: Inventory) -> set[int]:
    calls = (site.node for site in inventory.calls)
    return {*map(id, calls), *map(id, inventory.tensors), *inventory.entered}
