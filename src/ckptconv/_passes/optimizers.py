"""Turns off what an optimizer was told for CUDA graphs. `load_state_dict` would restore it."""

from __future__ import annotations

from .._checkpoint.structure import entries, fields, members
from .._checkpoint.walk import join
from .conversion import Conversion


def stop_capturing(conversion: Conversion) -> None:
    if conversion.device.startswith("cuda"):
        return
    for site in conversion.inventory.param_groups:
        groups = {join(site.path, str(number)): group for number, group in enumerate(site.node)}
        groups[site.path.removesuffix("param_groups") + "defaults"] = members(site.parent).get(
            "defaults"
        )
        for path, group in groups.items():
            items = entries(group)
            if items and (at := fields(items).get("capturable")) and items[at] is True:
                items[at] = False
                conversion.change(
                    "attribute", join(path, "capturable"), "capturable=True", "capturable=False"
                )
