"""Sharded Hugging Face models, read back the way `from_pretrained` reads them."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import MPS_CASTS, assert_bits, files_in, run, save

import ckptconv

STEMS = {"safetensors": "model", "bin": "pytorch_model"}
INDEXES = {kind: f"{stem}.{kind}.index.json" for kind, stem in STEMS.items()}
CONFIG = {
    "model_type": "made-up",
    "torch_dtype": "float64",
    "note": "float64 é",
    "text_config": {"dtype": "float64", "layers": 2},
    "vision_config": {"dtype": "bfloat16"},
}
either_kind = pytest.mark.parametrize("kind", STEMS)


def make_model(kind, folder="model", config=CONFIG):
    shards = [
        {"encoder.weight": torch.randn(8, 4).double() / 3, "encoder.ids": torch.arange(5)},
        {"encoder.bias": torch.randn(8).double() / 3, "decoder.weight": torch.randn(4, 8)},
        {"head.weight": torch.randn(2, 4).double() / 3},
    ]
    folder, weight_map = Path(folder), {}
    folder.mkdir(parents=True)
    for number, shard in enumerate(shards, 1):
        name = f"{STEMS[kind]}-{number:05}-of-00003.{kind}"
        weight_map |= dict.fromkeys(shard, name)
        if kind == "bin":
            save(shard, folder / name, "cuda:0", legacy=number == 2)
        else:
            save_file(shard, folder / name, {"format": "pt", "author": "someone"})
    weights = {name: tensor for shard in shards for name, tensor in shard.items()}
    metadata = {"total_size": size_of(weights), "total_parameters": 80}
    (folder / INDEXES[kind]).write_text(
        json.dumps({"metadata": metadata, "weight_map": weight_map})
    )
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def size_of(weights):
    return sum(tensor.numel() * tensor.element_size() for tensor in weights.values())


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_shards(folder, index_name):
    index, shards = read_json(Path(folder, index_name)), {}
    for name in sorted(set(index["weight_map"].values())):
        path = Path(folder, name)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Detected pickle protocol")
            shards[name] = (
                torch.load(path, weights_only=True, mmap=True)
                if name.endswith(".bin")
                else load_file(path)
            )
    assert index["weight_map"] == {key: name for name, shard in shards.items() for key in shard}
    assert index["metadata"]["total_size"] == sum(map(size_of, shards.values()))
    return shards


def assert_weights(actual, source, casts=MPS_CASTS):
    assert sorted(actual) == sorted(source)
    for name, tensor in source.items():
        assert_bits(actual[name], tensor.to(casts.get(tensor.dtype, tensor.dtype)))


def assert_model(folder, index_name, source, casts=MPS_CASTS):
    shards = read_shards(folder, index_name)
    assert_weights({k: t for shard in shards.values() for k, t in shard.items()}, source, casts)
    return shards


def edit_index(path, edit):
    index = read_json(path)
    edit(index)
    Path(path).write_text(json.dumps(index))


@either_kind
@pytest.mark.parametrize("given", ["folder", "index"])
def test_converts_to_a_folder(kind, given):
    weights = make_model(kind)
    source = "model" if given == "folder" else f"model/{INDEXES[kind]}"
    inspection = ckptconv.inspect(source)
    assert inspection.format == "sharded"
    assert sorted(tensor.path for tensor in inspection.tensors) == sorted(weights)
    assert not ckptconv.check(source).ready

    report = ckptconv.convert(source, verify=True)
    assert (report.output, report.weights_only) == ("model.mps", True)
    assert files_in("model.mps") == files_in("model")
    assert_model("model.mps", INDEXES[kind], weights)
    before, after = (read_json(Path(folder, INDEXES[kind])) for folder in ("model", "model.mps"))
    assert after["weight_map"] == before["weight_map"]
    assert after["metadata"]["total_parameters"] == 80
    assert ckptconv.check("model.mps").ready


def test_command_takes_the_folder_as_one_source():
    weights = make_model("safetensors")
    assert run("check", "model").returncode == 1
    result = run("convert", "model", "--json")
    assert (result.returncode, json.loads(result.stdout)["output"]) == (0, "model.mps")
    assert_model("model.mps", INDEXES["safetensors"], weights)
    assert "head" in run("inspect", "model").stdout


def test_index_in_the_current_folder(monkeypatch):
    weights = make_model("bin")
    monkeypatch.chdir("model")
    ckptconv.convert(INDEXES["bin"])
    assert_model("../model.mps", INDEXES["bin"], weights)


def test_shards_keep_their_metadata():
    make_model("safetensors")
    ckptconv.convert("model", "out")
    with safe_open("out/model-00002-of-00003.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "author": "someone"}


def test_config_names_the_new_dtype():
    make_model("bin")
    report = ckptconv.convert("model", "out")
    changed = {"torch_dtype": "float32", "text_config": {"dtype": "float32", "layers": 2}}
    assert list(read_json("out/config.json").items()) == list((CONFIG | changed).items())
    paths = [change.path for change in report.changes if change.kind == "config"]
    assert paths == ["config.json:torch_dtype", "config.json:text_config.dtype"]


@pytest.mark.parametrize(
    ("config", "warned"),
    [('{"dtype": "float64"}', True), ('{"dtype": "float16"}', False), ("{", False)],
)
def test_a_model_in_one_file_is_told_of_its_config(config, warned):
    Path("config.json").write_text(config)
    source = save({"w": torch.ones(1).double()}, "pytorch_model.bin")
    for report in (ckptconv.check(source), ckptconv.convert(source)):
        found = [(f.code, f.path) for f in report.findings]
        assert found == [("part-of-model", ".")] * warned
    assert Path("config.json").read_text() == config


def test_config_follows_the_dtype_option():
    weights = make_model("safetensors")
    ckptconv.convert("model", "out", dtype="float16")
    casts = dict.fromkeys((torch.float64, torch.float32), torch.float16)
    assert_model("out", INDEXES["safetensors"], weights, casts)
    config = read_json("out/config.json")
    assert (config["torch_dtype"], config["vision_config"]["dtype"]) == ("float16", "float16")


def test_config_that_needs_no_change_keeps_its_bytes():
    weights = make_model("bin")
    ckptconv.convert("model", "out", target="cpu")
    assert_model("out", INDEXES["bin"], weights, {})
    assert Path("out/config.json").read_bytes() == Path("model/config.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    weights = make_model("bin")
    for name in ("config.json", INDEXES["bin"]):
        text = json.dumps(read_json(Path("model", name)), indent=4, ensure_ascii=False)
        Path("model", name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    ckptconv.convert("model", "out")
    assert_model("out", INDEXES["bin"], weights)
    assert json.loads(Path("out/config.json").read_text("utf-8"))["note"] == CONFIG["note"]


def test_other_files_are_copied_but_not_litter_or_other_weights():
    make_model("safetensors")
    copied = {"tokenizer.json": b"{}", "pooling/config.json": b"[]", "LICENSE": b""}
    copied[".gitattributes"] = b"*.bin filter=lfs"
    litter = dict.fromkeys((".DS_Store", "._config.json", ".git/HEAD", ".hg/store"), b"x")
    stale = dict.fromkeys(("pytorch_model.bin", "model.fp16.safetensors"), b"x")
    expected = sorted([*files_in("model"), *copied])
    for name, data in (copied | litter | stale).items():
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_bytes(data)
    report = ckptconv.convert("model", "out")
    assert files_in("out") == expected
    assert {name: Path("out", name).read_bytes() for name in copied} == copied
    assert sorted(report.omitted) == sorted([*stale, ".DS_Store", "._config.json", ".git/", ".hg/"])


def test_folder_with_both_kinds_gives_the_safetensors():
    weights = make_model("safetensors")
    expected = files_in("model")
    other = make_model("bin", "other")
    for path in Path("other").glob("pytorch_model*"):
        path.rename(Path("model", path.name))
    ckptconv.convert("model", "out")
    assert files_in("out") == expected
    assert_model("out", INDEXES["safetensors"], weights)
    ckptconv.convert(Path("model", INDEXES["bin"]), "bin")
    assert_model("bin", INDEXES["bin"], other)
    assert not list(Path("bin").glob("*safetensors*"))


def test_variant_keeps_its_name():
    weights = make_model("safetensors")
    Path("model", INDEXES["safetensors"]).rename("model/model.safetensors.index.fp16.json")
    ckptconv.convert("model", "out")
    shards = assert_model("out", "model.safetensors.index.fp16.json", weights)
    assert next(iter(shards)) == "model.fp16-00001-of-00003.safetensors"


def make_snapshot(kind):
    snapshot, blobs = Path("hub/models--a--b/snapshots/0123abc"), Path("hub/models--a--b/blobs")
    weights = make_model(kind, snapshot)
    blobs.mkdir()
    for number, name in enumerate(files_in(snapshot)):
        (snapshot / name).rename(blobs / f"{number:064x}")
        (snapshot / name).symlink_to(f"../../blobs/{number:064x}")
    return snapshot, weights


@either_kind
def test_hub_cache_links_become_files(kind):
    snapshot, weights = make_snapshot(kind)
    before = {name: Path("hub", name).read_bytes() for name in files_in("hub")}
    assert Path(ckptconv.convert(snapshot).output).parent == Path()
    for number, source in enumerate((snapshot, snapshot / INDEXES[kind])):
        output = Path(f"out{number}")
        ckptconv.convert(source, output)
        assert_model(output, INDEXES[kind], weights)
        assert files_in(output) == files_in(snapshot)
        assert not any(path.is_symlink() for path in output.iterdir())
    assert {name: Path("hub", name).read_bytes() for name in files_in("hub")} == before


def test_links_to_other_places_are_not_copied():
    make_model("bin")
    expected = files_in("model")
    Path("private/blobs").mkdir(parents=True)
    for name in ("private/key", "private/blobs/key"):
        Path(name).write_text("secret")
    links = {"a": "../private/key", "b": "../private", "c": "../private/blobs/key", "d": "gone"}
    for name, target in links.items():
        os.symlink(target, f"model/{name}")
    report = ckptconv.convert("model", "out")
    assert (report.omitted, report.findings) == (list(links), [])
    assert files_in("out") == expected


@pytest.mark.parametrize(("kind", "other"), [("bin", "safetensors"), ("safetensors", "bin")])
def test_format_renames_the_shards_and_the_index(kind, other):
    weights = make_model(kind)
    ckptconv.convert("model", "out", format="pt" if other == "bin" else other)
    shards = assert_model("out", INDEXES[other], weights)
    assert list(shards) == [f"{STEMS[other]}-0000{n}-of-00003.{other}" for n in (1, 2, 3)]
    assert files_in("out") == sorted([*shards, INDEXES[other], "config.json"])


@either_kind
def test_a_file_name_as_output_joins_the_shards(kind):
    weights = make_model(kind)
    ckptconv.convert("model", "one.safetensors")
    assert_weights(load_file("one.safetensors"), weights)
    ckptconv.convert("model", "one.pt")
    assert_weights(torch.load("one.pt", weights_only=True), weights)


@either_kind
def test_select(kind):
    weights = make_model(kind)
    ckptconv.convert("model", "out", select="encoder")
    kept = {k.removeprefix("encoder."): t for k, t in weights.items() if k.startswith("encoder")}
    assert len(assert_model("out", INDEXES[kind], kept)) == 2


@either_kind
def test_drop_removes_emptied_shards_and_the_stale_count(kind):
    weights = make_model(kind)
    ckptconv.convert("model", "out", drop=["head.*", "*.ids"])
    del weights["head.weight"], weights["encoder.ids"]
    shards = assert_model("out", INDEXES[kind], weights)
    assert list(shards) == [f"{STEMS[kind]}-0000{n}-of-00002.{kind}" for n in (1, 2)]
    assert "total_parameters" not in read_json(Path("out", INDEXES[kind]))["metadata"]


@either_kind
def test_dropping_everything_is_refused(kind):
    make_model(kind)
    with pytest.raises(ckptconv.OptionError):
        ckptconv.convert("model", "out", drop="*")
    assert not Path("out").exists()


def test_tied_weights_in_a_shard():
    weights = make_model("bin")
    weights["head.tied"] = weights["head.weight"]
    shard = "pytorch_model-00003-of-00003.bin"
    save({name: weights[name] for name in ("head.weight", "head.tied")}, Path("model", shard))
    edit_index(
        Path("model", INDEXES["bin"]), lambda i: i["weight_map"].update({"head.tied": shard})
    )
    ckptconv.convert("model", "bin")
    tied = assert_model("bin", INDEXES["bin"], weights)[shard]
    assert tied["head.tied"] is tied["head.weight"]
    ckptconv.convert("model", "safe", format="safetensors")
    assert len(assert_model("safe", INDEXES["safetensors"], weights)) == 3


@pytest.mark.parametrize(("limit", "count"), [(1, 5), (170, 3), ("0.2KB", 2), ("1GiB", 1)])
@pytest.mark.parametrize("source", ["model", "one.pt"])
def test_max_shard_size(source, limit, count):
    weights = make_model("bin")
    save(weights, "one.pt")
    report = ckptconv.convert(source, max_shard_size=limit)
    assert report.output == source.removesuffix(".pt") + ".mps"
    shards = assert_model(report.output, INDEXES["safetensors"], weights)
    assert len(shards) == count
    most = {"0.2KB": 200, "1GiB": 1 << 30}.get(limit, limit)
    assert all(len(shard) == 1 or size_of(shard) <= most for shard in shards.values())


def test_second_run_leaves_no_old_shards():
    weights = make_model("safetensors")
    ckptconv.convert("model", "out", max_shard_size=1)
    ckptconv.convert("model", "out")
    assert files_in("out") == files_in("model")
    assert_model("out", INDEXES["safetensors"], weights)


def assert_refused(source, words, code="damaged"):
    before = files_in(".")
    for call in (ckptconv.convert, ckptconv.check, ckptconv.inspect):
        with pytest.raises(ckptconv.ReadError, match=words) as caught:
            call(source)
        assert caught.value.code == code
    assert files_in(".") == before


@pytest.mark.parametrize(
    "name", ["../outside.bin", "ABSOLUTE", "sub/../../outside.bin", "..\\outside.bin", "..", "a\0"]
)
def test_shard_names_cannot_leave_the_folder(name):
    make_model("bin")
    outside = save({"head.weight": torch.ones(1)}, "outside.bin")
    name = name.replace("ABSOLUTE", str(outside.absolute()))
    edit_index(
        Path("model", INDEXES["bin"]), lambda i: i["weight_map"].update({"head.weight": name})
    )
    assert_refused("model", "outside its own folder")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"weight_map": {"a": ', "not valid JSON"),
        ("", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"metadata": {}}', "no weight_map"),
        ('{"weight_map": {"a": null}}', "gives no file name for a"),
        ('{"weight_map": {"a": ["b"]}}', "gives no file name for a"),
        ('{"weight_map": {"a": "gone.bin"}}', "gone.bin is missing"),
        ('{"weight_map": {"a": "pytorch_model-00001-of-00003.bin"}}', "lacks a"),
    ],
)
def test_damaged_index(text, words):
    make_model("bin")
    Path("model", INDEXES["bin"]).write_text(text)
    assert_refused("model", words)


def test_bad_shard_is_named():
    make_model("bin")
    shard = Path("model/pytorch_model-00003-of-00003.bin")
    shard.write_bytes(shard.read_bytes()[:-100])
    assert_refused("model", f"{shard.name}.*cut short", "truncated")
    shard.write_text("version https://git-lfs.github.com/spec/v1\nsize 1234\n")
    assert_refused("model", f"{shard.name}.*Git LFS", "not-a-checkpoint")
    save([torch.ones(1)], shard)
    assert_refused("model", f"{shard.name} is not a state dict")
    save({"encoder.ids": torch.ones(1)}, shard)
    assert_refused("model", "encoder.ids is in both")


def test_index_that_is_an_lfs_pointer():
    make_model("bin")
    Path("model", INDEXES["bin"]).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    assert_refused("model", f"{INDEXES['bin']}.*git lfs pull", "not-a-checkpoint")


def test_only_finders_own_files_are_passed_over():
    make_model("safetensors")
    Path("model/__MACOSX").mkdir()
    for name in ("old.DS_Store", "__MACOSX/notes.txt", ".DS_Store", "._config.json"):
        Path("model", name).write_text("text")
    ckptconv.convert("model", "out")
    others = [name for name in files_in("out") if not name.startswith(("model", "config"))]
    assert others == ["__MACOSX/notes.txt", "old.DS_Store"]


@pytest.mark.parametrize("source", ["model", f"nowhere/{INDEXES['safetensors']}"])
def test_an_index_that_is_not_there_is_not_found(source):
    Path("model").mkdir()
    Path("model", INDEXES["safetensors"]).symlink_to("gone")
    with pytest.raises(ckptconv.ReadError) as caught:
        ckptconv.convert(source, "out/")
    assert caught.value.code == "not-found"
