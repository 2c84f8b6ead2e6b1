"""--drop: removes dict entries, and sets attributes to None."""

from __future__ import annotations

import re

from .._checkpoint.structure import Role, is_script_object
from .._checkpoint.walk import Site, Walk
from .._errors import bad_option
from .._pickles.nodes import Node, text_of
from .conversion import Conversion
from .patterns import covers, is_inside, matches, no_match

_BOOKKEEPING = re.compile(
    r"training|_backend|_non_persistent_buffers_set|_is_full_backward_hook"
    r"|_(forward|backward|state_dict|load_state_dict)_(pre_|post_)?hooks(_\w+)?"
)


def drop(conversion: Conversion) -> None:
    if not conversion.options.drop:
        return
    doomed = _find(conversion)
    omitted = _paths_of(conversion, doomed)
    removals: dict[int, tuple[list[Node], set[int]]] = {}
    for site in doomed:
        if not conversion.flat and is_script_object(site.parent):
            raise bad_option(
                f"--drop matches {site.path}, which the code of an embedded TorchScript module "
                "needs. Drop the whole of that module, or use a narrower pattern."
            )
        if site.role is Role.ENTRY:
            removals.setdefault(id(site.holder), (site.holder, set()))[1].add(site.at >> 1)
        else:
            site.holder[site.at] = None
    for holder, pairs in removals.values():
        holder[:] = [node for at, node in enumerate(holder) if at >> 1 not in pairs]
    conversion.omitted += dict.fromkeys(omitted)


def _paths_of(conversion: Conversion, doomed: list[Site]) -> list[str]:
    """What is taken out of a shared object is gone under each of that object's paths."""
    paths = [site.path for site in doomed]
    shared = (site for site in doomed if conversion.inventory.entered.get(id(site.parent), 0) > 1)
    if slots := {(id(site.holder), site.at) for site in shared}:
        walk = Walk({"": conversion.checkpoint.root}, conversion.budget, scalars=True)
        paths += [site.path for site in walk if (id(site.holder), site.at) in slots]
    return paths


def _is_bookkeeping(site: Site) -> bool:
    """An attribute that every module has, and that its methods need."""
    name = text_of(site.holder[site.at - 1]) if site.role is Role.PLAIN else None
    return name is not None and _BOOKKEEPING.fullmatch(name) is not None


def _find(conversion: Conversion) -> list[Site]:
    """The outermost sites that match."""
    patterns = conversion.options.drop
    used: set[str] = set()
    doomed: list[Site] = []
    paths: list[str] = []
    for site in Walk({"": conversion.checkpoint.root}, conversion.budget, scalars=True):
        if site.role in (Role.INNER, Role.KEY) or _is_bookkeeping(site):
            continue
        if len(paths) < 20_000:
            paths.append(site.path)
        # In a flat state dict, `encoder` means the keys that begin with `encoder.`.
        test = covers if site.role is Role.ENTRY else matches
        hits = [pattern for pattern in patterns if test(pattern, site.path)]
        used.update(hits)
        if not hits:
            continue
        if doomed and site.depth > doomed[-1].depth and is_inside(site.path, doomed[-1].path):
            continue
        if site.role is Role.ITEM:
            raise bad_option(
                f"--drop {hits[0]} matches {site.path}, an item of a list or tuple. Removing it "
                "would renumber the rest. Drop the whole list, or something inside the item."
            )
        doomed.append(site)
    for pattern in patterns:
        if pattern not in used:
            raise no_match("--drop", pattern, paths)
    return doomed
