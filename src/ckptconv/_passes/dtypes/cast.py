"""Chooses each tensor's new dtype."""

from __future__ import annotations

from ..._checkpoint.structure import tensor_in
from ..._checkpoint.tensors import StoragelessTensor, Tensor
from ..._report import Change
from ..._tables.dtypes import FLOAT32
from ..._writers.storages import by_storage, overlapping
from ..conversion import Conversion


def choose_targets(conversion: Conversion) -> None:
    casts, wanted = conversion.target.casts, conversion.options.wanted_dtype
    for tensor in conversion.inventory.tensors:
        tensor.target = casts.get(tensor.dtype, tensor.dtype)
        if tensor in conversion.dequantized:
            tensor.target = conversion.dequantized[tensor].dtype
        if wanted and tensor.dtype.kind == "float" and tensor not in conversion.spared:
            tensor.target = wanted


def agree_on_overlaps(conversion: Conversion) -> None:
    """Views of the same bytes stay tied, so sparing one of them from --dtype spares them all."""
    if not (conversion.options.dtype and conversion.spared):
        return
    shared = (views for views in by_storage(conversion.inventory.tensors).values() if views[1:])
    for views in shared:
        for _, _, cluster in overlapping(views):
            spared = {view.dtype: view.target for view in cluster if view in conversion.spared}
            for view in cluster:
                view.target = spared.get(view.dtype, view.target)


def keep_quantizers(conversion: Conversion) -> None:
    """torch requires the scales inside its own quantized tensors to be float64."""
    for tensor in conversion.inventory.tensors:
        if type(tensor) is Tensor and tensor.quantizer:
            for part in filter(None, map(tensor_in, tensor.quantizer)):
                part.target = part.dtype


def record_casts(conversion: Conversion) -> None:
    widened = []
    for tensor, paths in conversion.inventory.tensors.items():
        if type(tensor) is StoragelessTensor and tensor.components:
            tensor.target = (tensor_in(tensor.components["values"]) or tensor).target
        elif tensor.target is not tensor.dtype or tensor in conversion.dequantized:
            kind, old = "dtype", tensor.dtype.name
            if tensor in conversion.dequantized:
                kind, old = "dequantize", conversion.dequantized[tensor].scheme
            change = Change(kind, paths[0], old, tensor.target.name, paths[1:], tensor.shape)
            conversion.changes.append(change)
            if type(tensor) is Tensor:
                conversion.casts.append(tensor)
                conversion.cast_changes.append(change)
            if tensor.dtype.size == 1:
                widened.append(change)
    for change in widened:
        conversion.find(
            "float8-widened",
            change.path,
            f"float8 is widened to {change.to}. No value changes, but it takes "
            f"{'four times' if change.to == FLOAT32.name else 'twice'} the space.",
        )
