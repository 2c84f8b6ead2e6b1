"""Chooses each tensor's new dtype."""

from __future__ import annotations

from .._checkpoint.structure import tensor_in
from .._checkpoint.tensors import StoragelessTensor, Tensor
from .._report import Change
from .._tables.dtypes import FLOAT32
from .._writers.storages import by_storage, overlapping
from .conversion import Conversion
from .scales import scaled_float8
from .spare import note_spared


def cast(conversion: Conversion) -> None:
    tensors, casts, wanted = (
        conversion.inventory.tensors,
        conversion.target.casts,
        conversion.options.wanted_dtype,
    )
    for tensor in tensors:
        tensor.target = casts.get(tensor.dtype, tensor.dtype)
        if wanted and tensor.dtype.kind == "float" and tensor not in conversion.spared:
            tensor.target = wanted
    if wanted:
        _agree_on_overlaps(conversion)
        note_spared(conversion)
    scaled = {
        t: s for t, s in scaled_float8(conversion.inventory).items() if t.target is not t.dtype
    }
    only_scales = all(scaled.values())  # as when the weights are packed into integers
    for tensor, is_scale in scaled.items():
        if only_scales or not is_scale:
            conversion.find(
                "scaled-float8",
                tensors[tensor][0],
                "These float8 values must be multiplied by scales kept in the file. A loader "
                "does that only for float8, so widening them would ruin the model.",
            )
        tensor.target = tensor.dtype
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.quantizer:  # torch keeps these scales in float64
            for part in filter(None, map(tensor_in, tensor.quantizer)):
                part.target = part.dtype


def _agree_on_overlaps(conversion: Conversion) -> None:
    for views in by_storage(conversion.inventory.tensors).values():
        for _, _, cluster in overlapping(views) if len(views) > 1 else ():
            spared = {view.dtype: view.target for view in cluster if view in conversion.spared}
            for view in cluster:
                view.target = spared.get(view.dtype, view.target)


def record_casts(conversion: Conversion) -> None:
    widened = []
    for tensor, paths in conversion.inventory.tensors.items():
        if type(tensor) is StoragelessTensor and tensor.components:
            tensor.target = (tensor_in(tensor.components["values"]) or tensor).target
        elif tensor.target is not tensor.dtype:
            old, new = tensor.dtype.name, tensor.target.name
            change = Change("dtype", paths[0], old, new, tuple(paths[1:]), tensor.shape)
            conversion.changes.append(change)
            if type(tensor) is Tensor:
                conversion.casts.append((tensor, change))
            if tensor.dtype.size == 1:
                widened.append(change)
    for change in widened:
        conversion.find(
            "float8-widened",
            change.path,
            f"float8 is widened to {change.to}. No value changes, but it takes "
            f"{'four times' if change.to == FLOAT32.name else 'twice'} the space.",
        )
