"""Small valid models: distributed, quantized, and in archives."""

import gzip
import json
import pickle

import torch
from targets import archive, pieces, safetensors
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

FLOAT8, NUMBER = ["F8_E4M3", 32, 32], ["F32"]
NVFP4 = {"weight": ["U8", 32, 16], "weight_scale": ["F8_E4M3", 32, 2], "weight_scale_2": NUMBER}
NF4 = {"quant_type": "nf4", "blocksize": 64, "shape": [32, 32], "dtype": "float16"}
NESTED_NF4 = NF4 | {"nested_blocksize": 256, "nested_offset": 0.5, "nested_dtype": "float32"}
BITSANDBYTES = {"weight": ["U8", 512, 1], "weight.quant_map": ["F32", 16]}


def _compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


LAYERS = [  # the quantization's config, and one layer
    (
        {"quant_method": "fp8", "weight_block_size": [16, 8]},
        {"weight": FLOAT8, "weight_scale_inv": ["F32", 2, 4], "bias": ["F16", 32]},
    ),
    ({"quant_method": "fbgemm_fp8"}, {"up": ["F8_E4M3", 2, 4, 4], "up_scale": ["F32", 2, 4, 1]}),
    (
        _compressed(num_bits=4, group_size=16, symmetric=False, type="int"),
        {
            "weight_packed": ["I32", 32, 4],
            "weight_scale": ["F16", 32, 2],
            "weight_zero_point": ["I32", 4, 2],
            "weight_shape": ["I64", 2],
        },
    ),
    (_compressed(num_bits=8, type="int"), {"weight": ["I8", 4, 4], "weight_scale": ["F32", 4, 1]}),
    ({"quant_algo": "NVFP4", "group_size": 16}, NVFP4 | {"input_scale": NUMBER}),
    ({}, {"weight": FLOAT8, "weight_scale": NUMBER, "comfy_quant": {"format": "float8_e4m3fn"}}),
    ({"quant_method": "mxfp4"}, {"up_blocks": ["U8", 2, 4, 1, 16], "up_scales": ["U8", 2, 4, 1]}),
    (
        {"quant_method": "bitsandbytes"},
        BITSANDBYTES | {"weight.absmax": ["F32", 16], "weight.quant_state.bitsandbytes__nf4": NF4},
    ),
    (
        {"quant_method": "bitsandbytes"},
        BITSANDBYTES
        | {
            "weight.absmax": ["U8", 16],
            "weight.nested_absmax": ["F32", 1],
            "weight.nested_quant_map": ["F32", 256],
            "weight.quant_state.bitsandbytes__nf4": NESTED_NF4,
        },
    ),
    ({"quant_method": "bitsandbytes"}, {"weight": ["I8", 4, 4], "SCB": ["F32", 4]}),
]


def quantized():
    models = [
        (
            {"model_type": "llama", "quantization_config": config},
            {f"fc.{k}": v for k, v in layer.items()},
        )
        for config, layer in LAYERS
    ]
    markers = {"_quantization_metadata": {"layers": {"fc": {"format": "float8_e4m3fn"}}}}
    models.append(({}, {"metadata": markers, "fc.weight": FLOAT8, "fc.weight_scale": NUMBER}))
    return ["\0".join(map(json.dumps, model)).encode() for model in models]


def distributed():
    corners = [torch.Size([0, 0]), torch.Size([2, 0])]
    chunks = [metadata.ChunkStorageMetadata(corner, torch.Size([2, 3])) for corner in corners]
    properties = metadata.TensorProperties(torch.float64)
    stored = {
        "model.weight": metadata.TensorStorageMetadata(properties, torch.Size([4, 3]), chunks),
        "steps.0": metadata.BytesStorageMetadata(),
    }
    indexes = [metadata.MetadataIndex("model.weight", corner) for corner in corners]
    indexes.append(metadata.MetadataIndex("steps.0"))
    places = [_StorageInfo(name, 0, len(data)) for name, data in pieces().items()]
    paths = {"model.weight": ("model", "weight"), "steps.0": ("steps", 0)}
    whole = metadata.Metadata(stored, paths, dict(zip(indexes, places, strict=True)))
    return [pickle.dumps(whole, protocol) for protocol in (2, 4)]


def archives(checkpoint, tar):
    """A library's files around `checkpoint`, and a sharded model, in each kind of archive."""
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    sharded = {f"m/{name}.safetensors": safetensors(name) for name in "ab"}
    sharded["m/model.safetensors.index.json"] = json.dumps(index).encode()
    sharded["m/config.json"] = b'{"model_type": "x", "dtype": "float64"}'
    agent = {"data": b"{}", "policy.pth": checkpoint, "pytorch_variables.pth": checkpoint}
    tars = [tar(sharded), tar({"./model_config.yaml": b"a: 1", "./model_weights.ckpt": checkpoint})]
    zips = [archive(sharded, root=""), archive(agent, root="")]
    return [*zips, *tars, gzip.compress(tars[1], 0, mtime=0)]
