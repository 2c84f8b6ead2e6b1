"""What to say when a program stops with an error that we know."""

from __future__ import annotations

import re

from . import faults
from .faults import Fault

_NEEDS_CUDA = (
    r"\bCUDA|NCCL|nccl|NVIDIA|dummy base class|nvcc|_cuda_|[Ff]lash[-_ ]?[Aa]tt"
    r"|No module named '(triton|xformers|cupy|apex|pycuda|nvidia|tensorrt|\w*cuda\w*)['.]"
)
_FAULTS = {  # errors that a Mac would give too, and a CUDA machine would not
    r"Weights only load failed": None,
    r"processes cannot share the one card": faults.SEVERAL_PROCESSES,
    r"would share GPU memory": faults.SHARED,
    r"capturable=True": faults.CAPTURABLE,
    r"SyncBatchNorm expected input": faults.SYNC_BATCH_NORM,
    r"No supported gpu backend|" + _NEEDS_CUDA: faults.CUDA_ONLY,
}
_EXPLANATIONS = {
    r"processes cannot share the one card": faults.SEVERAL_PROCESSES.help,
    r"would share GPU memory": faults.SHARED.help,
    r"capturable=True": faults.CAPTURABLE.help,
    r"Weights only load failed|weights_only=True": (
        "torch.load refused the file, and ckptconv never loosens weights_only. If you trust every "
        "file that the program loads, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, which lets them run "
        "code. `ckptconv convert FILE` mends some such files."
    ),
    r"deserialize object on a CUDA device": (
        "This file is not read by torch.load. Fix it with `ckptconv convert FILE`."
    ),
    r"No supported gpu backend|CUDAAccelerator": (
        "Only the program's own files are told that CUDA is available, and it has asked a library "
        'for CUDA. Choose "auto" or "mps" in its place.'
    ),
    r"DataLoader worker|bootstrapping phase": (
        "On a Mac each child process imports the script again. Try num_workers=0, which also "
        "shows a worker's own error at its line."
    ),
    _NEEDS_CUDA: (
        "This needs CUDA itself. Its graphs and custom kernels are not "
        "emulated: look for an option that turns it off, or edit the line."
    ),
    r"read-only|readonly|not writeable|Inplace update to inference": (
        "If this array came from .numpy() on the GPU, it is a copy, and writing to it would not "
        "reach the tensor. If a copy will do, write .cpu().numpy()."
    ),
    r"same dtype|expected scalar type|type \(.+\) should be the same": (
        "Here autocast gives float32 where CUDA's gives 16 bits, and on MPS float64 becomes "
        "float32. If this line counts on either, cast its operands to one dtype."
    ),
    r"same device|Placeholder storage|MPS|float64": (
        "No repair of this is certain to be right, so none was made. `ckptconv rehearse --repair` "
        "lists every such line."
    ),
}


def explanation(error: str) -> str:
    return next((text for pattern, text in _EXPLANATIONS.items() if re.search(pattern, error)), "")


def fault_behind(error: str) -> Fault | None:
    """With the error's own first sentence as its message."""
    fault = next((fault for pattern, fault in _FAULTS.items() if re.search(pattern, error)), None)
    return fault and fault._replace(message=re.split(r"(?<=\.) |\n", error.strip())[0][:300])
