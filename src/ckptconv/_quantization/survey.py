"""Finds every quantized layer of a part. The first in SCHEMES that knows a tensor has it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from .._checkpoint.tensors import AnyTensor, Tensor
from .._streaming.recipe import Recipe
from . import bitsandbytes, comfy, compressed_tensors, float4, float8, names, refused
from .layer import Candidate, Catalogue, NotUnderstood, Scheme, need
from .settings import Settings

SCHEMES: tuple[Callable[[Candidate], Scheme | None], ...] = (
    refused.recognise,
    bitsandbytes.recognise_4_bits,
    bitsandbytes.recognise_int8,
    compressed_tensors.recognise,
    float4.recognise_mxfp4,
    float4.recognise_nvfp4,
    float8.recognise,
)
_OF_SCALED_LAYERS = ("scale_input", "input_scale")


class Layer(NamedTuple):
    path: str
    weight: AnyTensor
    scheme: Scheme
    companions: dict[str, AnyTensor]  # without which the weight means nothing
    doubt: str = ""  # why it cannot be converted, where the rest of the file shows that

    def recipe(self) -> Recipe:
        need(not self.doubt, self.doubt)
        if self.scheme.recipe is None:
            raise NotUnderstood("ckptconv does not convert this scheme")
        return self.scheme.recipe()


class Survey(NamedTuple):
    settings: Settings
    layers: list[Layer]
    for_activations: dict[str, AnyTensor]
    strays: dict[str, AnyTensor]  # named as a part of a quantized layer, but claimed by none
    unscaled: list[Layer]  # float8 with no scale, in a file whose convention allows that


def survey(tensors: dict[str, AnyTensor], settings: Settings) -> Survey:
    layers = _layers(tensors, settings)
    claimed = {path for layer in layers for path in (layer.path, *layer.companions)}
    rest = {path: tensor for path, tensor in tensors.items() if path not in claimed}
    seems_scaled = names.scaled_float8(tensors)
    for_activations = {}
    if layers or seems_scaled or settings.says_quantized:
        weights = {path for layer in layers for path in (layer.path, layer.scheme.output) if path}
        has_cache = settings.first("kv_cache_scheme") or settings.first("kv_cache_quant_algo")
        activations = names.Activations(tensors, weights, bool(has_cache))
        for_activations = {p: tensor for p, tensor in rest.items() if activations.has_scale(p)}
    rest = {path: tensor for path, tensor in rest.items() if path not in for_activations}
    found = Survey(settings, layers, for_activations, _strays(rest, tensors, layers), [])
    _add_lone_float8(found, rest, seems_scaled, tensors)
    return found


def _strays(
    rest: dict[str, AnyTensor], tensors: dict[str, AnyTensor], layers: list[Layer]
) -> dict[str, AnyTensor]:
    has_scale = names.Quantized(p for p, t in tensors.items() if t.dtype.size == 1).has_scale
    stems = {names.stem_of(layer.path) for layer in layers}

    def is_stray(path: str) -> bool:
        name = path.rpartition(".")[2]
        if name in names.SHIFTS:
            return names.stem_of(path) in stems
        is_scale = has_scale(path) and not re.fullmatch(names.OF_A_LAYER, name)
        return is_scale or re.search(names.DESCRIBES_WEIGHTS, path) is not None

    return {path: tensor for path, tensor in rest.items() if is_stray(path)}


def _layers(tensors: dict[str, AnyTensor], settings: Settings) -> list[Layer]:
    catalogue, layers = Catalogue(tensors, settings), []
    for path, tensor in tensors.items():
        if type(tensor) is not Tensor:
            continue
        for recognise in SCHEMES:
            candidate = Candidate(path, tensor, catalogue)
            if (scheme := recognise(candidate)) is not None:
                taken = {p: tensors[p] for p in candidate.taken}
                layers.append(Layer(path, tensor, scheme, taken, settings.doubt))
                break
    companions = {path for layer in layers for path in layer.companions}
    return [layer for layer in layers if layer.path not in companions]


def _add_lone_float8(
    found: Survey,
    rest: dict[str, AnyTensor],
    seems_scaled: dict[str, list[str]],
    tensors: dict[str, AnyTensor],
) -> None:
    """Only ComfyUI leaves some float8 matrices unscaled. Elsewhere, their scales have been lost."""
    settings = found.settings
    is_comfy = _is_comfy(found, tensors)
    lacks_scales = settings.says_quantized or any(x.weight.dtype.is_float8 for x in found.layers)
    for path, tensor in rest.items():
        is_weight = tensor.dtype.kind == "float" and path not in found.strays
        is_suspect = path in seems_scaled or (lacks_scales and len(tensor.shape) > 1)
        is_first = not found.layers and not found.unscaled
        if tensor.dtype.is_float8 and is_suspect and (is_weight or is_first):
            evidence = {p: tensors[p] for p in seems_scaled.get(path, ())}
            layer = Layer(path, tensor, Scheme(float8.NAME, _no_scale), evidence)
            was_scaled = any(names.stem_of(path) + name in tensors for name in _OF_SCALED_LAYERS)
            is_small = len(tensor.shape) < 2 and "weight" not in path
            is_plain = is_weight and (is_small or (is_comfy and not was_scaled))
            (found.unscaled if is_plain else found.layers).append(layer)
        elif _lacks_its_scale(path, tensor, settings):
            scheme = Scheme(settings.method or "packed", _no_scale)
            found.layers.append(Layer(path, tensor, scheme, {}))


def _is_comfy(found: Survey, tensors: dict[str, AnyTensor]) -> bool:
    markers = (comfy.MARKER, comfy.OLD_MARKER, "scale_weight")
    is_marked = bool(found.settings.markers) or any(path.endswith(markers) for path in tensors)
    return is_marked and not any(path.endswith("_scale_inv") for path in tensors)


def _lacks_its_scale(path: str, tensor: AnyTensor, settings: Settings) -> bool:
    is_bytes = tensor.dtype.name in ("int8", "uint8") and len(tensor.shape) > 1
    return is_bytes and settings.says_quantized and path.endswith("weight")


def _no_scale() -> Recipe:
    raise NotUnderstood("it has no scale in a form that ckptconv knows")
