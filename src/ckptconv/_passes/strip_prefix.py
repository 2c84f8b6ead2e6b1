"""--strip-prefix: removes what DataParallel and torch.compile wrap around a model."""

from __future__ import annotations

import re

from .._checkpoint.index import build_index
from .._checkpoint.structure import (
    Role,
    attributes,
    class_of,
    compiled_module,
    entries,
    roots,
    tensor_in,
    values_of,
)
from .._checkpoint.walk import Site, Walk, join
from .._errors import OptionError
from .._pickles.nodes import Dict, Node, text_of
from .plan import Plan

_PREFIXES = ("module.", "_orig_mod.")
_COMPILED = re.compile(r"(?<=\.)_orig_mod\.")
_WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
}


def stripped(name: str) -> str:
    """Inside a name only `_orig_mod` goes: a model may call a part of its own `module`."""
    at = 0
    while name.startswith(_PREFIXES, at):
        at = name.index(".", at) + 1
    return _COMPILED.sub("", name[at:])


def wrapped_paths(plan: Plan) -> set[str]:
    """Where the modules inside wrapper objects are. A state dict no longer shows that."""
    if not any(class_of(site.node) in _WRAPPERS for site in plan.index.calls):
        return set()
    sites = Walk({"": plan.checkpoint.root}, plan.budget)
    return {join(s.path, name) for s in sites if (name := _WRAPPERS.get(class_of(s.node)))}


def _outside_wrappers(parent: str, name: str, wrapped: set[str]) -> str:
    kept = []
    for part in name.split("."):
        parent = join(parent, part)
        if parent not in wrapped:
            kept.append(part)
    return ".".join(kept)


def module_versions(mapping: Node) -> Dict | None:
    """A state dict's `_metadata`, which is keyed by module prefix."""
    return entries(values_of(attributes(mapping)).get("_metadata"))


def unwrapped(node: Node) -> Node:
    for _ in range(8):
        if (name := _WRAPPERS.get(class_of(node))) is None:
            break
        children = values_of(entries(values_of(attributes(node)).get("_modules")))
        if (inner := compiled_module(node) or children.get(name)) is None:
            break
        node = inner
    return node


def is_state_dict(items: Dict) -> bool:
    return any(tensor_in(value) is not None for value in items[1::2])


def strip_prefix(plan: Plan, wrapped: set[str]) -> None:
    pickle = plan.checkpoint.pickles["data"]
    sites: list[Site] = [s for s in Walk({plan.path: pickle.root}, plan.budget) if s.first]
    renamed: set[int] = set()
    removed = False
    for site in sites:
        if (inner := unwrapped(site.node)) is not site.node and site.role is not Role.KEY:
            plan.change("prefix", site.path, class_of(site.node), class_of(inner))
            site.holder[site.at], removed = inner, True
            if site.parent is None:
                pickle.root = inner
        elif (items := entries(site.node)) and id(items) not in renamed:
            renamed.add(id(items))
            if is_state_dict(items):
                _rename(plan, site, items, wrapped)
    if removed:
        # A freed module takes its wrapper's place in the index too, or later passes would miss it.
        calls = plan.index.calls
        paths = {id(site.node): site.path for site in reversed(calls)}
        for at, site in enumerate(calls):
            if (inner := unwrapped(site.node)) is not site.node and id(inner) in paths:
                calls[at] = site._replace(node=inner, path=paths[id(inner)])
        plan.index.keep_only(build_index(roots(plan.checkpoint), plan.budget))


def _rename(plan: Plan, site: Site, items: Dict, wrapped: set[str]) -> None:
    owners: dict[str, str] = {}
    for at in range(0, len(items), 2):
        if (name := text_of(items[at])) is None:
            continue
        new = stripped(_outside_wrappers(site.path, name, wrapped) if wrapped else name)
        if owners.setdefault(new, name) != name:
            raise OptionError(
                "name-collision",
                f"--strip-prefix would give {owners[new]} and {name} the same name. Leave one out "
                "with --drop, or choose a part with --select.",
            )
        if new != name:
            plan.change("prefix", join(site.path, name), name, new)
            items[at] = new
    if (versions := module_versions(site.node)) is not None:
        # A wrapper comes before the module inside it, whose version is the one to keep.
        kept = {stripped(f"{k}.")[:-1]: v for k, v in values_of(versions).items()}
        versions[:] = [node for pair in kept.items() for node in pair]
