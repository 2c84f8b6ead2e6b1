"""--strip-prefix: removes what DataParallel, torch.compile and their like wrap around a model."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..._checkpoint.choice import is_whole_module
from ..._checkpoint.inventory import take_inventory
from ..._checkpoint.structure import (
    Role,
    class_of,
    entries,
    module_versions,
    roots,
    tensor_in,
    values_of,
)
from ..._checkpoint.walk import Site, Walk, join
from ..._errors import OptionError
from ..._pickles.nodes import Dict, text_of
from ..._shell import word
from ..._tables.wrappers import CHILD_OF, COUNTERS, PRIVATE_NAMES
from ..conversion import Conversion
from ..portable.wrappers import added_attributes, child_name, unwrapped

_MODULE = "module."


def find_wrappers(conversion: Conversion) -> None:
    """Note where the modules inside wrapper objects are. A state dict no longer shows that."""
    if not (conversion.flat and conversion.options.strip_prefix):
        return
    if any(is_whole_module(site.node) for site in conversion.inventory.calls):
        for site in Walk({"": conversion.checkpoint.root}, conversion.budget):
            if (name := child_name(site.node)) is not None:
                conversion.wrapped[join(site.path, name)] = True
            elif class_of(site.node).startswith("torch.nn.modules."):
                conversion.wrapped[join(site.path, "module")] = False


def _tensor_keys(items: Dict) -> list[str]:
    return [key for key, value in values_of(items).items() if tensor_in(value) is not None]


def _stripper(items: Dict, path: str, wrapped: dict[str, bool]) -> Callable[[str], str]:
    """`module.` is a wrapper's only if every weight has it: a model may have such a part."""

    def outside_wrappers(name: str) -> str:
        *parents, last = name.split(".")
        here, kept = path, []
        for part in parents:
            here = join(here, part) if wrapped else ""
            if part not in PRIVATE_NAMES and not wrapped.get(here):
                kept.append(part)
        return ".".join((*kept, last))

    weights = (key for key in _tensor_keys(items) if not re.fullmatch(COUNTERS, key))
    names = [outside_wrappers(key) for key in weights]
    is_exact = any(join(path, child) in wrapped for child in CHILD_OF.values())
    depth = 0  # how many times "module." begins every name
    while names and not is_exact and all(n.startswith(_MODULE * (depth + 1)) for n in names):
        depth += 1

    def strip(name: str) -> str:
        name = outside_wrappers(name)
        for _ in range(depth):
            name = name.removeprefix(_MODULE)
        return name

    return strip


def strip_prefix(conversion: Conversion) -> None:
    if not conversion.options.strip_prefix or conversion.checkpoint.format.has_code:
        return
    walk = Walk({conversion.path: conversion.checkpoint.root}, conversion.budget)
    renamed: set[int] = set()
    removed = False
    for site in [site for site in walk if site.first]:
        if (inner := unwrapped(site.node)) is not site.node and site.role is not Role.KEY:
            conversion.change("prefix", site.path, class_of(site.node), class_of(inner))
            conversion.omitted += [join(site.path, name) for name in added_attributes(site.node)]
            conversion.replace(site, inner)
            removed = True
        elif (items := entries(site.node)) and id(items) not in renamed and _tensor_keys(items):
            renamed.add(id(items))
            _rename(conversion, site, items)
    if removed:
        _forget_wrappers(conversion)


def _forget_wrappers(conversion: Conversion) -> None:
    """A freed module takes its wrapper's place in the inventory, or later passes would miss it."""
    calls = conversion.inventory.calls
    paths = {id(site.node): site.path for site in reversed(calls)}
    for at, site in enumerate(calls):
        if (inner := unwrapped(site.node)) is not site.node and id(inner) in paths:
            calls[at] = site._replace(node=inner, path=paths[id(inner)])
    conversion.inventory.keep_only(take_inventory(roots(conversion.checkpoint), conversion.budget))


def _collision(first: str, second: str) -> OptionError:
    return OptionError(
        "name-collision",
        f"--strip-prefix would give {first} and {second} the same name. Leave one out with "
        "--drop, or choose a part with --select.",
    )


def _rename(conversion: Conversion, site: Site, items: Dict) -> None:
    strip = _stripper(items, site.path, conversion.wrapped)
    owners: dict[str, tuple[str, object]] = {}
    kept = Dict()
    for key, value in zip(items[::2], items[1::2], strict=True):
        name = text_of(key)
        new = key if name is None else strip(name)
        if name is not None and new != name:
            conversion.change("prefix", join(site.path, name), name, new)
        if name is not None and owners.setdefault(new, (name, value))[0] != name:
            if owners[new][1] is value:
                continue  # Lightning's wrapper holds one model under two names
            raise _collision(owners[new][0], name)
        kept += key if new == name else new, value
    items[:] = kept
    _note_kept_prefix(conversion, site.path, items)
    if (versions := module_versions(site.node)) is not None:
        # A wrapper comes before the module inside it, whose version is the one to keep.
        stripped = {strip(f"{k}.")[:-1]: v for k, v in values_of(versions).items()}
        versions[:] = [node for pair in stripped.items() for node in pair]


def _note_kept_prefix(conversion: Conversion, path: str, items: Dict) -> None:
    names = _tensor_keys(items)
    inside = [name for name in names if name.startswith(_MODULE)]
    if inside and {name.removeprefix(_MODULE) for name in inside} == set(names) - set(inside):
        raise _collision(inside[0], inside[0].removeprefix(_MODULE))  # two copies of one model
    if inside:
        message = 'Only some keys begin with "module.", so that was taken for a part of the model.'
        conversion.find("prefix-kept", path, message, path=word(join(path, "module")))


def note_prefixes(conversion: Conversion) -> None:
    if conversion.options.strip_prefix:
        return
    wrapped = [site for site in conversion.inventory.calls if unwrapped(site.node) is not site.node]
    for site in wrapped:
        message = f"The model is inside a {class_of(site.node).rpartition('.')[2]} wrapper."
        conversion.find("wrapper-prefix", site.path, message)
    for site in conversion.inventory.prefixed.values():
        items = Dict(site.holder)
        strip = _stripper(items, "", {})
        if (key := next((k for k in _tensor_keys(items) if strip(k) != k), None)) is not None:
            wrapper = next((part for part in key.split(".") if part in PRIVATE_NAMES), "module")
            path = site.path.removesuffix(text_of(site.holder[site.at - 1]) or "").rstrip(".")
            message = f'The keys here have "{wrapper}." in them, from a wrapper used in training.'
            conversion.find("wrapper-prefix", path, message)
