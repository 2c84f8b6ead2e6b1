"""Reports what the target cannot take, and no edit to the file can fix."""

from __future__ import annotations

import re

from ..._checkpoint.structure import class_of
from ..._checkpoint.tensors import Subclassed
from ..._tables.findings import DEQUANTIZE
from ..._tables.targets import QUANTIZED_RULES, Rule
from ..conversion import Conversion

_JAGGED = "torch.nested._internal.nested_tensor.NestedTensor"
# float16 dynamic quantization has no tensor of a quantized dtype to give it away.
_PACKED_CLASS = re.compile(
    r"__torch__\.torch\.classes\.(quantized|rnn|sparse|xnnpack)\."
    r"|torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.(dynamic\.|modules\.linear\.)"
)
_PACKED_KEY = re.compile(
    r"_packed_params\._packed_params|_all_weight_values\.|_packed_weight_[ih]h"
)


def apply_target_rules(conversion: Conversion) -> None:
    rules, most = _rules(conversion), conversion.target.dimensions
    for tensor, paths in conversion.inventory.tensors.items():
        key = tensor.target.name if tensor.layout == "strided" else tensor.layout
        _apply(conversion, rules.get(key), paths[0])
        if most is not None and len(tensor.shape) > most:
            message = f"A tensor on MPS may have at most {most} dimensions."
            conversion.find("too-many-dimensions", paths[0], message)
    for site in conversion.inventory.names:
        if site.node.full == _JAGGED and type(site.parent) is Subclassed:
            _apply(conversion, rules.get("nested"), site.path)
    is_said = any(f.code in ("quantized", "unwritable-tensor") for f in conversion.findings)
    if "packed" in rules and not is_said:
        for path in _packed_weights(conversion):
            _apply(conversion, rules["packed"], path)


def _apply(conversion: Conversion, rule: Rule | None, path: str) -> None:
    if rule is None:
        return
    if rule.code != "quantized":
        conversion.find(rule.code, path, rule.message, advice=rule.advice)
    elif conversion.options.dequantize:
        why = conversion.not_dequantized.get(path, "only its own module or code can unpack it")
        advice = "Dequantize the model's state_dict() instead, or get its unquantized weights."
        conversion.find(rule.code, path, f"This cannot be dequantized: {why}.", advice=advice)
    else:  # torch's own quantization, which runs on the CPU
        conversion.find(rule.code, path, rule.message, ways=(*DEQUANTIZE, "cpu"))


def _rules(conversion: Conversion) -> dict[str, Rule]:
    """Whatever the target, --dequantize must leave nothing quantized."""
    rules = conversion.target.rules
    return rules or (QUANTIZED_RULES if conversion.options.dequantize else {})


def _packed_weights(conversion: Conversion) -> list[str]:
    inventory = conversion.inventory
    objects = [site.path for site in inventory.calls if _PACKED_CLASS.match(class_of(site.node))]
    firsts = (paths[0] for paths in inventory.tensors.values())
    return objects or list(filter(_PACKED_KEY.search, firsts))
