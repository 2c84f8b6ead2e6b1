"""Each scheme against its own library's dequantizer."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import assert_bits, codes, pasted, weights_in, write_model

import ckptconv


@pytest.fixture(autouse=True, scope="module")
def _bitsandbytes_without_a_kernel_from_the_hub():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        importlib.import_module("bitsandbytes")


def weight(*shape):
    return torch.randn(shape) * torch.rand(shape[-1]) * torch.rand(*shape[:-1], 1)


def assert_dequantized(layer, expected, quantization=None, name="weight"):
    tensors = {f"fc.{key}": value.contiguous() for key, value in layer.items()}
    source = write_model(
        "model",
        {"config.json": {"quantization_config": quantization}, "model.safetensors": tensors},
    )
    ckptconv.convert(source, "out", dequantize=True, dtype="float32", verify=True)
    atol = float(expected.abs().max()) * 2e-7
    torch.testing.assert_close(
        weights_in("out/model.safetensors"), {f"fc.{name}": expected}, rtol=5e-7, atol=atol
    )


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "storage"), [((71, 333), torch.uint8), ((64, 64), torch.bfloat16)]
)
def test_bitsandbytes_4_bits(shape, storage, kind, nested):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    packed, state = quantize_4bit(weight(*shape), **options)
    layer = {"weight": packed} | {f"weight.{k}": v for k, v in state.as_dict(packed=True).items()}
    assert_dequantized(layer, dequantize_4bit(packed, state))
    report = ckptconv.convert("model", "kept", dtype="float32")
    assert codes(report, "warning") == ["quantized"] and not report.changes


def test_bitsandbytes_int8():
    from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

    values, scales, _ = int8_vectorwise_quant(weight(24, 24).half())
    assert_dequantized({"weight": values, "SCB": scales}, int8_vectorwise_dequant(values, scales))


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        ("float-quantized", {"type": "float", "strategy": "channel"}),
        ("int-quantized", {"strategy": "group", "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        (
            "pack-quantized",
            {"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False},
        ),
        (
            "mxfp4-pack-quantized",
            {
                "num_bits": 4,
                "type": "float",
                "strategy": "group",
                "group_size": 32,
                "scale_dtype": torch.uint8,
            },
        ),
        (
            "nvfp4-pack-quantized",
            {
                "num_bits": 4,
                "type": "float",
                "strategy": "tensor_group",
                "group_size": 16,
                "scale_dtype": torch.float8_e4m3fn,
            },
        ),
    ],
)
def test_compressed_tensors(layout, arguments):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import utils

    arguments, source = quantization.QuantizationArgs(**arguments), weight(13, 64)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments, format=layout)
    overall = utils.generate_gparam(source.min(), source.max()) if "nvfp4" in layout else None
    lowest, highest = source.view(13, -1, arguments.group_size or 64).aminmax(dim=-1)
    scale, zero = utils.calculate_qparams(lowest, highest, arguments, overall)
    layer = {"weight": source, "weight_scale": scale, "weight_zero_point": zero}
    layer |= {} if overall is None else {"weight_global_scale": overall}
    stored = BaseCompressor.get_value_from_registry(layout).compress(layer, scheme)
    expected = quantization.fake_quantize(source, scale, zero, arguments, global_scale=overall)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, format=layout)
    assert_dequantized(stored, expected, config.model_dump(mode="json"))


@pytest.mark.parametrize("shape", [(48, 80), (2, 32, 48)])
def test_transformers_blocks(shape):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    quantizer = SimpleNamespace(quantization_config=config)
    stored = Fp8Quantize(quantizer).convert({"fc.weight": weight(*shape)})
    values, scale = stored["fc.weight"], stored["fc.weight_scale_inv"]
    expected = Fp8Dequantize(quantizer)._dequantize_one(values, scale, torch.float32)
    assert_dequantized({"weight": values, "weight_scale_inv": scale}, expected, config.to_dict())


def test_gpt_oss():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 96, 3, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 96, 3), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert_dequantized(
        {"up_blocks": blocks, "up_scales": scales}, expected, {"quant_method": "mxfp4"}, "up"
    )


def test_modelopt_nvfp4():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    stored, scale, overall = NVFP4QTensor.quantize(weight(40, 96), 16)
    expected = stored.dequantize(
        torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}
    )
    layer = {"weight": stored._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    assert_dequantized(layer, expected, {"quant_algo": "NVFP4"})


def comfy_marker(name):
    return torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)


def test_comfyui_nvfp4():
    import comfy_kitchen

    source, overall = weight(144, 80).bfloat16(), torch.tensor(2.0**-9)
    values, scale = comfy_kitchen.quantize_nvfp4(source, overall)
    layer = {
        "weight": values,
        "weight_scale": scale,
        "weight_scale_2": overall,
        "comfy_quant": comfy_marker("nvfp4"),
    }
    assert_dequantized(layer, comfy_kitchen.dequantize_nvfp4(values, overall, scale, torch.float32))


def test_comfyui_float8():
    import comfy_kitchen

    scale = torch.tensor(0.013)
    values = comfy_kitchen.quantize_per_tensor_fp8(weight(24, 40), scale)
    layer = {"weight": values, "weight_scale": scale, "comfy_quant": comfy_marker("float8_e4m3fn")}
    assert_dequantized(layer, comfy_kitchen.dequantize_per_tensor_fp8(values, scale, torch.float32))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_language_model_comes_back_with_the_references_logits(name):
    """GPT-2's layers are stored transposed, and some of them are square."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    options = {"dtype": torch.float32, "device_map": "cpu"}
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(name, quantization_config=config, **options).save_pretrained("nf4", max_shard_size="100MB")
    reference = load("nf4", **options).dequantize()
    model = pasted("nf4", "-o", "out", "--dequantize")
    assert_bits(model.lm_head.weight, reference.lm_head.weight)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The sea is", return_tensors="pt")
    torch.testing.assert_close(
        model(**tokens).logits, reference(**tokens).logits, rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("kind", ["Linear4bit", "Linear8bitLt"])
def test_the_packed_bytes_of_a_whole_model_never_pass_for_weights(kind):
    import bitsandbytes

    options = {"quant_storage": torch.bfloat16} if "4" in kind else {"has_fp16_weights": False}
    layer = getattr(bitsandbytes.nn, kind)(64, 32, **options).to("cpu")
    torch.save(torch.nn.Sequential(layer), "in.pt")
    report = ckptconv.convert("in.pt", dtype="float16")
    assert "quantized" in codes(report)
    assert_bits(torch.load(report.output, weights_only=False)[0].weight.data, layer.weight.data)
    for dequantize in (False, True):
        with pytest.raises(ckptconv.NotReady, match="state_dict"):
            ckptconv.convert("in.pt", "out.safetensors", dequantize=dequantize)
