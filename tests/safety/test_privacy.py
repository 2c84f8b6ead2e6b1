"""An output, and its report, show no more than the source did."""

import json
import os
from pathlib import Path

import pytest
import torch
from support import called, save, write_model

import ckptconv

WEIGHTS = {"w": torch.ones(2).double()}
MODEL = {"config.json": {}, "pytorch_model.bin": WEIGHTS, "notes/token.txt": b"secret"}


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return os.stat(path).st_mode & 0o777


@pytest.mark.parametrize(("own", "given"), [(0o600, 0o600), (0o440, 0o640), (0o777, 0o644)])
def test_a_file_and_its_report(own, given):
    os.chmod(save(WEIGHTS, "in.pt"), own)
    ckptconv.convert("in.pt", "out.pt")
    assert mode("out.pt") == mode("out.pt.report.json") == given
    ckptconv.convert("in.pt", "shards", max_shard_size=99)
    assert {mode(path) for path in Path("shards").iterdir()} == {given}


def test_each_file_of_a_folder_follows_its_own_source():
    write_model("model", MODEL)
    os.chmod("model/notes/token.txt", 0o600)
    os.chmod("model/notes", 0o750)
    ckptconv.convert("model", "out")
    assert [mode(f"out/{name}") for name in (*MODEL, "notes", "")] == [
        *(0o644, 0o644, 0o600),
        *(0o750, 0o755),
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to give a file to another group")
def test_another_group_gets_nothing():
    os.chmod(save(WEIGHTS, "in.pt"), 0o640)
    os.chown("in.pt", -1, os.getegid() + 1)
    assert mode(ckptconv.convert("in.pt").output) == 0o600


def test_an_output_folder_keeps_its_mode_and_its_identity(monkeypatch):
    write_model("model", MODEL)
    os.mkdir("out", 0o700)
    monkeypatch.chdir("out")
    for _ in range(2):
        assert ckptconv.convert("../model", ".").output == "."
        assert Path("config.json").is_file() and mode(".") == 0o700


def test_a_report_names_no_folder_that_was_not_typed(monkeypatch, tmp_path):
    write_model("home/client/model", MODEL | {"m.pt": WEIGHTS})
    monkeypatch.chdir("home/client/model")
    ckptconv.convert("m.pt", "../../../drive/m.pt")
    ckptconv.convert(".", "../../../drive/whole")
    ckptconv.convert(".")
    for report in tmp_path.rglob("*.report.json"):
        assert "client" not in report.read_text() and tmp_path.name not in report.read_text()


def test_a_report_from_before_the_source_was_hidden_is_recognised():
    ckptconv.convert(save(WEIGHTS, "in.pt"), "new/out.pt")
    path = Path("new/out.pt.report.json")
    old = json.loads(path.read_text())
    del old["provenance"]["source_id"]
    old["provenance"] |= {"source": "../in.pt", "version": "0.2.1"}
    path.write_text(json.dumps(old))
    with pytest.raises(ckptconv.WriteError):
        ckptconv.convert(save(WEIGHTS, "other.pt"), "new/out.pt")
    assert ckptconv.convert("in.pt", "new/out.pt").written


def test_a_private_folder_in_a_searched_tree():
    write_model("tree", {"open/a.pt": WEIGHTS, "secret/a.pt": WEIGHTS})
    os.chmod("tree/secret", 0o700)
    assert called("convert", "tree", "--out-dir", "out")[0] == 0
    assert (mode("out/open/a.pt"), mode("out/secret/a.pt")) == (0o644, 0o600)
