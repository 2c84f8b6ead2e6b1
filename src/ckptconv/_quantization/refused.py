"""Schemes that are named, and never converted."""

from __future__ import annotations

from .layer import Candidate, Scheme

_BY_NAME = {  # a weight's name, its scheme, and its companions
    "_data": ("quanto", ("_scale", "_shift")),
    "W_q": ("HQQ", ("scale", "zero")),
    "q_weight": ("EXL2", ("q_scale", "q_scale_max")),
}
_TORCHAO = ("scale", "zero_point", "scale_and_zero", "group_scale", "group_zero", "row_scale")
METHODS = {"gptq": "GPTQ", "awq": "AWQ", "bitnet": "BitNet", "hqq": "HQQ", "aqlm": "AQLM"}
CONVERTED = (
    *("", "fp8", "finegrained_fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4"),
    *("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit", "modelopt", "modelopt_fp4"),
)


def recognise(layer: Candidate) -> Scheme | None:
    weight, method = layer.weight, layer.settings.method
    if weight.dtype.kind == "float" and weight.dtype.size > 1:
        return None
    if layer.name.startswith("_") and layer.name.endswith("_qdata"):
        for companion in _TORCHAO:
            layer.take(layer.name.removesuffix("qdata") + companion)
        return Scheme("torchao")
    if method == "metal" and layer.name == "weight" and layer.peek("scales"):
        layer.take("scales")
        layer.take("qbiases")
        return Scheme("Metal", runs_with="Transformers and its kernels package")
    name, companions = _scheme_and_companions(layer)
    taken = [layer.take(companion) for companion in companions]
    if any(taken):
        return Scheme(METHODS.get(method, name))
    is_packed = len(weight.shape) > 1 and weight.dtype.size <= 4 and weight.dtype.name != "bool"
    if method not in CONVERTED and is_packed and "weight" in layer.name.replace("weight_scale", ""):
        layer.take("weight_scale")
        return Scheme(METHODS.get(method, method[:40]))
    return None


def _scheme_and_companions(layer: Candidate) -> tuple[str, tuple[str, ...]]:
    weight, scales = layer.weight, layer.peek("scales")
    if layer.name == "qweight":
        companions = ("qzeros", "scales", "g_idx", "wscales", "scaled_zeros")
        if scales is None:
            return "packed integers", companions
        is_awq = layer.peek("g_idx") is None and scales.shape[-1:] != weight.shape[-1:]
        return ("AWQ" if is_awq else "GPTQ"), companions
    if layer.name == "weight" and weight.dtype.name == "uint32":
        return "MLX", ("scales", "biases")
    if layer.name == "codes" and scales is not None:  # without them, it is any vector quantizer
        return "AQLM", ("codebooks",)
    if layer.path.endswith("._data._data"):  # quanto's four bits
        layer.stem = layer.stem.removesuffix("_data.")
    return _BY_NAME.get(layer.name, ("", ()))
