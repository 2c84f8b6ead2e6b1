"""The best script that a user would write: `rival.py SOURCE OUTPUT [DTYPE]`."""

import sys

import torch

source, output = sys.argv[1:3]
wanted = getattr(torch, sys.argv[3]) if len(sys.argv) > 3 else None


def cast(value):
    if isinstance(value, torch.Tensor):
        if wanted and value.is_floating_point():
            return value.to(wanted)
        return value.float() if value.dtype == torch.float64 else value
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = cast(item)
    elif isinstance(value, torch.nn.Module):
        cast(vars(value))
    elif isinstance(value, list):
        value[:] = map(cast, value)
    return value


checkpoint = cast(torch.load(source, map_location="cpu", mmap=True, weights_only=False))
if output.endswith(".safetensors"):
    from safetensors.torch import save_file

    save_file(checkpoint["model"].state_dict() if "model" in checkpoint else checkpoint, output)
else:
    torch.save(checkpoint, output)
