"""The script that a user would write for shards: `shards.py SOURCE OUTPUT`."""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

source, output = map(Path, sys.argv[1:3])
output.mkdir()
for path in source.iterdir():
    if path.suffix == ".safetensors":
        cast = {name: tensor.to(torch.bfloat16) for name, tensor in load_file(path).items()}
        save_file(cast, output / path.name, {"format": "pt"})
    else:
        shutil.copy(path, output)
