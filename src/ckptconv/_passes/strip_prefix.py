"""--strip-prefix: removes what DataParallel and torch.compile wrap around a model."""

from __future__ import annotations

import re

from .._checkpoint.inventory import take_inventory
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
from .conversion import Conversion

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


def find_wrappers(conversion: Conversion) -> None:
    """Note where the modules inside wrapper objects are. A state dict no longer shows that."""
    if not (conversion.flat and conversion.options.strip_prefix):
        return
    if any(class_of(site.node) in _WRAPPERS for site in conversion.inventory.calls):
        sites = Walk({"": conversion.checkpoint.root}, conversion.budget)
        names = ((site.path, _WRAPPERS.get(class_of(site.node))) for site in sites)
        conversion.wrapped = {join(path, name) for path, name in names if name}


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


def strip_prefix(conversion: Conversion) -> None:
    if not conversion.options.strip_prefix or conversion.checkpoint.format.has_code:
        return
    pickle = conversion.checkpoint.pickles["data"]
    sites: list[Site] = [
        s for s in Walk({conversion.path: pickle.root}, conversion.budget) if s.first
    ]
    renamed: set[int] = set()
    removed = False
    for site in sites:
        if (inner := unwrapped(site.node)) is not site.node and site.role is not Role.KEY:
            conversion.change("prefix", site.path, class_of(site.node), class_of(inner))
            site.holder[site.at], removed = inner, True
            if site.parent is None:
                pickle.root = inner
        elif (items := entries(site.node)) and id(items) not in renamed:
            renamed.add(id(items))
            if is_state_dict(items):
                _rename(conversion, site, items, conversion.wrapped)
    if removed:
        # A freed module takes its wrapper's place in the inventory, or later passes would miss it.
        calls = conversion.inventory.calls
        paths = {id(site.node): site.path for site in reversed(calls)}
        for at, site in enumerate(calls):
            if (inner := unwrapped(site.node)) is not site.node and id(inner) in paths:
                calls[at] = site._replace(node=inner, path=paths[id(inner)])
        conversion.inventory.keep_only(
            take_inventory(roots(conversion.checkpoint), conversion.budget)
        )


def _rename(conversion: Conversion, site: Site, items: Dict, wrapped: set[str]) -> None:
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
            conversion.change("prefix", join(site.path, name), name, new)
            items[at] = new
    if (versions := module_versions(site.node)) is not None:
        # A wrapper comes before the module inside it, whose version is the one to keep.
        kept = {stripped(f"{k}.")[:-1]: v for k, v in values_of(versions).items()}
        versions[:] = [node for pair in kept.items() for node in pair]


def note_prefixes(conversion: Conversion) -> None:
    if conversion.options.strip_prefix:
        return
    wrapped = [site for site in conversion.inventory.calls if unwrapped(site.node) is not site.node]
    for site in wrapped:
        message = f"The model is inside a {class_of(site.node).rpartition('.')[2]} wrapper."
        conversion.find("wrapper-prefix", site.path, message)
    for path, prefix in conversion.inventory.prefixed.items():
        message = f'The keys here have "{prefix}" in them, from DataParallel or torch.compile.'
        conversion.find("wrapper-prefix", path, message)
