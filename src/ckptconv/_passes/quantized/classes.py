"""In a pickle, some libraries' quantized weights are objects that only their code can unpack."""

from __future__ import annotations

from collections.abc import Iterator

from ..._checkpoint.structure import class_of
from ..._checkpoint.tensors import Subclassed
from ..._tables.findings import WARNING
from ..conversion import Conversion, QuantizedObject
from .layers import spare

_BITSANDBYTES = "bitsandbytes"
_DEEPEST = 5  # the most steps from a quantized object down to one of its tensors


def find_quantized_classes(conversion: Conversion) -> None:
    """Before --state-dict takes the objects away from around their tensors."""
    if not (objects := dict(_quantized_objects(conversion))):
        return
    inside = [
        (tensor, paths[0], holder)
        for tensor, paths in conversion.inventory.tensors.items()
        for holder in _holders(paths[0])
        if holder in objects
    ]
    # A layer of bitsandbytes holds plain numbers until it is first moved to a device.
    packed = {holder for t, path, holder in inside if t.dtype.size == 1 or "quant_state" in path}
    for tensor, _, holder in inside:
        if objects[holder] != _BITSANDBYTES or holder in packed:
            owner = QuantizedObject(holder, objects[holder])
            conversion.in_quantized_class.setdefault(tensor, owner)


def _quantized_objects(conversion: Conversion) -> Iterator[tuple[str, str]]:
    for site in conversion.inventory.names:
        library = site.node.full.removeprefix("optimum.").partition(".")[0]
        if type(site.parent) is Subclassed and library in ("torchao", "quanto"):
            yield site.path, library
    for site in conversion.inventory.calls:
        if class_of(site.node).startswith("bitsandbytes.nn."):
            yield site.path, _BITSANDBYTES


def _holders(path: str) -> list[str]:
    return ["", *(path.rsplit(".", up)[0] for up in range(_DEEPEST, -1, -1))]


def protect_quantized_classes(conversion: Conversion) -> None:
    tensors = conversion.inventory.tensors
    kept = {t: owner for t, owner in conversion.in_quantized_class.items() if t in tensors}
    for tensor in kept:
        spare(conversion, tensor)
    must_unpack = conversion.options.dequantize or conversion.flat
    for path, library in dict(kept.values()).items():
        if library != _BITSANDBYTES and (must_unpack or conversion.target.is_accelerator):
            message = f"This is a quantized tensor of {library}, which ckptconv does not convert."
            conversion.find("quantized", path, message)
        elif must_unpack:
            message = "This is a layer of bitsandbytes, whose weight only its own code can unpack."
            advice = "Save the model's state_dict(), and convert that with --dequantize."
            conversion.find("quantized", path, message, advice=advice)
        elif conversion.target.is_accelerator:
            message = "This layer is quantized, and runs on MPS only through bitsandbytes."
            conversion.find("quantized", path, message, WARNING, "Install that library.")
