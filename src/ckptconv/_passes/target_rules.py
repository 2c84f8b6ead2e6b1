"""Reports what the target cannot take, and no edit to the file can fix."""

from __future__ import annotations

from .._checkpoint.inline import array_dtype
from .conversion import Conversion


def apply_target_rules(conversion: Conversion) -> None:
    rules = conversion.target.rules
    for tensor, paths in conversion.inventory.tensors.items():
        for key in (tensor.layout, tensor.target.name):
            if key in rules and (key is tensor.layout or tensor.layout == "strided"):
                rule = rules[key]
                conversion.find(rule.code, paths[0], rule.message, advice=rule.advice)
    for site in conversion.inventory.calls:
        dtype = array_dtype(site.node)
        if dtype in conversion.target.casts:
            conversion.find(
                "numpy-float64",
                site.path,
                "This numpy array holds 64-bit floats, and was left alone. It loads on a Mac, "
                "but a tensor made from it cannot go to MPS.",
            )
