"""Builds one benchmark input: `inputs.py NAME PATH`."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn


def layers(count: int, size: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {f"layers.{n}.weight": torch.randn(size, dtype=dtype) * 0.02 for n in range(count)}


def repeated(count: int, size: int) -> dict[str, torch.Tensor]:
    """Separate storages over the same memory, so that the file can be larger than memory."""
    data = torch.randn(size, dtype=torch.float64).numpy()
    return {f"layers.{n}.weight": torch.from_numpy(data) for n in range(count)}


def yolo() -> dict[str, object]:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(213, 213, 3, bias=False), nn.BatchNorm2d(213), nn.SiLU())

    model = nn.Sequential(*(block() for _ in range(92))).half()
    model.class_weights = torch.rand(80, dtype=torch.float64)
    return {"epoch": -1, "model": model}


def long_tensor(size: int) -> torch.Tensor:
    return torch.randn(size // 1000, dtype=torch.float64).repeat(1000)


def float8() -> dict[str, torch.Tensor]:
    weight = (torch.randn(4096, 4096) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    layer = {"weight": weight, "weight_scale_inv": torch.rand(32, 32) / 5000}
    return {f"layers.{n}.{name}": t.clone() for n in range(32) for name, t in layer.items()}


def nf4() -> dict[str, torch.Tensor]:
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [4096, 4096]}).encode()
    layer = {
        "weight": torch.randint(256, (4096 * 2048, 1), dtype=torch.uint8),
        "weight.absmax": torch.rand(4096 * 64) / 10,
        "weight.quant_map": torch.linspace(-1, 1, 16),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }
    return {f"layers.{n}.{name}": t.clone() for n in range(32) for name, t in layer.items()}


def save_rank(rank: int, folder: Path) -> None:
    """One of two processes. Half of the weights are split by rows, and half by columns."""
    from torch import distributed
    from torch.distributed import checkpoint
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    store = distributed.FileStore(str(folder.with_name("store")), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    halves = (DTensor.from_local(torch.randn(2000, 1250), mesh, [Shard(n % 2)]) for n in range(100))
    checkpoint.save({f"layers.{n}.weight": t for n, t in enumerate(halves)}, checkpoint_id=folder)
    distributed.destroy_process_group()


def save_shards(folder: Path, shards: int) -> None:
    """Named as a mixture of experts is, with 2,500 small float32 tensors in each shard."""
    folder.mkdir()
    weight_map = {}
    for layer in range(shards):
        file = f"model-{layer + 1:05}-of-{shards:05}.safetensors"
        experts = (f"model.layers.{layer}.mlp.experts.{n}" for n in range(1250))
        names = [f"{expert}.{way}_proj.weight" for expert in experts for way in ("up", "down")]
        save_file({name: torch.randn(8, 8) * 0.02 for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": 256 * len(weight_map)}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps({"dtype": "float32"}))


def save_pipeline(folder: Path) -> None:
    """Laid out as diffusers does it. Only the smallest part has float64."""
    parts = {
        "unet": layers(80, 10**7, torch.float16),
        "text_encoder": layers(20, 10**7, torch.float16),
        "vae": layers(10, 50_000, torch.float64),
    }
    for name, tensors in parts.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text("{}")
        save_file(tensors, folder / name / "diffusion_pytorch_model.safetensors")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "DiffusionPipeline"}))


def save_from_the_hub(folder: Path, name: str) -> None:
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for file in ("config.json", "model.safetensors"):
        shutil.copy(hf_hub_download(name, file), folder)


BUILDERS = {
    "small": lambda: layers(16, 7_800, torch.float64),
    "yolo": yolo,
    "float64": lambda: layers(100, 2_500_000, torch.float64),
    "float16": lambda: layers(100, 10**7, torch.float16) | {"stats": torch.rand(80).double()},
    "float32": lambda: layers(100, 5_000_000, torch.float32),
    "tensors-20k": lambda: layers(20_000, 64, torch.float64),
    "tensors-200k": lambda: layers(200_000, 64, torch.float64),
    "huge": lambda: repeated(1000, 2_500_000),
    "one-tensor": lambda: {"weight": long_tensor(625_000_000)},
    "transposed": lambda: {"weight": long_tensor(16_000**2).view(16_000, 16_000).t()},
}

if __name__ == "__main__":
    name, path = sys.argv[1], Path(sys.argv[2])
    torch.manual_seed(0)
    if name == "folder":
        path.mkdir()
        torch.save(BUILDERS["small"](), path / "0.pt")
        for number in range(1, 100):
            shutil.copy(path / "0.pt", path / f"{number}.pt")
    elif name in ("float8", "nf4"):
        save_file({"float8": float8, "nf4": nf4}[name](), path)
    elif name.startswith("shards-"):
        save_shards(path, int(name.removeprefix("shards-")))
    elif name == "pipeline":
        save_pipeline(path)
    elif name == "bart":
        save_from_the_hub(path, "facebook/bart-large-cnn")
    elif name == "float16":
        with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
            torch.save(BUILDERS[name](), path)
    elif name == "distributed":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.multiprocessing.spawn(save_rank, (path,), nprocs=2)
    else:
        torch.save(BUILDERS[name](), path)
