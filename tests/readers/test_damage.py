"""A damaged file is refused with a reason, and nothing is written."""

import gzip
import os
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import ROOT, Reduces, assert_converted, load, members, run, save, write_zip

import ckptconv

sys.path.append(str(ROOT / "fuzz"))
import seeds

SOURCE = Path("source.pt")
MIB = 1 << 20
RECOGNISED_FROM = {"tar": 262, "in-tar": 262, "safetensors": 8}  # bytes; these start with no magic
OUTPUTS = {
    "pt": {},
    "safetensors": {"format": "safetensors"},
    "float16": {"dtype": "float16"},
    "sharded": {"max_shard_size": 100},
    "dry-run": {"dry_run": True},
    "best-effort": {"best_effort": True},
}


def refused(code, **options):
    """The message of the refusal, which must leave the folder as it was."""
    before = SOURCE.read_bytes()
    with pytest.raises(ckptconv.ReadError) as caught:
        ckptconv.convert(SOURCE, **options)
    assert caught.value.code == code, caught.value
    assert os.listdir() == [SOURCE.name]
    assert SOURCE.read_bytes() == before
    return caught.value.message


def assert_all_refuse(code, complaint):
    assert complaint in refused(code)
    for command in (ckptconv.check, ckptconv.inspect, lambda path: ckptconv.diff(path, path)):
        with pytest.raises(ckptconv.ReadError) as caught:
            command(SOURCE)
        assert caught.value.code == code
        assert complaint in caught.value.message


def member_info(name):
    with zipfile.ZipFile(SOURCE) as archive:
        return next(info for info in archive.infolist() if info.filename.endswith(name))


def flip(name, at, bit=0):
    """Flip one bit of a member's stored bytes. A negative `at` counts from their end."""
    info, data = member_info(name), bytearray(SOURCE.read_bytes())
    start = info.header_offset + 30 + sum(struct.unpack_from("<HH", data, info.header_offset + 26))
    data[start + at % info.compress_size] ^= 1 << bit
    SOURCE.write_bytes(data)


def edit_directory(name, **fields):
    """Overwrite fields of a member's entry in the zip directory."""
    places = {"crc": 16, "packed_size": 20, "size": 24, "offset": 42}
    data = bytearray(SOURCE.read_bytes())
    entry = data.rindex(member_info(name).filename.encode()) - 46
    for field, value in fields.items():
        struct.pack_into("<I", data, entry + places[field], value)
    SOURCE.write_bytes(data)


def save_three(middle, **options):
    value = {"first": torch.ones(4), "layer.weight": middle, "last": torch.zeros(4)}
    save(value, SOURCE, **options)
    return value


def test_torch_loads_a_flipped_bit_and_the_command_names_the_tensor():
    value = save_three(torch.randn(8))
    flip("data/1", 5)
    assert not torch.equal(load(SOURCE)["layer.weight"], value["layer.weight"])
    result = run("convert", SOURCE)
    assert result.returncode == 2
    assert "layer.weight" in result.stderr
    assert "Traceback" not in result.stderr
    assert os.listdir() == [SOURCE.name]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_flipped_bit_in_a_small_storage(dtype, output):
    save_three(torch.arange(8).to(dtype))
    flip("data/1", 8)
    assert "tensor layer.weight " in refused("checksum", **OUTPUTS[output])


@pytest.mark.parametrize("output", ["pt", "safetensors"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("at", [0, MIB - 1, MIB, -1])
def test_flipped_bit_in_any_chunk_of_a_large_storage(at, dtype, output):
    save_three(torch.ones(5 * MIB // dtype.itemsize + 3, dtype=dtype))
    flip("data/1", at)
    assert "tensor layer.weight " in refused("checksum", **OUTPUTS[output])


def test_flipped_bit_that_overflows_is_damage_and_not_a_blocker():
    save_three(torch.full((4,), 2.0**120, dtype=torch.float64))
    flip("data/1", 7, bit=5)
    assert load(SOURCE)["layer.weight"][0].float().isinf()
    assert "tensor layer.weight " in refused("checksum")


@pytest.mark.parametrize("output", ["pt", "safetensors"])
@pytest.mark.parametrize("size", [64, MIB])
@pytest.mark.parametrize("at", [0, 80, -1], ids=["before", "inside", "after"])
def test_flipped_bit_in_a_storage_that_is_read_in_part(at, size, output):
    base = torch.ones(size)
    save({"model": {"weight": base[10 : size // 2]}, "rest": base}, SOURCE)
    flip("data/0", at)
    assert "model.weight" in refused("checksum", select="model", **OUTPUTS[output])


@pytest.mark.parametrize("view", [torch.t, lambda t: t[:, ::2], lambda t: t[0].expand(3, -1)])
def test_flipped_bit_in_a_view_that_is_gathered(view):
    save_three(view(torch.ones(4, 6)))
    flip("data/1", 0)
    assert "tensor layer.weight " in refused("checksum", format="safetensors")


def test_the_sound_part_of_a_damaged_file_can_be_rescued():
    value = save_three(torch.ones(8))
    flip("data/1", 0)
    ckptconv.convert(SOURCE, "out.pt", drop="layer.weight")
    del value["layer.weight"]
    assert_converted(load("out.pt"), value)


def test_diff_catches_a_flipped_bit_on_either_side():
    sound = save(save_three(torch.ones(8)), "sound.pt")
    flip("data/1", 0)
    for pair in ((SOURCE, sound), (sound, SOURCE)):
        with pytest.raises(ckptconv.ReadError, match=r"^source\.pt: .*tensor layer\.weight "):
            ckptconv.diff(*pair)


def test_damage_leaves_an_earlier_output_alone():
    save_three(torch.ones(8))
    ckptconv.convert(SOURCE, "out.pt")
    earlier = {name: Path(name).read_bytes() for name in os.listdir() if name != SOURCE.name}
    flip("data/1", 0)
    with pytest.raises(ckptconv.ReadError, match="CRC"):
        ckptconv.convert(SOURCE, "out.pt", force=True)
    assert {n: Path(n).read_bytes() for n in os.listdir() if n != SOURCE.name} == earlier


def test_flipped_bit_in_a_deflated_storage():
    save_three(torch.randint(256, (4000,), dtype=torch.uint8))  # deflate stores noise as it is
    write_zip(SOURCE, members(SOURCE), compression=zipfile.ZIP_DEFLATED)
    flip("data/1", 2000)
    assert "tensor layer.weight " in refused("checksum")


def test_deflate_stream_that_is_broken():
    save_three(torch.randint(256, (4000,), dtype=torch.uint8))
    write_zip(SOURCE, members(SOURCE), compression=zipfile.ZIP_DEFLATED)
    flip("data/1", 1)  # the block's length
    assert "data/1 does not decompress" in refused("damaged")


def test_flipped_bit_in_the_pickle():
    save_three(torch.ones(8))
    flip("data.pkl", members(SOURCE)["data.pkl"].index(b"layer"))
    assert "mayer.weight" in load(SOURCE)
    assert_all_refuse("checksum", "data.pkl fails its CRC")


def test_flipped_bit_in_torchscript_code():
    write_zip(SOURCE, seeds.members(seeds.torchscript()))
    name = next(name for name in members(SOURCE) if name.startswith("code/"))
    flip(name, 10)
    assert f"{name} fails its CRC" in refused("checksum")


def test_flipped_bit_in_a_member_that_is_only_copied():
    save_three(torch.ones(8))
    write_zip(SOURCE, members(SOURCE) | {"extra/labels.txt": b"cat\ndog\n"})
    flip("labels.txt", 0)
    assert "labels.txt fails its CRC" in refused("checksum")


@pytest.mark.parametrize("inner", ["zip", "legacy", "safetensors"])
def test_flipped_bit_in_a_checkpoint_that_was_zipped(inner):
    data = seeds.containers()[inner]
    write_zip(SOURCE, {"model.bin": data})
    flip("model.bin", data.index(seeds.weights()["weight"].numpy().tobytes()) + 8)
    assert "fails its CRC" in refused("checksum")


def test_flipped_bit_in_a_gzip_file():
    data = bytearray(gzip.compress(seeds.containers()["legacy"], 0))
    data[-20] ^= 1
    SOURCE.write_bytes(data)
    assert_all_refuse("damaged", "gzip stream")


def test_flipped_bit_in_a_stored_crc():
    save_three(torch.ones(8))
    edit_directory("data/1", crc=member_info("data/1").CRC ^ 1)
    assert "tensor layer.weight " in refused("checksum")


def test_a_file_saved_without_crcs_converts():
    value = save_three(torch.randn(8).double())
    SOURCE.write_bytes(seeds.without_crcs(SOURCE.read_bytes()))
    assert member_info("data/1").CRC == 0
    ckptconv.convert(SOURCE, "out.pt")
    assert_converted(load("out.pt"), value)


@pytest.mark.parametrize("size", [0, 28, 31, 33, 36])
def test_record_of_the_wrong_size(size):
    save_three(torch.ones(8))
    write_zip(SOURCE, members(SOURCE) | {"data/1": bytes(size)})
    assert_all_refuse("damaged", f"data/1 has {size} bytes, and should have 32")


def test_legacy_record_of_the_wrong_size():
    save({"weight": torch.ones(8)}, SOURCE, legacy=True)
    data = SOURCE.read_bytes()
    SOURCE.write_bytes(data[:-40] + struct.pack("<q", 7) + data[-32:])
    assert_all_refuse("damaged", "not the size that its tensors expect")


def test_member_with_two_sizes():
    save_three(torch.ones(8))
    edit_directory("data/1", packed_size=28)
    assert_all_refuse("damaged", "data/1 has two different sizes")


@pytest.mark.parametrize("size", [28, 36])
def test_deflated_member_that_unpacks_to_another_size(size):
    save_three(torch.ones(8))
    write_zip(SOURCE, members(SOURCE) | {"data/1": bytes(size)}, compression=zipfile.ZIP_DEFLATED)
    edit_directory("data/1", size=32)
    assert "data/1 does not unpack to its stated size" in refused("damaged")


def save_view(offset, shape, stride, legacy):
    storage = torch.arange(8.0)._typed_storage()
    view = Reduces(torch._utils._rebuild_tensor_v2, (storage, offset, shape, stride, False, {}))
    save({"weight": view}, SOURCE, legacy=legacy)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("offset", "shape", "stride", "complaint"),
    [
        (0, (9,), (1,), "reaches outside its storage"),
        (1, (8,), (1,), "reaches outside its storage"),
        (8, (), (), "reaches outside its storage"),
        (0, (2, 4), (5, 1), "reaches outside its storage"),
        (0, (17,), (1 << 60,), "reaches outside its storage"),  # zero, in 64 bits
        (-1, (2,), (1,), "no valid storage or offset"),
        (7, (2,), (-1,), "negative or invalid"),
        (0, (-1,), (1,), "negative or invalid"),
        (0, (2.0,), (1,), "negative or invalid"),
        (0, (2, 4), (1,), "differ in length"),
    ],
)
def test_view_out_of_bounds(offset, shape, stride, complaint, legacy):
    save_view(offset, shape, stride, legacy)
    assert_all_refuse("damaged", complaint)


@pytest.mark.parametrize("view", [(7, (), ()), (1, (2, 3), (4, 1)), (8, (0,), (1,))])
def test_view_that_just_fits(view):
    save_view(*view, legacy=False)
    ckptconv.convert(SOURCE, "out.pt")
    assert_converted(load("out.pt"), load(SOURCE))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["data/1", "data.pkl", "DATA/1"])
def test_duplicate_member(name):
    save_three(torch.ones(8))
    named = members(SOURCE)
    with zipfile.ZipFile(write_zip(SOURCE, named), "a") as archive:
        archive.writestr(f"archive/{name}", named[name.lower()])
    if name.islower():
        assert_all_refuse("damaged", f"two members named archive/{name}")
    else:
        assert_all_refuse("unsupported", "differ only by letter case")


def test_members_that_share_their_bytes():
    save_three(torch.ones(4))
    edit_directory("data/1", offset=member_info("data/0").header_offset)
    assert_all_refuse("damaged", "overlaps another")


@pytest.mark.parametrize(("size", "complaint"), [(200, "overlaps"), (9000, "runs past the end")])
def test_member_that_runs_into_what_follows(size, complaint):
    save_three(torch.ones(4))
    edit_directory("data/1", size=size, packed_size=size)
    assert_all_refuse("damaged", complaint)


def test_member_that_is_not_at_its_offset():
    save_three(torch.ones(4))
    edit_directory("data/1", offset=member_info("data/1").header_offset + 1)
    assert_all_refuse("damaged", "data/1 is not where")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (b"[16,32]", b"[0, 16]", "safetensors rejects"),
        (b"[16,32]", b"[15,31]", "safetensors rejects"),
        (b"[16,32]", b"[32,16]", "safetensors rejects"),
        (b'"shape":[4]', b'"shape":[5]', "safetensors rejects"),
        (b'"b"', b'"a"', "names a tensor twice"),
    ],
)
def test_safetensors_header_that_does_not_fit_the_data(old, new, complaint):
    data = safetensors.torch.save({"a": torch.ones(4), "b": torch.zeros(4)})
    SOURCE.write_bytes(data.replace(old, new, 1))
    assert_all_refuse("damaged", complaint)


@pytest.mark.parametrize("name", ["data/1", "data.pkl"])
def test_missing_member(name):
    save_three(torch.ones(8))
    write_zip(SOURCE, {key: data for key, data in members(SOURCE).items() if key != name})
    assert_all_refuse("damaged", f"{name} is missing")


@pytest.mark.parametrize(("copies", "complaint"), [(0, "is missing"), (2, "is listed twice")])
def test_legacy_storage_that_is_not_listed_once(copies, complaint):
    tensor = torch.ones(8)
    save(tensor, SOURCE, legacy=True)
    keys, data = [str(tensor.untyped_storage()._cdata)], SOURCE.read_bytes()
    head = data[: data.rindex(pickle.dumps(keys, 2))]
    SOURCE.write_bytes(head + pickle.dumps(keys * copies, 2) + data[-40:] * copies)
    assert_all_refuse("damaged", complaint)


@pytest.mark.parametrize("container", list(seeds.containers()))
@pytest.mark.scale
def test_file_cut_at_any_byte(container):
    data = seeds.containers()[container]
    unclear = {}
    for size in range(1, len(data)):
        SOURCE.write_bytes(data[:size])
        try:
            ckptconv.convert(SOURCE, "out.pt", report=False)
        except ckptconv.ReadError as error:
            assert os.listdir() == [SOURCE.name]
            unmarked = size < RECOGNISED_FROM.get(container, 0)
            if error.code != "truncated" and not (unmarked and error.code == "not-a-checkpoint"):
                unclear.setdefault(error.message, []).append(size)
        else:
            assert not any(data[size:]), f"{size} bytes of {len(data)} were taken as whole"
            assert_converted(load("out.pt"), seeds.weights())
            os.remove("out.pt")
    assert unclear == {}


def test_empty_file():
    SOURCE.touch()
    assert_all_refuse("not-a-checkpoint", "empty (0 bytes)")
