"""The best script that a user would write to dequantize: `dequantize.py SOURCE OUTPUT`."""

import json
import sys

import torch
from safetensors.torch import load_file, save_file

stored, plain = load_file(sys.argv[1]), {}
for name in [name for name in stored if name.endswith(".weight")]:
    weight = stored[name]
    if weight.dtype == torch.uint8:
        state = json.loads(stored[f"{name}.quant_state.bitsandbytes__nf4"].numpy().tobytes())
        table = stored[f"{name}.quant_map"]
        pairs = torch.cartesian_prod(table, table)
        values = pairs.index_select(0, weight.view(-1).int()).view(-1, state["blocksize"])
        values = values.mul_(stored[f"{name}.absmax"][:, None]).view(state["shape"])
    else:
        scale = stored[f"{name}_scale_inv"]
        values = weight.float().view(len(scale), 128, -1, 128).mul_(scale[:, None, :, None])
        values = values.view(weight.shape)
    plain[name] = values.bfloat16()
save_file(plain, sys.argv[2])
