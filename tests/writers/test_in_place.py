"""Data that needs no change stays where it is, and a clone is patched into the very same bytes."""

import shutil
import subprocess
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from support import (
    assert_converted,
    assert_sound_zip,
    jit,
    load,
    pretend_clone,
    save,
    write_model,
)

import ckptconv
from ckptconv._operations import steps
from ckptconv._streaming import engine
from ckptconv._writers import zip_records

LONG = 60_000
SECRET = torch.frombuffer(bytearray(b"a secret" * 1000), dtype=torch.uint8)


def weights(count=8):
    return {f"w{n}": torch.rand(LONG + n) for n in range(count)}


def patched(source, output="out.pt", **options):
    """Converts with and without a clone. Returns how many bytes were written into the clone."""
    with mock.patch.object(steps, "clone", return_value=False):
        ckptconv.convert(source, output, force=True, **options)
    expected = Path(output).read_bytes()
    real = engine._Writing._write
    with (
        mock.patch.object(steps, "clone", pretend_clone),
        mock.patch.object(engine._Writing, "_write", autospec=True, side_effect=real) as write,
    ):
        ckptconv.convert(source, output, force=True, **options)
    assert Path(output).read_bytes() == expected
    return sum(len(call.args[2]) for call in write.call_args_list)


def assert_read_by_all(path, value):
    assert_sound_zip(path)
    assert_converted(load(path), value)
    assert_converted(load(path, mmap=True), value)
    if shutil.which("unzip"):
        subprocess.run(["unzip", "-tqq", path], check=True)


@pytest.mark.parametrize("name", ["m.pt", "a much longer name, é.pt", "[1:2].pt"])
def test_only_the_pickle_the_cast_and_the_directory_are_written(name):
    value = {**weights(4), "stats": torch.rand(80).double(), "none": torch.ones(0), **weights(8)}
    assert patched(save(value, name, "cuda:0")) < 5000
    assert_read_by_all("out.pt", value)


def test_no_header_between_two_tensors_is_touched():
    value = {f"w{n}": torch.rand(LONG if n % 2 else 7) for n in range(1, 40)}
    patched(save(value, "in.pt", "cuda:0"))
    with zipfile.ZipFile("in.pt") as archive:
        start, end = (archive.getinfo(f"in/data/{key}").header_offset for key in (1, 38))
    assert Path("in.pt").read_bytes()[start:end] == Path("out.pt").read_bytes()[start:end]


def test_an_output_converts_to_itself():
    patched(save(weights() | {"stats": torch.rand(3000).double()}, "in.pt", "cuda:0"))
    assert patched("out.pt", "again.pt") == 0


def test_what_has_outgrown_its_place_goes_to_the_end():
    value = {"eight": torch.rand(3000).to(torch.float8_e4m3fn), **weights()}
    assert patched(save(value, "in.pt")) < 20_000
    assert_read_by_all("out.pt", value)
    assert patched("in.pt", rename=["*=" + "long" * 500 + ".*"]) < 40_000
    with zipfile.ZipFile("out.pt") as archive:
        assert archive.getinfo("in/data.pkl").header_offset > 8 * 4 * LONG
    assert ckptconv.check("out.pt").ready and len(load("out.pt", mmap=True)) == 9


@pytest.mark.parametrize("at", [0, 4, 8])
def test_what_is_dropped_leaves_no_trace(at):
    items = list(weights().items())
    items.insert(at, ("secret", SECRET))
    source = save(dict(items) | {"note": "a secret note"}, "in.pt")
    assert patched(source, drop=["secret", "note"]) < 20_000
    assert b"a secret" not in Path("out.pt").read_bytes()
    assert_read_by_all("out.pt", {k: v for k, v in items if k != "secret"})


def test_the_rest_of_a_storage_leaves_no_trace():
    whole = torch.cat([SECRET, torch.ones(LONG, dtype=torch.uint8), SECRET])
    value = weights() | {"part": whole[8000:-8000], "whole": whole}
    assert patched(save(value, "in.pt"), drop=["whole"]) < 100_000
    assert b"a secret" not in Path("out.pt").read_bytes()
    assert load("out.pt")["part"].all()


def test_a_large_gap_is_closed():
    value = {"wide": torch.rand(2 * LONG).double(), **weights()}
    assert patched(save(value, "in.pt")) == Path("out.pt").stat().st_size < 10.1 * 4 * LONG


@pytest.mark.parametrize("threshold", [100_000, 1_000_000])
def test_zip64(threshold, monkeypatch):
    monkeypatch.setattr(zip_records, "ZIP64_FROM", threshold)
    value = weights() | {"stats": torch.rand(3).double()}
    patched(save(value, "in.pt"))
    assert_read_by_all("out.pt", value)


def test_torchscript():
    model = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.Linear(500, 1).double())
    jit.save(jit.script(model), "in.pt")
    assert patched("in.pt") < 20_000
    assert_converted(dict(jit.load("out.pt").state_dict()), dict(model.state_dict()))


def test_a_damaged_tensor_is_found_though_it_is_not_written(monkeypatch):
    data = bytearray(save(weights(), "in.pt").read_bytes())
    data[len(data) // 2 + 9000] ^= 1
    Path("in.pt").write_bytes(data)
    monkeypatch.setattr(steps, "clone", pretend_clone)
    with pytest.raises(ckptconv.ReadError, match="w4"):
        ckptconv.convert("in.pt")
    assert [path.name for path in Path().iterdir()] == ["in.pt"]


_DTYPES = torch.float16, torch.float32, torch.int64, torch.float64, torch.float8_e4m3fn
_SMALL = st.tuples(st.sampled_from(_DTYPES), st.sampled_from([0, 1, 5, 16, 700, 2100]))


@settings(max_examples=60)
@given(
    st.lists(_SMALL | st.just((torch.float32, LONG)), max_size=14),
    st.sampled_from(["a.pt", "archive.pt", "a longer name.pt"]),
    st.integers(0, 20),
)
def test_any_mixture(kinds, name, dropped):
    value = {f"t{n}": torch.rand(size).to(dtype) for n, (dtype, size) in enumerate(kinds)}
    value |= weights(3)
    drop = [f"t{dropped}"] if f"t{dropped}" in value else []
    patched(save(value, name, "cuda:0"), drop=drop)
    assert_read_by_all("out.pt", {k: v for k, v in value.items() if k not in drop})


@pytest.mark.parametrize("metadata", [None, {"b": "é", "format": "pt", "a": "1"}])
def test_safetensors_that_need_no_change_are_kept_whole(metadata):
    save_file(weights() | {"ids": torch.arange(3), "none": torch.ones(0)}, "in.st", metadata)
    assert patched("in.st", "out.safetensors") == 0
    assert Path("out.safetensors").read_bytes() == Path("in.st").read_bytes()


@pytest.mark.parametrize(
    "options",
    [{"drop": ["w0"]}, {"drop": ["w7"]}, {"rename": ["w3=v3"]}, {"dtype": "float16"}],
)
def test_safetensors_that_change_are_not(options):
    save_file(weights(), "in.st")
    patched("in.st", "out.safetensors", **options)
    ckptconv.convert("in.st", "out.pt", **options)
    with safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert_converted({key: file.get_tensor(key) for key in load("out.pt")}, load("out.pt"))
        assert len(file.keys()) == len(load("out.pt"))


def test_a_folder_shares_all_but_the_part_that_changes(monkeypatch):
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    index = {"weight_map": dict.fromkeys(weights(), names[0]) | {"stats": names[1]}}
    files = {names[0]: weights(), names[1]: {"stats": torch.rand(LONG).double()}}
    files |= {"model.safetensors.index.json": index, "config.json": {}, "vocab.txt": b"a\n" * LONG}
    write_model("in", files)
    monkeypatch.setattr(steps, "clone", pretend_clone)
    report = ckptconv.convert("in", "out")
    same = [Path("in", name).read_bytes() for name in (names[0], "vocab.txt")]
    assert [Path("out", name).read_bytes() for name in (names[0], "vocab.txt")] == same
    assert report._shared_size == pytest.approx(sum(map(len, same)), abs=1000)  # less a header


def test_by_way_of_a_pt_file_safetensors_gain_their_format():
    save_file(weights(), "in.safetensors")
    ckptconv.convert(ckptconv.convert("in.safetensors", "a.pt").output, "out.safetensors")
    with safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
