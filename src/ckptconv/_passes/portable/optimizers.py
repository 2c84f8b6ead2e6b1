"""Turns off what an optimizer was told for CUDA graphs. `load_state_dict` would restore it."""

from __future__ import annotations

import re

from ..._checkpoint.walk import Walk
from ..conversion import Conversion

_SETTING = re.compile(r"(param_groups\..+|defaults)\.capturable$")


def stop_capturing(conversion: Conversion) -> None:
    if conversion.device.startswith("cuda"):
        return
    inventory = conversion.inventory
    # A flattened state has no list of groups, but it does count its steps.
    counts_steps = (paths[0].endswith(".step") for paths in inventory.tensors.values())
    if not (inventory.param_groups or any(counts_steps)):
        return
    root = {conversion.path: conversion.checkpoint.root}
    for site in Walk(root, conversion.budget, scalars=True):
        if site.node is True and _SETTING.search(site.path):
            conversion.replace(site, False)
            conversion.change("attribute", site.path, "capturable=True", "capturable=False")
