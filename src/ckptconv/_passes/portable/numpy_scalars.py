"""Makes numpy scalars Python numbers, where nothing else keeps a file from loading by default."""

from __future__ import annotations

from collections.abc import Iterator

from ..._checkpoint.checkpoint import Archive
from ..._checkpoint.imports import SAFE
from ..._checkpoint.inline import is_numpy_scalar, python_number
from ..._checkpoint.tensors import StoragelessTensor, Subclassed
from ..._checkpoint.walk import Site, Walk
from ..._pickles.nodes import Call, FrozenSet, Global, Node, Set
from ..._tables.releases import NEVER
from ..conversion import Conversion

_ONLY_OBSTACLE = "This numpy number is all that keeps torch.load from reading the file by default."


def make_numbers_plain(conversion: Conversion) -> None:
    if conversion.trusted or conversion.writer.format.weights_only == NEVER:
        return
    if not any(is_numpy_scalar(site.node) for site in conversion.inventory.calls):
        return
    numbers = []
    for site in _sites(conversion):
        if (found := python_number(site.node, conversion.files)) is not None:
            numbers.append((site, *found))
        elif _needs_trust(site.node):
            return
    for site, dtype, number in numbers:
        if conversion.only_checks:
            conversion.find("numpy-scalar", site.path, _ONLY_OBSTACLE)
        else:
            conversion.replace(site, number)
            conversion.change("number", site.path, f"numpy.{dtype.name}", type(number).__name__)


def _sites(conversion: Conversion) -> Iterator[Site]:
    def enter(site: Site) -> bool:
        return type(site.node) is not Archive and not is_numpy_scalar(site.node)

    walk = Walk({conversion.path: conversion.checkpoint.root}, conversion.budget, enter=enter)
    return (site for site in walk if site.first)


def _needs_trust(node: Node) -> bool:
    name = node.func if type(node) in (Call, Subclassed, StoragelessTensor) else node
    if isinstance(name, Global):
        return name.full not in SAFE
    return type(node) in (Call, Set, FrozenSet)
