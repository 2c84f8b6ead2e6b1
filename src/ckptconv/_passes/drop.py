"""--drop: removes dict entries, and sets attributes to None."""

from __future__ import annotations

from .._checkpoint.structure import Role
from .._checkpoint.walk import Site, Walk
from .._errors import bad_option
from .._pickles.nodes import Node
from .patterns import covers, matches, no_match
from .plan import Plan


def drop(plan: Plan) -> None:
    patterns = plan.options.drop
    used: set[str] = set()
    doomed: list[Site] = []
    paths: list[str] = []
    for site in Walk({"": plan.checkpoint.root}, plan.budget, scalars=True):
        if site.role in (Role.INNER, Role.KEY):
            continue
        if len(paths) < 20_000:
            paths.append(site.path)
        # In a flat state dict, `encoder` means the keys that begin with `encoder.`.
        test = covers if site.role is Role.ENTRY else matches
        hits = [pattern for pattern in patterns if test(pattern, site.path)]
        used.update(hits)
        last = doomed[-1] if doomed else None
        inside = last and site.depth > last.depth and site.path.startswith(last.path)
        if not hits or inside:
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

    removals: dict[int, tuple[list[Node], set[int]]] = {}
    for site in doomed:
        if site.role is Role.ENTRY:
            removals.setdefault(id(site.holder), (site.holder, set()))[1].add(site.at >> 1)
        else:
            site.holder[site.at] = None
    for holder, pairs in removals.values():
        holder[:] = [node for at, node in enumerate(holder) if at >> 1 not in pairs]
    plan.omitted += dict.fromkeys(site.path for site in doomed)
