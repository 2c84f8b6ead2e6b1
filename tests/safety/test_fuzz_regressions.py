"""Small inputs that once raised something other than CheckpointError, or converted wrongly."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, Reduces, load, members, pickle_zip, save, write_zip

import ckptconv

sys.path.append(str(ROOT / "fuzz"))
import targets

TOO_LONG_FOR_STR = 1 << 16000


def source_of(target, data):
    """The source, once every command has come through it."""
    source = targets.SOURCES[target](data, Path.cwd())
    for command in range(len(targets.COMMANDS)):
        targets.run_command(command, source, Path.cwd())
    return source


def refusal(source):
    with pytest.raises(ckptconv.CheckpointError) as caught:
        ckptconv.convert(source, "out.pt")
    return caught.value


@pytest.mark.parametrize("index", [TOO_LONG_FOR_STR, -TOO_LONG_FOR_STR], ids=["above", "below"])
def test_device_with_a_huge_index(index):
    source = source_of("pickle", pickle.dumps(Reduces(torch.device, ("cuda", index)), 2))
    ckptconv.convert(source, "out.pt")
    assert load("out.pt") == torch.device("mps")


def test_script_device_with_a_huge_index():
    source = source_of("script", b'x = torch.device("cuda", %#x)\n' % TOO_LONG_FOR_STR)
    ckptconv.convert(source, "out.pt")
    assert members("out.pt")["code/__torch__.py"] == b'x = torch.device("mps:0")\n'


def test_member_name_that_outgrows_its_length_field():
    data = targets.archive({"data.pkl": b"N.", "version": b"3", "x" * 65533: b""}, root="a/")
    assert "member's name" in refusal(source_of("container", data)).message


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_big_endian_storage_that_ends_inside_an_element(dtype):
    one = torch.ones(1, dtype=dtype)
    storage = torch.tensor([*one.numpy().byteswap().tobytes(), 9], dtype=torch.uint8)
    view = storage.untyped_storage(), 0, (1,), (1,), False, {}, dtype
    path = save(Reduces(torch._utils._rebuild_tensor_v3, view), "big.pt")
    data = write_zip(path, members(path) | {"byteorder": b"big"}).read_bytes()
    ckptconv.convert(source_of("container", data), "out.pt")
    assert load("out.pt").tolist() == [1.0]


def test_safetensors_dtype_that_is_not_a_string():
    entry = {"dtype": {"F32": None}, "shape": [0], "data_offsets": [0, 0]}  # the library takes it
    header = json.dumps({"a": entry}).encode()
    source = source_of("container", len(header).to_bytes(8, "little") + header)
    assert refusal(source).code == "damaged"


@pytest.mark.parametrize("depth", [150, 980, 1400])
@pytest.mark.parametrize("name", ["index", "config"])
def test_json_that_can_be_read_but_is_too_deep_to_write(name, depth):
    texts = {"index": '{"weight_map": {"a": "a.safetensors"}}', "config": '{"dtype": "float64"}'}
    texts[name] = f'{texts[name][:-1]}, "deep": {"[" * depth}{"]" * depth}}}'
    source = source_of("script", "\0".join(texts.values()).encode())
    with pytest.raises(ckptconv.ReadError, match=rf"{name}\.json"):
        ckptconv.convert(source, "out")


@pytest.mark.parametrize("data", [b"\x80\x02M\x01", b"\x80\x02ca\nb\n)R0h"])
def test_pickle_cut_inside_an_argument(data):
    assert refusal(source_of("container", data)).code == "truncated"


def test_an_archive_in_a_slot_that_cannot_be_assigned_stays_bytes():
    archive = save({"w": torch.ones(1)}, "inner.pt").read_bytes()
    value = b"B" + len(archive).to_bytes(4, "little") + archive
    source_of("pickle", b"\x80\x03" + value + b")R.")  # called, as if it were a function

    held = save(archive, "middle.pt", pickle_protocol=4).read_bytes()  # the root of another
    report = ckptconv.convert(save({"held": held}, "in.pt"))
    assert load(report.output) == {"held": held}


class FiveSlots:
    def __getstate__(self):
        return None, 1, 2, torch.device("cuda"), torch.ones(1).double()

    def __setstate__(self, state):
        self.state = state


def test_a_state_of_five_items_is_not_taken_for_an_old_variable():
    state = load(ckptconv.convert(save(FiveSlots(), "in.pt")).output).state
    assert (state[3].type, state[4].dtype) == ("mps", torch.float32)


@pytest.mark.parametrize("name", ["a\ud800", "a\0"], ids=["surrogate", "nul"])
def test_a_way_out_can_be_typed_whatever_the_blockers_name(name):
    save({name: torch.ones([1] * 17), "w": torch.ones(1)}, "in.pt")
    (blocker,) = refusal("in.pt").report.findings
    assert "--drop 'a*'" in blocker.help
    assert load(ckptconv.convert("in.pt", drop="a*").output).keys() == {"w"}


def test_a_pickle_that_ends_after_a_discarded_call_is_cut_short():
    assert refusal(pickle_zip("in.pt", b"\x80\x02ca\nb\n)R0g")).code == "truncated"
