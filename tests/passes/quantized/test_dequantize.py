"""--dequantize, against the formulas in torch. interop/ has the schemes' own libraries."""

import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from support import assert_bits, codes, files_in, load, save, weights_in, write_model
from torch import nn

import ckptconv

E4M3 = torch.float8_e4m3fn
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FLOAT4 = torch.cat([FLOAT4, -FLOAT4])
FP8 = {"quant_method": "fp8"}


def float8(*shape):
    return (torch.randn(shape) * 40).to(E4M3)


def integers(*shape, dtype=torch.uint8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def spread(scale, block, shape):
    rows, columns = (
        torch.arange(size) // side for size, side in zip(shape[-2:], block, strict=True)
    )
    return scale[..., rows, :][..., columns].float()


def model_of(layer, quantization=None, name="model.safetensors", **config):
    config |= {"quantization_config": quantization} if quantization else {}
    tensors = {f"fc.{key}": value for key, value in layer.items()}
    return write_model("model", {"config.json": config, name: tensors})


def plain(layer, quantization=None):
    options = {"dequantize": True, "dtype": "float32", "verify": True}
    assert ckptconv.convert(model_of(layer, quantization), "out", **options).ready
    assert "quantization" not in Path("out/config.json").read_text()
    (result,) = weights_in("out/model.safetensors").items()
    assert ckptconv.check("out").findings == []
    return result


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@settings(max_examples=30)
@given(
    stack=st.sampled_from([(), (3,)]),
    matrix=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    block=st.tuples(st.sampled_from([1, 16, 24]), st.sampled_from([8, 32])),
)
def test_blocks_of_any_shape(stack, matrix, block):
    weight = float8(*stack, *matrix)
    scale = torch.rand(
        *stack, *(-(-size // side) for size, side in zip(matrix, block, strict=True))
    )
    _, result = plain({"up": weight, "up_scale_inv": scale}, FP8 | {"weight_block_size": block})
    assert_bits(result, weight.float() * spread(scale, block, matrix))


@pytest.mark.parametrize(
    "name", ["scale_weight", "weight_scale", "qscale_weight", "weights_scaling_factor", "scale"]
)
@pytest.mark.parametrize("grid", [(), (9,), (9, 1, 1, 1)])
def test_one_scale_or_one_for_each_row(name, grid):
    weight, scale = float8(9, 9, 3, 3), torch.rand(grid).bfloat16()
    layer = {"weight": weight, name: scale, "input_scale": torch.ones(1), "k_scale": torch.ones(())}
    assert_bits(plain(layer)[1], weight.float() * scale.float().reshape(-1, 1, 1, 1))


def test_scales_that_are_powers_of_two_over_several_chunks():
    weight, scale = float8(1100, 900), torch.randint(120, 130, (9, 8), dtype=torch.uint8)
    expected = weight.float() * spread(2.0 ** (scale.int() - 127), (128, 128), weight.shape)
    assert_bits(plain({"weight": weight, "weight_scale_inv": scale}, FP8)[1], expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_integers_with_zero_points_and_shuffled_groups(bits):
    def unpacked(words, size):
        codes = (words[..., None] >> torch.arange(0, 32, bits)) & (1 << bits) - 1
        return codes.flatten(1)[:, :size] - (1 << bits - 1)

    words = integers(11, -(-30 * bits // 32), dtype=torch.int32)
    zeros, scale = integers(-(-11 * bits // 32), 3, dtype=torch.int32), torch.rand(11, 3).half()
    groups = (torch.randperm(30) // 10).int()
    layer = {
        "packed": words,
        "zero_point": zeros,
        "scale": scale,
        "g_idx": groups,
        "shape": torch.tensor([11, 30]),
    }
    name, result = plain(
        {f"weight_{k}": v for k, v in layer.items()}, compressed(num_bits=bits, group_size=10)
    )
    assert name == "fc.weight"
    assert_bits(
        result,
        (unpacked(words, 30) - unpacked(zeros.T, 11).T[:, groups]) * scale.float()[:, groups],
    )


@pytest.mark.parametrize("name", ["up_", "up."])
def test_mxfp4_is_transposed_only_for_transformers(name):
    blocks, scales = (
        integers(2, 700, 40, 16),
        torch.randint(120, 130, (2, 700, 40), dtype=torch.uint8),
    )
    values = FLOAT4[torch.stack([blocks & 15, blocks >> 4], -1).long()].flatten(3)
    expected = (values * 2.0 ** (scales[..., None].int() - 127)).flatten(2)
    key, result = plain({f"{name}blocks": blocks, f"{name}scales": scales})
    assert key == "fc.up"
    assert_bits(result, expected.mT if name == "up_" else expected)


@pytest.mark.parametrize(
    ("config", "dtype", "expected"),
    [
        ({}, None, "bfloat16"),
        ({"text_config": {"torch_dtype": "float16"}}, None, "float16"),
        ({"dtype": "float16"}, "fp32", "float32"),
    ],
)
def test_the_dtype_and_the_report(config, dtype, expected):
    weight, scale, bias = float8(8, 8), torch.rand(()), torch.rand(8)
    source = model_of(
        {"weight": weight, "weight_scale": scale, "bias": bias}, FP8, "pytorch_model.bin", **config
    )
    write_model(source, {"hf_quant_config.json": {}})
    size = ckptconv.convert(source, "out", dequantize=True, dtype=dtype, dry_run=True).output_size
    report = ckptconv.convert(source, "out", dequantize=True, dtype=dtype)
    assert (
        size
        == report.output_size
        == sum(os.path.getsize(f"out/{name}") for name in files_in("out"))
    )
    change = report.changes[0]
    assert (change.kind, change.path, change.from_, change.to) == (
        "dequantize",
        "fc.weight",
        "scaled float8",
        expected,
    )
    assert report.omitted == ["fc.weight_scale", "hf_quant_config.json"]
    wanted = {"fc.weight": (weight.float() * scale).to(getattr(torch, expected)), "fc.bias": bias}
    torch.testing.assert_close(weights_in("out/pytorch_model.bin"), wanted, rtol=0, atol=0)
    assert_bits(ckptconv.load(source, "cpu", dequantize=True)["fc.bias"], bias)


def test_a_single_file_reads_the_config_beside_it():
    weight, scale = float8(192, 8), torch.rand(2, 1)
    source = model_of({"weight": weight, "weight_scale_inv": scale}, FP8) / "model.safetensors"
    for rows in (128, 96):
        write_model(
            "model",
            {"config.json": {"quantization_config": FP8 | {"weight_block_size": [rows, 8]}}},
        )
        report = ckptconv.convert(source, "out.pt", dequantize=True, dtype="float32", update=True)
        assert codes(report) == ["part-of-model"]
        assert_bits(
            load("out.pt")["fc.weight"], weight.float() * spread(scale, (rows, 8), (192, 8))
        )
    with pytest.raises(ckptconv.WriteError, match="would change the source"):
        ckptconv.convert(source, report="model/config.json", dequantize=True, force=True)


def test_comfyui_metadata_goes_and_its_unscaled_layers_are_widened():
    weight, lone = float8(4, 4), float8(4, 4)
    layers = json.dumps({"layers": {"a": {"format": "float8_e4m3fn"}}})
    tensors = {
        "net.a.weight": weight.view(torch.uint8),
        "net.a.weight_scale": torch.tensor(2.0),
        "net.b.weight": lone,
    }
    save_file(tensors, "in.safetensors", {"_quantization_metadata": layers, "title": "x"})
    ckptconv.convert("in.safetensors", "out.safetensors", dequantize=True, dtype="float32")
    expected = {"net.a.weight": weight.float() * 2, "net.b.weight": lone.float()}
    torch.testing.assert_close(weights_in("out.safetensors"), expected, rtol=0, atol=0)
    assert safe_open("out.safetensors", "pt").metadata().keys() == {"format", "title"}


ONE = torch.tensor(0.5)
NVFP4 = {"weight": integers(16, 8), "weight_scale": float8(16, 1), "weight_scale_2": ONE.clone()}
PACKED = {
    "weight_packed": integers(4, 1, dtype=torch.int32),
    "weight_scale": torch.ones(4, 1),
    "weight_shape": torch.tensor([4, 8]),
}
NOT_UNDERSTOOD = {
    "size of its blocks": ({"weight": float8(192, 8), "weight_scale": torch.ones(2, 1)}, None),
    "does not settle": ({"weight": float8(300, 8), "weight_scale_inv": torch.ones(2, 1)}, FP8),
    "has no scale": ({"weight": float8(4, 4)}, FP8),
    "smoothing": (
        {"weight": float8(4, 4), "weight_scale": ONE, "pre_quant_scale": torch.ones(4)},
        None,
    ),
    "mxfp8": (
        {
            "weight": float8(4, 32),
            "weight_scale": integers(4, 1),
            "comfy_quant": marker(format="mxfp8"),
        },
        None,
    ),
    "what its bytes mean": ({"weight": integers(4, 4), "weight_scale": ONE}, None),
    "ModelOpt's or ComfyUI's": (NVFP4, None),
    "smoothed": (NVFP4, {"quant_algo": "NVFP4_AWQ"}),
    "rotated": (
        PACKED,
        compressed(num_bits=4) | {"transform_config": {"config_groups": {"u": {}}}},
    ),
    "zero points are missing": (PACKED, compressed(num_bits=4, symmetric=False)),
    "3 bits": (PACKED, compressed(num_bits=3)),
    "BitNet": ({"weight": integers(4, 4), "weight_scale": ONE}, {"quant_method": "bitnet"}),
    "MLX": ({"weight": torch.ones(4, 4, dtype=torch.uint32), "scales": torch.ones(4, 1)}, None),
    "quanto": ({"weight._data": integers(4, 4, dtype=torch.int8), "weight._scale": ONE}, None),
    "GPTQ": ({"qweight": integers(4, 8, dtype=torch.int32), "scales": torch.ones(1, 8)}, None),
    "AWQ": ({"qweight": integers(32, 1, dtype=torch.int32), "scales": torch.ones(1, 8)}, None),
    "reordered its scales": (
        NVFP4 | {"comfy_quant": marker(format="nvfp4")},
        {"quant_algo": "NVFP4"},
    ),
    "rows or its columns": ({"down": float8(2, 4, 4), "down_scale": torch.ones(2, 4, 1)}, None),
    "may be a learned one": ({"gate": float8(4, 4), "gate_scale": float8(1)}, None),
    "scale in a form": ({"weight": float8(4, 4), "per_channel_scale": torch.ones(4, 1)}, None),
    "does not understand": (
        {"weight": float8(4, 4), "weight_scale": ONE, "zero_point": ONE + 1},
        None,
    ),
    "torchao": ({"_weight_qdata": float8(4, 4), "_weight_scale": ONE}, None),
}


@pytest.mark.parametrize("words", NOT_UNDERSTOOD)
def test_what_is_not_understood_is_named_and_never_cast(words):
    layer, quantization = NOT_UNDERSTOOD[words]
    source = model_of(layer, quantization)
    assert not ckptconv.check(source).convertible
    for target in ("mps", "cpu"):
        with pytest.raises(ckptconv.NotReady, match=words):
            ckptconv.convert(source, "out", dequantize=True, target=target)
    ckptconv.convert(source, "out", dtype="float16", best_effort=True)
    for name, tensor in weights_in("out/model.safetensors").items():
        assert_bits(tensor, layer[name.removeprefix("fc.")])


@pytest.mark.parametrize(
    "others",
    [
        {"a.weight_scale_inv": ONE},
        {"a.scale": ONE},
        {"a.scale_weight": ONE, "b.scale_input": ONE},
        {"a.scale_weight": ONE, "c.weight": float8(4, 4), "c.weight_scale_inv": ONE},
    ],
)
def test_a_shard_whose_scale_is_in_another_is_not_widened(others):
    tensors = {"a.weight": float8(4, 4), "b.weight": float8(4, 4)} | others
    with pytest.raises(ckptconv.NotReady, match=r"b\.weight"):
        ckptconv.convert(save(tensors, "in.pt"), dequantize=True)


@pytest.mark.parametrize("rows", [6, 4])
def test_the_experts_of_fbgemm_have_a_scale_for_each_column(rows):
    weight, scale = float8(2, rows, 4), torch.rand(2, 4, 1)
    _, result = plain(
        {"down_proj": weight, "down_proj_scale": scale}, {"quant_method": "fbgemm_fp8"}
    )
    assert_bits(result, weight.float() * scale.mT)


def test_learned_scales_and_other_settings_stay():
    learned = ["x.attn.q_scale", "head.output_scale", "res.block_input_scale", "x.activation_scale"]
    tensors = {"fc.weight": float8(4, 4), "fc.weight_scale": ONE}
    tensors |= {name: torch.ones(1) for name in learned}
    config = {"label2id": {"quantization": 1}}
    source = write_model("model", {"config.json": config | {"quantization_config": FP8}})
    save_file(tensors, source / "model.safetensors", {"notes_on_quantization": "x"})
    assert ckptconv.convert(source, "out", dequantize=True).omitted == ["fc.weight_scale"]
    assert json.loads(Path("out/config.json").read_text()) == config


@pytest.mark.parametrize(
    "tensors",
    [
        {"image": integers(4, 4), "image_scale": ONE},
        {"blocks": integers(4, 16)},
        {"q.codes": integers(4, 4, dtype=torch.int32), "q.codebooks": torch.ones(4, 4)},
    ],
)
def test_namesakes_are_not_quantized(tensors):
    assert ckptconv.check(save(tensors, "in.pt")).findings == []


def test_the_markers_of_what_is_selected_go_though_another_layer_fails():
    layers = {"a": {"format": "float8_e4m3fn"}, "b": {"format": "mxfp8"}}
    tensors = {f"{name}.weight": float8(4, 4) for name in layers}
    tensors |= {f"{name}.{kind}_scale": ONE + 0 for name in layers for kind in ("weight", "input")}
    save_file(tensors, "in.safetensors", {"_quantization_metadata": json.dumps({"layers": layers})})
    ckptconv.convert("in.safetensors", "out.safetensors", dequantize=True, select="a")
    assert list(weights_in("out.safetensors")) == ["weight"]
    assert safe_open("out.safetensors", "pt").metadata() == {"format": "pt"}


def test_a_rotated_model_keeps_its_config_though_no_weight_is_quantized():
    source = model_of({"weight": torch.ones(4, 4)}, compressed() | {"transform_config": {"u": 1}})
    with pytest.raises(ckptconv.NotReady, match="rotated"):
        ckptconv.convert(source, "out", dequantize=True)


@pytest.mark.parametrize("target", ["mps", "cpu"])
@pytest.mark.parametrize("options", [{"drop": "*scale*"}, {"select": "fc.weight"}])
def test_cutting_the_scales_away_is_no_way_round(options, target):
    weight = float8(4, 4)
    source = save({"fc.weight": weight, "fc.weight_scale": ONE}, "in.pt")
    with pytest.raises(ckptconv.NotReady, match="--dequantize"):
        ckptconv.convert(source, target=target, **options)
    result = load(ckptconv.convert(source, target=target, dequantize=True, **options).output)
    assert_bits(
        result["fc.weight"] if "drop" in options else result, (weight.float() / 2).bfloat16()
    )


def test_a_damaged_value_or_scale_is_noticed():
    save({"fc.weight": float8(4, 4), "fc.weight_scale": torch.tensor(1.25)}, "in.pt")
    Path("in.pt").write_bytes(Path("in.pt").read_bytes().replace(b"\0\0\xa0?", b"\0\0\xa1?"))
    with pytest.raises(ckptconv.ReadError, match="CRC"):
        ckptconv.convert("in.pt", dequantize=True)


def test_verify_does_not_rely_on_the_same_arithmetic(monkeypatch):
    monkeypatch.setattr("ckptconv._streaming.expand._by_blocks", lambda *_: None)
    with pytest.raises(ckptconv.WriteError, match="differs"):
        plain({"weight": float8(4, 4), "weight_scale": ONE})


def test_qint_tensors_and_dynamic_layers():
    def network():
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3), nn.Linear(3, 2, bias=False))

    ao = torch.ao.quantization
    model = ao.quantize_dynamic(
        network(),
        {nn.Linear: ao.default_dynamic_qconfig, nn.Embedding: ao.float_qparams_weight_only_qconfig},
    )
    loose = [
        torch.quantize_per_tensor(torch.randn(5, 6), 0.1, 7, torch.qint32).t(),
        torch.quantize_per_channel(
            torch.randn(2, 3, 4), torch.rand(3) + 0.1, torch.arange(3), 1, torch.quint8
        ),
    ]
    source = save({"model": model.state_dict(), "loose": loose}, "in.pt")
    result = torch.load(ckptconv.convert(source, dequantize=True, verify=True).output)
    torch.testing.assert_close(result["loose"], [tensor.dequantize() for tensor in loose])
    restored = network()
    restored.load_state_dict(result["model"])
    for ours, theirs in zip(restored, model, strict=True):
        torch.testing.assert_close(ours.weight.data, theirs.weight().dequantize())


def test_what_only_a_modules_code_can_unpack_is_refused():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2)))
    for value in (model, model.state_dict()):
        for options in ({}, {"target": "cpu"}, {"state_dict": True}):
            with pytest.raises(ckptconv.CheckpointError):
                ckptconv.convert(save(value, "in.pt"), dequantize=True, **options)
    assert files_in(".") == ["in.pt"]


def test_a_whole_models_packed_weights_are_not_lost():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))
    with pytest.raises(ckptconv.NotReady, match=r"state_dict\(\)"):
        ckptconv.convert(save(model, "in.pt"), dequantize=True, state_dict=True)


def test_torchaos_tiled_int4_blocks():
    tiles = {"fc._weight_qdata": torch.ones(4, 8, 32, 4).int()}
    source = save(tiles | {"fc._weight_scale_and_zero": torch.ones(8, 32, 2)}, "in.pt")
    assert codes(ckptconv.check(source), "blocker") == ["quantized"]


def test_the_metal_quantization_of_transformers_is_for_mps():
    weights = {"fc.weight": torch.ones(32, 16).int().view(torch.uint32)}
    weights |= {"fc.scales": torch.ones(32, 2), "fc.qbiases": torch.ones(32, 2)}
    config = {"quantization_config": {"quant_method": "metal", "bits": 4}}
    source = write_model("model", {"config.json": config, "model.safetensors": weights})
    assert ckptconv.convert(source, dtype="float16").changes == []
