"""What to say when a program stops at something that `run` does not repair."""

from __future__ import annotations

import re
import traceback

from .places import Owner, Place, owner_of

_EXPLANATIONS = {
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
        "Child processes are not repaired or rehearsed, and on a Mac each one imports the script "
        "again. Try num_workers=0."
    ),
    r"CUDA|NCCL|nccl|NVIDIA|dummy base class|nvcc|triton|flash_attn|_cuda_": (
        "This needs CUDA itself. Streams, events, graphs, NCCL and custom kernels are not "
        "emulated: look for an option that turns it off, or edit the line."
    ),
    r"read-only|readonly|not writeable": (
        "If this array came from .numpy() on the GPU, it is a copy, and writing to it would not "
        "reach the tensor. If a copy will do, write .cpu().numpy()."
    ),
    r"same dtype|expected scalar type|type \(.+\) should be the same": (
        "Away from CUDA its autocast stays off, and on MPS float64 becomes float32. If this line "
        "counts on either, cast its operands to one dtype."
    ),
    r"same device|Placeholder storage|MPS|float64": (
        "No repair of this is certain to be right, so none was made. `ckptconv rehearse --repair` "
        "lists every such line."
    ),
}


def explain(error: BaseException) -> tuple[Place, str] | None:
    """The innermost line outside torch, and the explanation."""
    found = (text for pattern, text in _EXPLANATIONS.items() if re.search(pattern, str(error)))
    steps = traceback.walk_tb(error.__traceback__)
    outside = [
        Place(f.f_code.co_filename, line) for f, line in steps if owner_of(f) is not Owner.TORCH
    ]
    text = next(found, None)
    return (outside[-1], text) if outside and text else None
