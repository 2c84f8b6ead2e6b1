"""The operators in TorchScript code that torch does not have on a Mac."""

from __future__ import annotations

import re

from ..conversion import Conversion

_ONE_BACKEND = {"cudnn": "cuDNN", "miopen": "MIOpen", "mkldnn": "oneDNN", "cuda": "CUDA"}
_TORCHS_OWN = {
    *("aten", "prim", "prims", "quantized", "_quantized", "prepacked", "sparse", "rnn", "xnnpack"),
    *("profiler", "c10d", "dist_c10d", "static_runtime", "onednn", "mkl", "_nnapi", "metal"),
    *("metal_prepack", "vulkan", "vulkan_prepack", "mkldnn_prepacked", "__backends__"),
}
_PACKAGES = {"image": "torchvision", "pyg": "pyg_lib", "fbgemm": "fbgemm_gpu"}  # by namespace
# Strings are matched only to pass over them.
_CALL = re.compile(
    r'"[^"\n]*"?'
    r"|(?:(?<![\w.])ops|__torch__\.torch\.classes)\.(?P<namespace>[A-Za-z_]\w*)\.\w+"
    r"|(?<![\w.])torch\._?(?P<backend>cudnn|miopen|mkldnn)_(?!is_acceptable)\w+(?=\()",
    re.ASCII,
)


def check_operators(conversion: Conversion, member: str, code: str) -> None:
    line, counted = 1, 0
    for match in _CALL.finditer(code):
        owner = match["namespace"] or match["backend"]
        if owner is None or owner in _TORCHS_OWN:
            continue
        conversion.budget.spend(steps=50)
        if owner not in _ONE_BACKEND:
            conversion.operators_from.add(_PACKAGES.get(owner, owner))
        elif not conversion.home.startswith("cpu" if owner == "mkldnn" else "cuda"):
            line, counted = line + code.count("\n", counted, match.start()), match.start()
            message = f"The code calls {match[0]}, which only {_ONE_BACKEND[owner]} has."
            conversion.find("script-operator", f"{member}:{line}", message)
