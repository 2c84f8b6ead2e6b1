"""--select: makes a part of the checkpoint its root."""

from __future__ import annotations

from ..._checkpoint.patterns import PATHS_TO_SUGGEST_FROM, no_match
from ..._checkpoint.structure import DICT_CLASSES, Role, class_of, entries, module_versions
from ..._checkpoint.walk import Site, Walk
from ..._checkpoint.weights import unquoted
from ..._pickles.nodes import Call, Dict, Node, Tuple, text_of
from ..conversion import Conversion


def select(conversion: Conversion) -> None:
    wanted = conversion.selected = conversion.options.select
    if wanted is None or wanted == ".":
        return
    wanted = wanted.removesuffix(".")
    pickle = conversion.checkpoint.pickles["data"]
    near: Site | None = None
    mapping: Site | None = None
    paths: list[str] = []
    for site in Walk({"": pickle.root}, conversion.budget, scalars=True):
        if site.role is Role.KEY:
            continue
        if site.path == wanted:
            near = site
            break
        plain = unquoted(site.path)
        if plain == unquoted(wanted):
            near = near or site
        elif site.role is Role.ENTRY and plain.startswith(f"{wanted}."):
            mapping = mapping or site
        if len(paths) < PATHS_TO_SUGGEST_FROM:
            paths.append(site.path)
    if near is not None:
        pickle.root = near.node
    elif mapping is not None and (key := text_of(mapping.holder[mapping.at - 1])):
        rest = len(unquoted(mapping.path)) - len(wanted) - 1
        pickle.root = _under_prefix(mapping.parent, key[: len(key) - rest])
    else:
        raise no_match("--select", wanted, paths)
    conversion.path = wanted


def _without(prefix: str, items: Dict) -> Dict:
    result = Dict()
    for key, value in zip(items[::2], items[1::2], strict=True):
        name = text_of(key)
        if name is not None and f"{name}.".startswith(prefix):
            result += name[len(prefix) :], value
    return result


def _under_prefix(mapping: Node, prefix: str) -> Node:
    """A flat state dict's entries under a prefix, in the same type of dict."""
    items = _without(prefix, entries(mapping) or Dict())
    if type(mapping) is not Call or class_of(mapping) not in DICT_CLASSES:
        return items
    result = Call(mapping.func, Tuple())
    result.steps = [items, *(step for step in mapping.steps if type(step) is not Dict)]
    if (versions := module_versions(mapping)) is not None:
        versions[:] = _without(prefix, versions)
    return result
