"""Where an output goes, and what it may replace."""

import gzip
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import files_in, load, plain_pickle, run, save

import ckptconv
from ckptconv import convert

WEIGHTS = {"w": torch.ones(4, dtype=torch.float64), "b": torch.zeros(4)}
SHARDED = {"max_shard_size": 16}


def source(name="a.pt"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".safetensors" in name:
        save_file(WEIGHTS, name)
    elif name.endswith(".pkl"):
        plain_pickle(WEIGHTS, name)
    else:
        save(WEIGHTS, name)
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def snapshot():
    return {name: Path(name).read_bytes() for name in files_in(".") if os.path.isfile(name)}


def assert_refused(code, *arguments, **options):
    before = snapshot()
    with pytest.raises(ckptconv.CheckpointError) as caught:
        convert(*arguments, **options)
    assert caught.value.code == code
    assert snapshot() == before


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("yolov7.pt", {}, "yolov7.mps.pt"),
        ("in/a.pt", {"target": "cpu"}, "in/a.cpu.pt"),
        ("a.pth.tar", {}, "a.mps.pth.tar"),
        ("a.pt.gz", {}, "a.mps.pt"),
        ("A.PT", {}, "A.mps.PT"),
        ("weights", {}, "weights.mps.pt"),
        ("loss=0.25", {}, "loss=0.25.mps.pt"),
        ("v1.5 é.ckpt", {}, "v1.5 é.mps.ckpt"),
        ("a.pkl", {}, "a.mps.pkl"),
        ("a.pkl", {"format": "pt"}, "a.mps.pt"),
        ("a.safetensors", {}, "a.mps.safetensors"),
        ("a.safetensors", {"format": "pt"}, "a.mps.pt"),
        ("a.pth.tar", {"format": "safetensors"}, "a.mps.safetensors"),
        ("in/a.pt", {"out_dir": "x/y"}, "x/y/a.pt"),
        ("a.pt", {"out_dir": "x", "format": "safetensors"}, "x/a.safetensors"),
        ("a.pt", {"output": "x/y/b.bin"}, "x/y/b.bin"),
        ("a.pt", {"output": "n" * 240}, "n" * 240),
    ],
)
def test_names(name, options, expected):
    assert convert(source(name), **options).output == expected
    assert files_in(".") == sorted([name, expected, f"{expected}.report.json"])


def test_the_suffix_selects_the_format():
    convert(source(), "b.safetensors")
    assert load_file("b.safetensors")["w"].dtype == torch.float32
    convert("b.safetensors", "c.pt")
    assert load("c.pt")["w"].dtype == torch.float32


def test_out_dir_mirrors_sub_folders():
    source("in/a.pt"), source("in/x/a.pt")
    assert run("convert", "in", "--out-dir", "out", "--no-report").returncode == 0
    assert files_in("out") == ["a.pt", "x/a.pt"]


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("bad-option", {"output": "b.pt", "out_dir": "x"}),
        ("bad-option", {"output": "b.safetensors", "format": "pt"}),
        ("bad-option", {"output": "b.safetensors", **SHARDED}),
        ("bad-option", {"output": "b.pt", "report": "B.PT"}),
        ("bad-option", {"output": "b", "report": "b/report.json", **SHARDED}),
        ("unwritable", {"output": "file/b.pt"}),
        ("unwritable", {"report": "file/b.json"}),
        ("exists", {"output": "folder"}),
        ("exists", {"output": "pipe"}),
        ("exists", {"output": "file", **SHARDED}),
        ("exists", {"report": "folder"}),
        ("exists", {"report": "."}),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_impossible_places(code, options, dry_run):
    Path("file").touch()
    os.mkdir("folder")
    os.mkfifo("pipe")
    assert_refused(code, source(), force=True, dry_run=dry_run, **options)


def test_a_name_that_is_too_long_is_an_error():
    assert_refused("unwritable", source(), "n" * 300)


def test_our_own_output_is_replaced_even_after_a_move():
    convert(source("old/a.pt"))
    os.rename("old", "new")
    save({"w": torch.zeros(1)}, "new/a.pt")
    convert("new/a.pt")
    assert list(load("new/a.mps.pt")) == ["w"]


@pytest.mark.parametrize(
    "disown",
    [
        lambda: Path("out.pt").write_text("trained further"),
        lambda: os.utime("out.pt", (1, 1)),
        lambda: os.remove("out.pt.report.json"),
        lambda: Path("out.pt.report.json").write_text('{"schema_version": 1, "provenance": 3}'),
        lambda: convert(source("b.pt"), "out.pt", force=True),
    ],
    ids=["edited", "touched", "no report", "bad report", "other source"],
)
def test_any_other_file_needs_force(disown):
    convert(source(), "out.pt")
    disown()
    assert_refused("exists", "a.pt", "out.pt")
    assert_refused("exists", "a.pt", "out.pt", dry_run=True)
    assert convert("a.pt", "out.pt", force=True).written
    assert convert("a.pt", "out.pt").written


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_force_replaces_a_link_and_not_what_it_leads_to(link):
    Path("precious").write_text("mine")
    link("precious", "out.pt")
    assert_refused("exists", source(), "out.pt")
    convert("a.pt", "out.pt", force=True)
    assert (Path("precious").read_text(), list(load("out.pt"))) == ("mine", ["w", "b"])


@pytest.mark.parametrize("option", ["output", "report"])
@pytest.mark.parametrize(
    "name", ["in/é.pt", "in/new/../é.pt", "soft", "hard", "door/é.pt", "IN/É.PT", "in/e\u0301.pt"]
)
def test_nothing_lands_on_the_source(option, name):
    source("in/é.pt")
    os.symlink("in/é.pt", "soft")
    os.link("in/é.pt", "hard")
    os.symlink("in", "door")
    for given in ("in/é.pt", "soft"):
        assert_refused("output-is-source", given, force=True, **{option: name})


def test_out_dir_cannot_be_the_source_s_own():
    assert_refused("output-is-source", source(), out_dir=".", force=True)


def test_no_source_of_a_batch_is_another_s_output():
    before = source("a.mps.pt").read_bytes()
    assert run("convert", source(), "a.mps.pt", "--force").returncode == 2
    assert Path("a.mps.pt").read_bytes() == before


def test_two_sources_cannot_share_an_output():
    result = run("convert", source("x/a.pt"), source("y/A.pt"), "--out-dir", "out")
    assert (result.returncode, "would both be written" in result.stderr) == (2, True)
    assert not os.path.exists("out")


def test_a_folder_is_replaced_whole():
    convert(source(), "out", **SHARDED)
    Path("out/.DS_Store").touch()
    convert("a.pt", "out", max_shard_size="1GB")
    assert files_in("out") == ["model-00001-of-00001.safetensors", "model.safetensors.index.json"]


def test_an_empty_folder_needs_no_force():
    os.mkdir("out")
    assert convert(source(), "out", **SHARDED).written
    assert len(files_in("out")) == 3


@pytest.mark.parametrize("name", ["notes.txt", ".git/HEAD"])
def test_force_spares_a_folder_with_other_files(name):
    convert(source(), "out", **SHARDED)
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).touch()
    assert_refused("exists", "a.pt", "out", force=True, **SHARDED)


def test_a_folder_neither_holds_its_source_nor_lands_inside_it():
    convert(source("in/a.pt"), "model", **SHARDED)
    assert_refused("output-is-source", "in/a.pt", "in", force=True, **SHARDED)
    for output in ("model", "model/sub", "model/merged.pt", "."):
        assert_refused("output-is-source", "model", output, force=True)


def linked_copy(model, folder):
    os.makedirs(folder)
    for path in Path(model).iterdir():
        os.symlink(path.absolute(), Path(folder, path.name))


def test_what_a_model_s_links_lead_to_is_a_source_too():
    convert(source(), "real", **SHARDED)
    linked_copy("real", "model")
    assert_refused("output-is-source", "model", "real", force=True)
    assert_refused("output-is-source", "model", min(Path("real").iterdir()), force=True)


def test_a_batch_spares_what_a_later_source_links_to():
    convert(source(), "out/a", **SHARDED)
    linked_copy("out/a", "model")
    before = {path: path.stat().st_ino for path in Path("out/a").iterdir()}
    result = run("convert", "a.pt", "model", "--out-dir", "out", "--max-shard-size", "1GB")
    assert (result.returncode, "would change the source" in result.stderr) == (2, True)
    assert {path: path.stat().st_ino for path in Path("out/a").iterdir()} == before


@pytest.mark.parametrize("mask", [0o022, 0o077, 0o002])
def test_outputs_follow_the_umask(mask):
    os.chmod(source(), 0o666)
    previous = os.umask(mask)
    try:
        convert("a.pt", "new/b.pt")
        convert("a.pt", "new/folder", **SHARDED)
    finally:
        os.umask(previous)
    for path in (Path("new"), *Path("new").rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~mask


def test_the_source_is_left_exactly_as_it_was():
    source().chmod(stat.S_IRUSR)
    before = os.stat("a.pt")
    convert("a.pt")
    after = os.stat("a.pt")
    assert (after.st_mtime_ns, after.st_ctime_ns) == (before.st_mtime_ns, before.st_ctime_ns)


def test_report_elsewhere_vouches_for_the_output():
    report = convert(source(), report="logs/a.json")
    assert files_in(".") == ["a.mps.pt", "a.pt", "logs/a.json"]
    written = json.loads(Path("logs/a.json").read_text())
    del written["provenance"]
    assert written == json.loads(report.to_json())
    assert convert("a.pt", report="logs/a.json").written


def test_a_report_does_not_replace_another_kind_of_file():
    Path("config.json").write_text("{}")
    assert_refused("exists", source(), report="config.json")


def test_no_report_and_dry_run():
    convert(source(), "new/b.pt", dry_run=True)
    assert os.listdir() == ["a.pt"]
    convert("a.pt", report=False)
    assert files_in(".") == ["a.mps.pt", "a.pt"]


def test_update_skips_only_what_is_current():
    convert(source())
    assert convert("a.pt", update=True).up_to_date
    assert convert("a.pt", update=True, dtype="float16").written
    os.utime("a.pt", (1, 1))
    assert convert("a.pt", update=True, dtype="float16").written
    os.remove("a.mps.pt")
    assert convert("a.pt", update=True, dtype="float16").written


def test_nothing_goes_into_the_hub_cache():
    blob = source("hub/models--org--name/blobs/0123")
    folder = Path("hub/models--org--name/snapshots/abcd")
    folder.mkdir(parents=True)
    os.symlink("../../blobs/0123", folder / "model.bin")
    os.symlink(folder, "shortcut")
    for path in (folder / "model.bin", "shortcut/model.bin"):
        assert convert(path, force=True).output == "model.mps.bin"
        assert_refused("bad-option", path, folder / "new.bin")
        assert_refused("bad-option", path, "new.bin", report=blob.with_name("new.json"))
    assert_refused("bad-option", source(), out_dir="shortcut")
    assert convert(folder / "model.bin", out_dir="out").output == "out/model.bin"
    os.symlink(blob, "mine.bin")
    assert convert("mine.bin").output == "mine.mps.bin"
    convert("a.pt", "model", **SHARDED)
    shutil.move("model", folder.with_name("ef01"))
    assert convert(folder.with_name("ef01")).output == "name.mps"
