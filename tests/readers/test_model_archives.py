"""Archives that come out as the archives that they were."""

import contextlib
import io
import json
import os
import re
import shutil
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import assert_bits, codes, files_in, found_in, refused, save, write_model, write_zip

import ckptconv
from ckptconv._operations import provenance
from ckptconv._streaming import inflate

THIRDS = torch.arange(1.0, 7).double() / 3


def saved(value=THIRDS, **options):
    buffer = io.BytesIO()
    path = save({"w": value}, "member", "cuda:0", **options)
    buffer.write(path.read_bytes())
    path.unlink()
    return buffer.getvalue()


def write_tar(path, named, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in named.items():
            info = tarfile.TarInfo(name)
            info.mtime, info.uname = 1_600_000_000, "someone"
            if isinstance(data, bytes):
                info.size = len(data)
            else:
                info.type, info.linkname = data
            archive.addfile(info, io.BytesIO(data) if info.isreg() else None)
    return Path(path)


def unpacked(path):
    """Each member's header, and its bytes."""
    if zipfile.is_zipfile(path) and Path(path).read_bytes().startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return {
                i.filename: ((i.date_time, i.compress_type), archive.read(i))
                for i in archive.infolist()
            }
    with tarfile.open(path) as archive:
        return {
            i.name: (
                (i.type, i.linkname, i.mtime, i.uname),
                archive.extractfile(i).read() if i.isreg() else None,
            )
            for i in archive
        }


MEMBERS = {
    "data": b"{}",
    "a.pth": saved,
    "sub/weights.th": lambda: saved(legacy=True),
    "bare": saved,
}
MEMBERS |= {"tokenizer.model": b"\n\x0e", "../outside.pt": saved, "__MACOSX/._a.pth": b"\0\5"}
LINKS = {"folder": (tarfile.DIRTYPE, ""), "link": (tarfile.SYMTYPE, "../secret.pt")}
KINDS = {
    "agent.zip": lambda path, named: write_zip(
        path, named | {"empty/": b""}, "", zipfile.ZIP_DEFLATED
    ),
    "agent.tar": lambda path, named: write_tar(path, named | LINKS),
    "agent.tar.gz": lambda path, named: write_tar(path, named | LINKS, "w:gz"),
    "agent.nemo": lambda path, named: write_tar(path, named, "w:gz"),
}


@pytest.mark.parametrize("name", KINDS)
def test_checkpoints_are_converted_and_all_else_is_kept(name):
    Path("in").mkdir()
    source = KINDS[name](f"in/{name}", {k: v() if callable(v) else v for k, v in MEMBERS.items()})
    assert not ckptconv.check(source).ready
    report = ckptconv.convert(source, verify=True)
    output = Path("in", name.replace("agent", "agent.mps"))
    assert files_in(".") == sorted([str(source), str(output), f"{output}.report.json"])
    assert (report.output_format, report.output_size) == ("model", output.stat().st_size)
    assert output.read_bytes()[:2] == source.read_bytes()[:2]
    before, after = unpacked(source), unpacked(output)
    assert [(k, v[0]) for k, v in after.items()] == [(k, v[0]) for k, v in before.items()]
    for member, (_, data) in after.items():
        if callable(MEMBERS.get(member)):
            assert_bits(torch.load(io.BytesIO(data))["w"], THIRDS.float())
        else:
            assert data == before[member][1]
    assert "sub/weights.th:w" in [change.path for change in report.changes]
    assert ckptconv.check(output).ready and ckptconv.diff(source, output, rtol=1e-7).equal
    os.utime(source, (1, 1))
    again = output.with_name(f"again{name}")
    assert ckptconv.convert(source, again).written and again.read_bytes() == output.read_bytes()


def test_an_archive_of_more_than_a_checkpoint_stays_whole_unless_asked():
    source = write_zip("net.zip", {"params.json": b"{}", "net.pt": saved()}, "")
    assert {change.path for change in ckptconv.convert(source).changes} == {"w"}
    assert list(unpacked("net.mps.zip")) == ["params.json", "net.pt"]
    report = ckptconv.convert(source, "net.pt")
    assert (report.omitted, codes(report)) == (["params.json"], ["part-of-model"])
    assert report.findings[0].help.endswith(": ckptconv convert net.zip")


def test_nemo_is_whole_unless_its_weights_are_asked_for():
    source = write_tar("asr.nemo", {"./config.yaml": b"a: 1", "./weights.ckpt": saved()})
    outputs = [
        ckptconv.convert(source, **o).output
        for o in ({}, {"format": "safetensors"}, {"state_dict": True})
    ]
    assert outputs == ["asr.mps.nemo", "asr.mps.safetensors", "asr.mps.pt"]


@pytest.mark.parametrize(
    ("member", "options", "code"),
    [
        (lambda: saved(THIRDS * 1e300), {}, "not-ready"),
        (lambda: saved()[:-99], {}, "truncated"),
        (saved, {"format": "safetensors"}, "not-a-checkpoint"),
        (saved, {"output": "one.pt"}, "not-a-checkpoint"),
    ],
)
def test_a_failure_names_the_member_and_leaves_nothing(member, options, code):
    source = write_zip("in.zip", {"a.pt": saved(), "b.pt": member()}, "")
    with pytest.raises(ckptconv.CheckpointError, match=r"b\.pt") as caught:
        ckptconv.convert(source, **options)
    assert caught.value.code == code and files_in(".") == ["in.zip"]


def test_a_config_in_an_archive_is_edited():
    config = b'{"dtype": "float64", "device": "cuda:0", "name": "cuda"}'
    source = write_zip("in.zip", {"m/config.json": config, "m/a.pt": saved()}, "")
    edited = json.loads(unpacked(ckptconv.convert(source).output)["m/config.json"][1])
    assert edited == {"dtype": "float32", "device": "mps", "name": "cuda"}


def test_an_archive_inside_an_archive_must_be_ready_as_it_is():
    ready = save({"w": torch.ones(2)}, "ready.pt").read_bytes()
    inner = {"ready.zip": {"c.pt": ready}, "notes.zip": {"a.txt": b"", "b.txt": b""}}
    inner["wide.zip"] = {"c.pt": saved()}
    named = {name: write_zip(name, held, "").read_bytes() for name, held in inner.items()}
    source = write_zip("in.zip", {"a.pt": saved(), **named}, "")
    assert found_in(refused(source), "blocker") == [("not-converted", "wide.zip")]
    output = unpacked(ckptconv.convert(source, drop="wide.zip").output)
    assert output["ready.zip"][1] == named["ready.zip"] and "notes.zip" in output


def test_names_keep_their_bytes_and_their_case():
    """The zip command writes UTF-8 without saying so, and Windows its own code page."""
    names = ["données.pt".encode(), "模型.pt".encode("gbk"), b"README.md", b"readme.md"]
    stand_ins = [bytes([ord("w") + n]) * len(name) for n, name in enumerate(names)]
    data = write_zip("in.zip", {name.decode(): saved() for name in stand_ins}, "").read_bytes()
    for stand_in, name in zip(stand_ins, names, strict=True):
        data = data.replace(stand_in, name)
    Path("in.zip").write_bytes(data)
    with zipfile.ZipFile(ckptconv.convert("in.zip").output) as archive:
        assert [info.filename.encode("cp437") for info in archive.infolist()] == names


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_damage_to_a_directory_never_gives_a_smaller_model(kind):
    write_model("model", {"a.pt": saved(), "b.pt": saved(), "c.txt": b"text"})
    whole = Path(shutil.make_archive("whole", kind, "model")).read_bytes()
    starts = re.finditer(rb"\./[abc]\." if kind == "tar" else rb"PK(\x01\x02|\x05\x06)", whole)
    for at in (start.start() + n for start in starts for n in range(0, 160, 1 + (kind == "tar"))):
        if at < len(whole):
            Path("in").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with contextlib.suppress(ckptconv.ReadError):
                report = ckptconv.check("in")
                assert (report.source_format, report.tensors) == ("model", 2), at


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_gzipped_tar_is_unpacked_once_unless_it_changes_meanwhile(monkeypatch, is_replaced):
    def pack(value):
        save({"w": torch.full([2], value, dtype=torch.float64)}, "w.pt")
        with tarfile.open("new.tgz", "w:gz") as archive:
            archive.add("w.pt")
        Path("new.tgz").replace("in.tar.gz")

    def describe_run(*arguments):  # which comes between the quick look and the reading
        if is_replaced:
            pack(2.0)
        return real(*arguments)

    pack(1.0)
    real, unpacking = provenance.describe_run, mock.Mock(wraps=inflate._inflate)
    monkeypatch.setattr(provenance, "describe_run", describe_run)
    monkeypatch.setattr(inflate, "_inflate", unpacking)
    report = ckptconv.convert("in.tar.gz")
    assert unpacking.call_count == 1 + is_replaced
    assert torch.load(report.output)["w"].tolist() == [1.0 + is_replaced] * 2
