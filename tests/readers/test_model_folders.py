"""Which of a model's files are converted, copied and left out. Real libraries are in interop/."""

import json
import os
from pathlib import Path

import pytest
import torch
from support import (
    assert_bits,
    codes,
    files_in,
    found_in,
    refused,
    run,
    weights_in,
    write_model,
)

import ckptconv

THIRDS = torch.arange(1.0, 7).double() / 3
WEIGHTS = {"fc.weight": THIRDS.view(2, 3).clone(), "fc.bias": THIRDS[:2].clone()}
BLOCKED = {"w": torch.ones([1] * 17)}
POINTER = b"version https://git-lfs.github.com/spec/v1\nsize 9\n"
CONFIG = {"model_type": "made-up", "dtype": "float64", "towers": [{"dtype": "float64"}]}
PIPELINE = {
    "model_index.json": {"unet": ["diffusers", "UNet2DModel"], "checker": [None, None]},
    "unet/config.json": {"_class_name": "UNet2DModel"},
    "unet/diffusion_pytorch_model.bin": WEIGHTS,
    "unet/diffusion_pytorch_model.fp16.bin": {k: v.half() for k, v in WEIGHTS.items()},
    "text/config.json": CONFIG,
    "text/model.safetensors": WEIGHTS,
}
SENTENCES = {
    "modules.json": [{"path": "", "type": "Transformer"}, {"path": "2_Dense", "type": "Dense"}],
    "config.json": CONFIG,
    "pytorch_model.bin": WEIGHTS,
    "2_Dense/config.json": {},
    "2_Dense/pytorch_model.bin": WEIGHTS,
}


def failure(*arguments, **options):
    before = files_in(".")
    with pytest.raises(ckptconv.CheckpointError) as caught:
        ckptconv.convert(*arguments, **options)
    assert files_in(".") == before
    return caught.value


def test_each_file_is_converted_copied_or_listed():
    converted = {
        "model.safetensors": WEIGHTS,
        "model.ema.safetensors": WEIGHTS,
        "optimizer.pt": WEIGHTS,
        "value_head.pt": WEIGHTS,
        "heads/second.weights": WEIGHTS,
        "model.ckpt": WEIGHTS,
    }
    copied = {"tokenizer.model": b"\n\x0e", "training_args.bin": {"lr": 1}, "table.bin": b"\x80raw"}
    copied |= {"original/config.json": {}, "speaker_encoder.onnx": b"x", "vad/model.onnx": b"x"}
    copied |= {".config/notes": b"x", "global_step5/mp_rank_01_model_states.pt": BLOCKED}
    omitted = {"pytorch_model.bin": BLOCKED, "model.fp16.safetensors": POINTER, "tf_model.h5": b"x"}
    omitted |= {"onnx/model.onnx": b"x", "openvino/openvino_model.bin": b"x"}
    omitted |= {"original/model.safetensors": BLOCKED, "model_quantized.onnx": b"x"}
    source = write_model("model", {"config.json": CONFIG, **converted, **copied, **omitted})
    report = ckptconv.convert(source, "out", verify=True)
    assert (report.source_format, report.output_format, report.ready) == ("model", "model", True)
    assert files_in("out") == sorted(["config.json", *converted, *copied])
    assert sorted(report.omitted) == sorted(omitted)
    for name in converted:
        assert_bits(weights_in(f"out/{name}")["fc.bias"], THIRDS[:2].float())
    for name in copied:
        assert Path("out", name).read_bytes() == (source / name).read_bytes()
    assert codes(report) == ["not-converted"] == codes(report, "note")
    assert "float64" not in Path("out/config.json").read_text()


def test_safetensors_get_their_loaders_names_and_training_state_keeps_its_own():
    state = {"optimizer.pt": WEIGHTS, "scheduler.pt": {"step": 1}}
    source = write_model(
        "model",
        SENTENCES | state | {"lora/adapter_config.json": {}, "lora/adapter_model.bin": WEIGHTS},
    )
    ckptconv.convert(source, "out", format="safetensors")
    names = ["2_Dense/model.safetensors", "lora/adapter_model.safetensors", "model.safetensors"]
    assert [name for name in files_in("out") if not name.endswith(".json")] == [*names, *state]
    assert ckptconv.diff(source, "out", rtol=1e-7).equal
    ckptconv.convert("out", "back", format="pt")
    assert files_in("back") == files_in(source)


def test_paths_name_their_part_and_patterns_match_them():
    source = write_model("model", SENTENCES | {"original/big.pth": b"x"})
    paths = [tensor.path for tensor in ckptconv.inspect(source).tensors]
    assert paths == [*WEIGHTS, *(f"2_Dense/pytorch_model.bin:{key}" for key in WEIGHTS)]
    options = {"drop": ["2_Dense/*:fc.bias", "original/*"], "dtype": "float16", "keep": "fc.*"}
    report = ckptconv.convert(source, "out", **options)
    assert report.omitted == ["2_Dense/pytorch_model.bin:fc.bias", "original/big.pth"]
    assert {k: v.dtype for k, v in weights_in("out/2_Dense/pytorch_model.bin").items()} == {
        "fc.weight": torch.float16
    }
    assert weights_in("out/pytorch_model.bin")["fc.bias"].dtype == torch.float32
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "float32"
    assert failure(source, "other", drop="3_Dense/*:x").code == "no-match"


def test_a_blocker_in_one_part_writes_nothing():
    source = write_model("model", SENTENCES | {"2_Dense/pytorch_model.bin": {"w": THIRDS * 1e300}})
    (blocker,) = failure(source, "out").report.findings
    assert (blocker.code, blocker.path) == ("overflow", "2_Dense/pytorch_model.bin:w")


@pytest.mark.parametrize(("variant", "kept"), [("fp16", ".fp16.bin"), ("default", ".bin")])
def test_one_variant_is_kept_where_a_part_has_it(variant, kept):
    ckptconv.convert(write_model("pipe", PIPELINE), "out", variant=variant)
    weights = [name for name in files_in("out") if not name.endswith(".json")]
    assert weights == ["text/model.safetensors", f"unet/diffusion_pytorch_model{kept}"]
    assert "default, fp16" in failure("pipe", "other", variant="ema").message
    assert failure("pipe/text/model.safetensors", variant="fp16").code == "bad-option"


def test_one_file_comes_from_the_main_weights_only():
    report = ckptconv.convert(write_model("model", SENTENCES), "one.safetensors")
    assert (
        weights_in("one.safetensors").keys()
        == WEIGHTS.keys()
        == ckptconv.load("model", "cpu").keys()
    )
    assert "2_Dense/pytorch_model.bin" in report.omitted
    assert "Name one of its files" in failure(write_model("pipe", PIPELINE), "x.pt").message


def test_only_parts_whose_library_reads_shards_are_sharded():
    ckptconv.convert(write_model("model", SENTENCES), "out", max_shard_size=1)
    assert {"model.safetensors.index.json", "2_Dense/pytorch_model.bin"} < set(files_in("out"))
    assert (
        ckptconv.inspect("out").format == "sharded"
        and ckptconv.diff("model", "out", rtol=1e-7).equal
    )


def test_a_model_with_its_own_names_has_every_checkpoint_converted():
    ckptconv.convert(
        write_model("model", {"config.json": {}, "G_100.pth": WEIGHTS, "v.bin": b"text"}), "out"
    )
    assert_bits(weights_in("out/G_100.pth")["fc.bias"], THIRDS[:2].float())
    assert (
        failure(write_model("onnx", {"config.json": {}, "model.onnx": b"x"}), "x").code
        == "no-checkpoint"
    )


def test_a_missing_part_blocks_and_a_pointer_is_an_error():
    source = write_model("pipe", {k: v for k, v in PIPELINE.items() if not k.endswith(".bin")})
    assert found_in(refused(source, "out"), "blocker") == [("missing-part", "unet")]
    write_model(source, {"unet/diffusion_pytorch_model.bin": POINTER})
    assert "unet/diffusion_pytorch_model.bin: This is a Git LFS" in failure(source, "other").message


def test_tied_once_keeps_the_first_name():
    tied = {"embed": THIRDS, "part": THIRDS[:2], "head": THIRDS.detach(), "copy": THIRDS.clone()}
    source = write_model("model", {"config.json": {}, "pytorch_model.bin": tied})
    report = ckptconv.convert(source, "out", format="safetensors", tied="once")
    assert sorted(weights_in("out/model.safetensors")) == ["copy", "embed", "part"]
    assert report.omitted == ckptconv.convert(source, "bin", tied="once").omitted == ["head"]
    assert list(weights_in("bin/pytorch_model.bin")) == ["embed", "part", "copy"]


def test_update_sees_every_file():
    source = write_model("model", SENTENCES)
    assert [ckptconv.convert(source, "out", update=True).written for _ in range(2)] == [True, False]
    os.utime("model/2_Dense/pytorch_model.bin", (1, 1))
    assert ckptconv.convert(source, "out", update=True).written


def test_a_model_is_one_source_everywhere():
    source = write_model("zoo/bert", SENTENCES | {"spiece.model": b"\n\x0e"})
    before = files_in(source)
    for arguments in (["zoo"], ["zoo/bert"], ["zoo/bert", "-o", "zoo/bert.mps"]):
        assert json.loads(run("convert", *arguments, "--json").stdout)["output"] == "zoo/bert.mps"
        assert files_in("zoo/bert.mps") == files_in(source) == before
    write_model("zoo/bert.mps", {"config.json": CONFIG})
    assert run("check", "zoo/bert.mps").returncode == 1


def test_a_single_file_wins_over_shards_as_in_transformers():
    index = {"weight_map": {"stale": "model-00001-of-00001.safetensors"}}
    stale = {
        "model.safetensors.index.json": index,
        "model-00001-of-00001.safetensors": {"stale": THIRDS},
    }
    others = {
        "model-extra.safetensors": WEIGHTS,
        "model.safetensors.sha256": b"0",
        "tf_model.md": b"",
    }
    stale["optimizer.pt"] = POINTER
    report = ckptconv.convert(
        write_model("model", {"model.safetensors": WEIGHTS, **stale, **others})
    )
    assert files_in("model.mps") == sorted(["model.safetensors", *others])
    assert sorted(report.omitted) == sorted(stale)
    assert codes(report) == []


def test_weights_that_the_config_names_keep_that_name():
    config = CONFIG | {"transformers_weights": "own.safetensors"}
    source = write_model("model", {"config.json": config, "own.safetensors": WEIGHTS})
    assert ckptconv.convert(source, "out", format="pt").changes[0].path == "fc.bias"
    assert files_in("out") == files_in(source)
    assert failure(source, "other", max_shard_size=1).code == "bad-option"


def test_weights_inside_an_archive_are_pointed_to():
    source = write_model("model", {"config.json": {}, "asr.nemo": b"x", "scheduler.pt": {}})
    assert "If they are in asr.nemo" in failure(source, "out").message
