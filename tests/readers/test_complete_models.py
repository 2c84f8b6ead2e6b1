"""Nothing that a model needs is missing from an output that is called ready."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import files_in, found_in, refused, weights_in, write_model

import ckptconv

WEIGHTS = {"w": torch.rand(2, 3).double()}
MODEL = {"config.json": {"model_type": "made-up"}, "model.safetensors": WEIGHTS}
PIPELINE = {
    "model_index.json": {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDIM"]},
    "unet/config.json": {"_class_name": "UNet2DModel"},
    "unet/diffusion_pytorch_model.safetensors": WEIGHTS,
    "scheduler/scheduler_config.json": {},
}
POINTER = b"version https://git-lfs.github.com/spec/v1\nsize 9\n"
TIMES = {"seen": 1.7e9 + torch.arange(9).double()}
TOO_DEEP = {"x": torch.ones([1] * 17)}


def link_out(name):
    """Moves a file of the model elsewhere, and leaves a link to it."""
    Path("elsewhere").mkdir(exist_ok=True)
    os.rename(f"model/{name}", f"elsewhere/{name}")
    os.symlink(Path("elsewhere", name).resolve(), f"model/{name}")


@pytest.mark.parametrize(
    ("files", "name"),
    [(MODEL, "config.json"), (MODEL | {"head.pt": WEIGHTS}, "head.pt"), (PIPELINE, "unet")],
)
def test_a_link_to_a_config_or_to_weights_is_followed(files, name):
    write_model("model", files)
    link_out(name)
    assert ckptconv.convert("model", "out").omitted == []
    assert files_in("out") == sorted(files)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "modeling.py", "head.pt"])
def test_a_needed_link_to_what_may_be_private_blocks(name):
    write_model("model", MODEL | {name: b'{"token": "secret"}'})
    link_out(name)
    assert found_in(refused("model"), "blocker") == [("missing-part", name)]
    ckptconv.convert("model", "out", best_effort=True)
    assert name not in files_in("out")
    shutil.rmtree("elsewhere")
    assert found_in(refused("model"), "blocker") == [("missing-part", name)]


def test_a_link_to_a_folder_inside_the_model_is_entered():
    write_model("model", MODEL | {"step-5/notes.txt": b"five"})
    os.symlink("step-5", "model/latest")
    os.symlink("..", "model/step-5/up")
    assert "step-5/up" in ckptconv.convert("model", "out").omitted
    assert Path("out/latest/notes.txt").read_text() == "five"


def test_a_snapshot_without_its_blobs_is_explained():
    Path("model").mkdir()
    for name in MODEL:
        os.symlink("../blobs/0", f"model/{name}")
    with pytest.raises(ckptconv.ReadError, match="is a link"):
        ckptconv.convert("model", "out")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("lost", ["unet/config.json", "scheduler/scheduler_config.json"])
def test_a_pipeline_needs_each_of_its_parts(lost, packed):
    source = write_model("model", {k: v for k, v in PIPELINE.items() if k != lost})
    source = shutil.make_archive("model", "tar", source) if packed else source
    [(code, path)] = found_in(refused(source), "blocker")
    assert code == "missing-part" and lost.startswith(path.removeprefix("./"))


def test_a_part_that_the_user_drops_does_not_block():
    report = ckptconv.convert(write_model("model", PIPELINE), drop="scheduler/*")
    assert found_in(report, "warning") == [("missing-part", "scheduler")]


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"tokenizer.json": POINTER}, "tokenizer.json"),
        ({"value_head.pt": POINTER}, "value_head.pt"),
        ({"config.json": {"auto_map": {"AutoModel": "modeling.Own"}}}, "modeling.py"),
    ],
)
def test_a_needed_file_that_is_not_really_there(files, path):
    source = write_model("model", MODEL | files)
    assert found_in(refused(source), "blocker") == [("missing-part", path)]


def test_shards_are_given_their_index():
    shards = {f"model-0000{n}-of-00002.safetensors": {f"w{n}": torch.ones(2)} for n in (1, 2)}
    source = write_model("model", {"config.json": {}, **shards})
    assert not ckptconv.check(source).ready
    ckptconv.convert(source, "out")
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict(zip(["w1", "w2"], shards, strict=True))
    packed = shutil.make_archive("model", "zip", source)
    assert found_in(refused(packed), "blocker") == [
        ("missing-part", "model.safetensors.index.json")
    ]
    os.remove("model/model-00002-of-00002.safetensors")
    with pytest.raises(ckptconv.ReadError, match=r"00002-of-00002\.safetensors is missing"):
        ckptconv.convert(source, "other")


@pytest.mark.parametrize("held", [TOO_DEEP, TIMES], ids=["seen at once", "seen in the data"])
def test_a_blocker_stops_the_model_unless_it_is_in_another_copy(held):
    copies = {"original/consolidated.00.pth": held, "model.fp8.safetensors": held}
    copies["trained.pt"] = {"model": WEIGHTS, **held}
    source = write_model("model", MODEL | copies)
    report = ckptconv.convert(source, "out", verify=True)
    assert report.ready and sorted(report.omitted) == sorted(copies)
    assert sorted(os.listdir("out")) == sorted(MODEL)
    write_model(source, {"reference.pt": {"model": {"w": WEIGHTS["w"] + 1}, **held}})
    [blocker] = [f for f in refused(source, "other").findings if f.severity == "blocker"]
    assert blocker.path.startswith("reference.pt:") and "--drop reference.pt." in blocker.help
    ckptconv.convert(source, "other", drop="reference.pt")
    assert weights_in("other/model.safetensors")["w"].dtype is torch.float32


def test_training_state_alone_is_no_model():
    source = write_model("model", {"config.json": {}, "optimizer.pt": WEIGHTS})
    with pytest.raises(ckptconv.ReadError, match="no PyTorch weights"):
        ckptconv.convert(source)


def test_diff_sees_a_models_other_files():
    a = write_model("a", MODEL | {"config.json": {"heads": 2, "dtype": "float64"}})
    b = write_model("b", MODEL | {"config.json": {"heads": 4, "dtype": "float64"}, "x.txt": b""})
    result = ckptconv.diff(a, b)
    assert (result.equal, result.files) == (False, ["config.json", "x.txt"])
    converted = ckptconv.convert(a).output
    assert ckptconv.diff(a, converted, rtol=1e-6).equal and not ckptconv.diff(a, converted).equal


@pytest.mark.parametrize(
    ("files", "name", "held"),
    [
        (PIPELINE, "learned_embeds.safetensors", TOO_DEEP),
        (MODEL, "model.head.safetensors", TOO_DEEP),
        (MODEL, "original/value_head.pt", TOO_DEEP),
        (MODEL, "with_more.pt", WEIGHTS | {"v_head.weight": TOO_DEEP["x"]}),
    ],
)
def test_a_second_network_is_not_taken_for_a_copy(files, name, held):
    [(_, path)] = found_in(refused(write_model("model", files | {name: held})), "blocker")
    assert path.startswith(name)


@pytest.mark.parametrize("name", ["heads/value.pt", "tokenizer/vocab.txt", "normalizer.json"])
def test_more_links_that_are_needed(name):
    write_model("model", MODEL | {name: b"x", "data/train.npy": b"x"})
    link_out("data")
    link_out(top := name.partition("/")[0])
    assert found_in(refused("model"), "blocker") == [("missing-part", top)]


def test_a_network_of_its_own_among_the_exports_is_kept():
    exports = dict.fromkeys(("onnx/model.onnx", "onnx/vocoder.onnx"), b"x")
    assert ckptconv.convert(write_model("model", MODEL | exports)).omitted == ["onnx/model.onnx"]


MODULES = {"modules.json": [{"path": "", "type": "Transformer"}, {"path": "3_N", "type": "Norm"}]}
OF_TRANSFORMERS = {"config.json": {"transformers_version": "5"}}


@pytest.mark.parametrize(
    ("files", "path"),
    [
        (MODEL | MODULES, "3_N"),
        (MODULES | {"config.json": {}, "3_N/config.json": {}, "ema.pt": WEIGHTS}, "."),
        (OF_TRANSFORMERS | {"value_head.pt": WEIGHTS}, "."),
        (MODEL | {"tokenizer.json": POINTER}, "tokenizer.json"),
    ],
)
def test_more_parts_that_are_missing(files, path):
    for source in (write_model("model", files), shutil.make_archive("model", "zip", "model")):
        assert found_in(refused(source), "blocker") == [("missing-part", path)]


def test_a_needed_link_in_an_archive_must_lead_to_a_member():
    write_model("model", MODEL | {"vocab.json": {}})
    os.symlink("vocab.json", "model/tokenizer.json")
    link_out("config.json")
    source = shutil.make_archive("model", "tar", "model")
    assert found_in(refused(source), "blocker") == [("missing-part", "./config.json")]


@pytest.mark.parametrize(
    "files",
    [
        {name.rpartition("/")[2]: held for name, held in PIPELINE.items()},
        MODEL | {"config.json": {"model_type": "phi3", "auto_map": {"AutoModel": "gone.Phi3"}}},
        OF_TRANSFORMERS | {"model.pt": WEIGHTS},
    ],
    ids=["flat pipeline", "code that Transformers now has", "weights under another name"],
)
def test_unusual_models_that_are_whole(files):
    assert ckptconv.convert(write_model("model", files)).ready
