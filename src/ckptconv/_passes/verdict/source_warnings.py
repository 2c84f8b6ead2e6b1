"""What a source does besides holding a model: the calls that it makes, and what was not read."""

from __future__ import annotations

from collections.abc import Iterable

from ..._checkpoint.checkpoint import Archive
from ..._checkpoint.imports import FUNCTION_MAKERS, is_dangerous
from ..._checkpoint.inventory import Inventory
from ..._checkpoint.structure import roots
from ..._checkpoint.walk import is_container
from ..._pickles.nodes import Built, Call, Global, Node
from ..._tables.findings import WARNING
from ..conversion import Conversion

_SLOTS = ("steps", "func", "args", "kwargs", "hooks", "quantizer", "inner", "cls", "state", "top")
_IF_TRUSTED = "Unless you trust this file, take only its weights: use --state-dict."


def survey_source(conversion: Conversion) -> None:
    """Note dangerous imports, discarded calls and wrapping, before anything is cut away."""
    archives = [(site.path, site.node) for site in conversion.inventory.archives]
    reached: set[int] = set()
    for path, archive in [("", None), *archives]:
        checkpoint = archive.checkpoint if archive else conversion.checkpoint
        dangers = set(filter(is_dangerous, checkpoint.names))
        conversion.dangers |= dangers
        discarded = [node for pickle in checkpoint.pickles.values() for node in pickle.discarded]
        if discarded and not reached:
            reached = _reached(conversion.inventory)
        if any(id(node) not in reached and is_container(node) for node in discarded):
            conversion.change("call", path, "a call whose result is thrown away", "nothing")
        if archive is not None and dangers:
            archive.changed = True  # so that the output has only what its graph shows
    for wrapping in conversion.checkpoint.wrapping:
        conversion.change("container", "", wrapping, "plain file")
    conversion.remarks += conversion.checkpoint.remarks


def _reached(inventory: Inventory) -> set[int]:
    calls = (site.node for site in inventory.calls)
    return {*map(id, calls), *map(id, inventory.tensors), *inventory.entered}


def report_remarks(conversion: Conversion) -> None:
    """Report the reader's remarks, except those about a value that has been cut away."""
    inventory = conversion.inventory
    for remark in conversion.remarks:
        kept = (site.path for site in (*inventory.calls, *inventory.strings))
        if remark.code != "unread-bytes" or not conversion.reshapes or remark.path in kept:
            conversion.find(*remark)


def report_dangers(conversion: Conversion) -> None:
    """Report imports that can run code. They only warn in `load`, which has its own refusal."""
    if not conversion.dangers:
        return
    kept, calls_a_result = _what_loading_does(roots(conversion.checkpoint).values())
    for name in sorted(conversion.dangers):
        message = f"The pickle names {name}, which can run any code on your computer."
        if name not in kept:
            advice = "Check where the file came from, and do not load the source."
            message += " The output does not."
            conversion.find("dangerous-import", "", message, WARNING, advice)
            if not conversion.reshapes:
                conversion.change("call", "", name, "nothing")
        elif conversion.loads or (name in FUNCTION_MAKERS and not calls_a_result):
            conversion.find("dangerous-import", "", message, WARNING, _IF_TRUSTED)
        else:
            conversion.find("dangerous-import", "", f"{message} ckptconv did not run it.")


def _what_loading_does(tops: Iterable[Node]) -> tuple[set[str], bool]:
    """The names that loading imports, and whether it calls a function that it has made.

    Unlike a Walk, this also looks where torch puts nothing, as that is where a call would hide.
    """
    names, seen, stack = set(), set(), list(tops)
    calls_a_result = False
    while stack:
        node = stack.pop()
        if isinstance(node, Global):
            names.add(node.full)
        elif isinstance(node, list | Built) and id(node) not in seen:
            seen.add(id(node))
            stack += node if isinstance(node, list) else [getattr(node, s, None) for s in _SLOTS]
            if type(node) is Archive:
                stack += [root for name, root in roots(node.checkpoint).items() if name]
            if type(node) is Call and type(node.func) is Call:
                calls_a_result |= node.func.name in FUNCTION_MAKERS
    return names, calls_a_result
