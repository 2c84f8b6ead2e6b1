"""Finds quantized layers in the whole source, and reports those that stay as they are."""

from __future__ import annotations

import posixpath
from typing import TYPE_CHECKING, Any

from ..._checkpoint.tensors import AnyTensor
from ..._checkpoint.weights import unquoted
from ..._readers.json_file import object_or_empty, read_json
from ..._readers.layout import configs_beside
from ..._tables.dtypes import DType
from ..._tables.findings import WARNING
from ..._tables.libraries import QUANTIZATION_CONFIGS
from ..conversion import Conversion

if TYPE_CHECKING:
    from ..._quantization.survey import Layer


def find_quantized(conversion: Conversion) -> None:
    """Before anything is cut away, so that dropping the scales is no way round."""
    tensors = conversion.inventory.tensors
    dtypes = {tensor.dtype for tensor in tensors}
    is_possible = any(map(_may_hold_codes, dtypes))
    if not (is_possible or conversion.options.dequantize):
        return
    from ..._quantization.settings import Settings
    from ..._quantization.survey import survey

    named = {unquoted(path): tensor for tensor, paths in tensors.items() for path in paths}
    settings = Settings(list(configs_of(conversion).values()), conversion.checkpoint.metadata)
    conversion.survey = survey(named, settings)


def _may_hold_codes(dtype: DType) -> bool:
    return dtype.name in ("int32", "uint32") or (dtype.size == 1 and dtype.name != "bool")


def configs_of(conversion: Conversion) -> dict[str, dict[str, Any]]:
    """The configs in the part's folder, or beside a file that has a library's name for weights."""
    model, part = conversion.model, conversion.part
    if model.format.is_folder or model.is_whole:
        folder = posixpath.dirname(part.name)
        names = (posixpath.join(folder, name) for name in QUANTIZATION_CONFIGS)
        blobs = {name: model.files[name] for name in names if name in model.files}
        if part.weights is None and model.parts[0].weights is not None:
            return {}  # the configs are for the main weights
    else:
        beside = configs_beside(conversion.source, conversion.files)
        blobs = {entry.name: entry.open(conversion.files) for entry in beside}
    if conversion.options.dequantize:
        return {name: read_json(blob, name) for name, blob in blobs.items()}
    return {name: object_or_empty(blob) for name, blob in blobs.items()}


def protect_quantized(conversion: Conversion) -> None:
    """Undo the casts of what is still quantized, and say what that means for the target."""
    if (survey := conversion.survey) is None:
        return
    kept, layers = conversion.inventory.tensors, list(survey.layers)
    if not conversion.options.dequantize or any(layer.weight in kept for layer in layers):
        layers += survey.unscaled
    for layer in layers:
        _protect(conversion, layer)
    for tensor in (*survey.for_activations.values(), *survey.strays.values()):
        if layers and tensor in kept:
            spare(conversion, tensor)
    if conversion.options.dequantize:
        message = "This belongs to a quantization or smoothing that ckptconv does not understand."
        for path, tensor in survey.strays.items():
            if tensor in kept:
                conversion.find("quantized", path, message)


def spare(conversion: Conversion, tensor: AnyTensor) -> None:
    tensor.target = tensor.dtype
    if tensor.dtype.size == 8:  # float64 is no part of any packing, and must go
        tensor.target = conversion.target.casts.get(tensor.dtype, tensor.dtype)
    if not tensor.dtype.is_float8:
        conversion.spared.setdefault(tensor, "scale")


def _protect(conversion: Conversion, layer: Layer) -> None:
    kept = conversion.inventory.tensors
    members = [tensor for tensor in (layer.weight, *layer.companions.values()) if tensor in kept]
    if layer.weight not in kept:
        members = [tensor for tensor in members if tensor.dtype.is_float8 and layer.scheme.recipe]
    would_change = any(t.dtype.is_float8 and t.target is not t.dtype for t in members)
    for tensor in members:
        spare(conversion, tensor)
    is_cut = layer.weight in kept and len(members) <= len(set(layer.companions.values()))
    must_be_plain = conversion.target.is_accelerator or conversion.options.dequantize
    if members and (would_change or is_cut or must_be_plain):
        _report(conversion, layer, kept[members[0]][0], is_cut)


def _report(conversion: Conversion, layer: Layer, path: str, is_cut: bool) -> None:
    scheme, severity, advice = layer.scheme, None, None
    is_float8 = any(t.dtype.is_float8 for t in (layer.weight, *layer.companions.values()))
    if conversion.options.dequantize:
        why = conversion.not_dequantized.get(layer.path, "another layer is not understood")
        message = f"This {scheme.name} weight cannot be dequantized: {why}."
    elif is_cut:
        message = f"This {scheme.name} weight means nothing without the scales that were left out."
    elif scheme.runs_with:
        message = f"This {scheme.name} weight runs on MPS only through {scheme.runs_with}."
        severity = WARNING
        advice = "Install that" + (", or convert with --dequantize." if scheme.recipe else ".")
    else:
        message = f"This {scheme.name} weight is of no use on MPS until its scales are applied."
    conversion.find("scaled-float8" if is_float8 else "quantized", path, message, severity, advice)
