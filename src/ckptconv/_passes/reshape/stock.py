"""What comes before and after --drop, --select and --state-dict."""

from __future__ import annotations

from ..._checkpoint.inventory import take_inventory
from ..._errors import bad_option
from ..conversion import Conversion


def refuse_to_cut_code(conversion: Conversion) -> None:
    if conversion.reshapes and conversion.checkpoint.format.has_code and not conversion.flat:
        raise bad_option(
            "A TorchScript file's code needs every part of it. To use --select or --drop, take "
            "only its weights: add --state-dict."
        )


def take_stock(conversion: Conversion) -> None:
    """Take the inventory again, and list the tensors that have gone."""
    if not conversion.reshapes or (conversion.was_flat and not conversion.is_cut):
        return
    before, roots = conversion.inventory, {conversion.path: conversion.checkpoint.root}
    conversion.inventory = take_inventory(roots, conversion.budget)
    named = set(conversion.omitted)
    for tensor, paths in before.tensors.items():
        if tensor not in conversion.inventory.tensors and not _is_under(paths[0], named):
            conversion.omitted.append(paths[0])


def _is_under(path: str, named: set[str]) -> bool:
    while named and path and path not in named:
        path = path.rpartition(".")[0]
    return path in named
