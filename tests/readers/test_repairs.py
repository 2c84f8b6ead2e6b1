"""Files that are not as their format says, and that another download would not mend."""

import json
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_bits, codes, jit, load, plain_pickle, refused, save

import ckptconv

WEIGHT = torch.arange(6.0)


@pytest.mark.parametrize("lead", [b"\n", b"<html>" + b" " * 5000, b"--x\r\nname: f\r\n\r\n"])
def test_bytes_before_a_zip(lead):
    Path("in.pt").write_bytes(lead + save({"w": WEIGHT}, "whole.pt").read_bytes() + b"\r\n--x--")
    assert not ckptconv.check("in.pt").ready
    report = ckptconv.convert("in.pt")
    assert [change.from_ for change in report.changes] == ["zip with leading bytes"]
    assert_bits(load(report.output)["w"], WEIGHT)


@pytest.mark.parametrize("sharded", [False, True])
def test_bytes_after_safetensors(sharded):
    Path("model").mkdir()
    save_file({"w": WEIGHT}, "model/a.safetensors")
    with open("model/a.safetensors", "ab") as file:
        file.write(b"signed")
    index = {"weight_map": {"w": "a.safetensors"}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    source = "model" if sharded else "model/a.safetensors"
    assert not ckptconv.check(source).ready
    assert codes(ckptconv.convert(source, "out.safetensors")) == []
    assert_bits(load_file("out.safetensors")["w"], WEIGHT)
    with open("model/a.safetensors", "ab") as file:
        file.write(Path("out.safetensors").read_bytes())
    assert codes(refused(source, "other.safetensors")) == ["trailing-bytes"]


@pytest.mark.parametrize("head", [struct.pack("<3i", 4, 1, 3) + b"V 1", b"4\n1\n3\nV 1\n"])
def test_lua_torch_is_named(head):
    Path("in.t7").write_bytes(head + bytes(range(100)))
    with pytest.raises(ckptconv.ReadError, match=r"Lua Torch.*torchfile"):
        ckptconv.check("in.t7")


def test_an_index_from_another_upload():
    Path("model").mkdir()
    save_file({"w": WEIGHT}, "model/model-00001-of-00001.safetensors")
    index = {"weight_map": {"w": "model-00001-of-00002.safetensors"}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ckptconv.ReadError, match=r"another copy.*00001-of-00001") as caught:
        ckptconv.check("model")
    assert "again" not in caught.value.message


def test_a_flipped_bit_in_any_members_name():
    jit.script(torch.nn.Linear(2, 2)).save("in.pt")
    data = Path("in.pt").read_bytes()
    for name in (b".py.debug_pkl", b"constants.pkl", b"version"):
        broken = bytearray(data)
        broken[data.rindex(name) + 1] ^= 1
        Path("in.pt").write_bytes(broken)
        with pytest.raises(ckptconv.ReadError, match="another name"):
            ckptconv.check("in.pt")


@pytest.mark.parametrize("legacy", [False, True])
def test_an_old_pickle_that_holds_a_zip_is_not_a_padded_zip(legacy):
    value = {"held": save(WEIGHT, "held.pt").read_bytes(), "w": WEIGHT}
    source = (
        save(value, "in.pt", legacy=True, pickle_protocol=1)
        if legacy
        else plain_pickle(value, "in.pt", 1)
    )
    assert ckptconv.check(source).tensors == 2


def test_a_second_stream_is_never_lost_in_silence():
    twice = save(WEIGHT.double(), "one.pt", legacy=True).read_bytes() * 2
    Path("two.pt").write_bytes(twice)
    assert codes(refused("two.pt")) == ["trailing-bytes"]
    source = save({"held": twice, "w": WEIGHT}, "in.pt")
    assert codes(refused(source)) == ["unread-bytes"]
    assert load(ckptconv.convert(source, best_effort=True).output)["held"] == twice
    assert ckptconv.convert(source, state_dict=True).ready


def test_two_archives_in_one_file_are_named_as_such():
    Path("two.pt").write_bytes(save(WEIGHT, "one.pt").read_bytes() * 2)
    with pytest.raises(ckptconv.ReadError, match="Several checkpoints"):
        ckptconv.convert("two.pt")
