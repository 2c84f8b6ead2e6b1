"""Past a limit the refusal is quick and small. Below the limits, awkward shapes finish."""

import gzip
import io
import json
import pickle
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from support import ROOT, files_in, jit, load, members, pickle_zip, save, write_zip

from ckptconv._tables import limits

pytestmark = pytest.mark.scale

MIB = 1 << 20
SOURCE = Path("in.pt")


def capped(*arguments, seconds=5, mib=500):
    command = [sys.executable, ROOT / "tests/processes/capped.py", str(seconds), *arguments]
    costs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert costs["code"] >= 0, f"killed after {costs['seconds']:.1f} s"
    assert costs["mib"] < mib
    assert "Traceback" not in costs["errors"]
    return costs["code"], costs["errors"]


def pickled(body):
    pickle_zip(SOURCE, b"\x80\x02" + body + b".")


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value


def nested_lists(depth):
    return b"]" * depth + b"a" * (depth - 1)


def doubling(levels, pair=b"\x86"):
    """Each level holds the one below twice."""
    return (b"2" + pair) * levels


def zeros_gzip():
    SOURCE.write_bytes(gzip.compress(bytes(16 * MIB)) * 128)


def zeros_zip():
    packer = zlib.compressobj(wbits=-15)
    block = packer.compress(bytes(16 * MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    with zipfile.ZipFile(SOURCE, "w") as archive:
        archive.writestr("archive/data.pkl", block * 128 + packer.flush())
        archive.filelist[0].compress_type = zipfile.ZIP_DEFLATED
        archive.filelist[0].file_size = 128 * 16 * MIB


def gzipped(times):
    data = save({"w": torch.ones(2)}, SOURCE).read_bytes()
    for _ in range(times):
        data = gzip.compress(data)
    SOURCE.write_bytes(data)


def embedded(times):
    data = save({"w": torch.ones(2)}, SOURCE).read_bytes()
    for _ in range(times):
        data = save({"inner": data}, SOURCE, pickle_protocol=4).read_bytes()


def long_directory():
    write_zip(SOURCE, {f"{n}{'x' * 60_000}": b"" for n in range(600)})


def many_members():
    write_zip(SOURCE, dict.fromkeys(map(str, range(limits.ZIP_MEMBERS + 1)), b""))


def safetensors_header(header):
    SOURCE.write_bytes(struct.pack("<Q", len(header)) + header)


def long_tar_header():
    with tarfile.open(SOURCE, "w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("x" * 40 * MIB), io.BytesIO())


def long_script():
    jit.save(jit.script(torch.nn.Linear(1, 1)), SOURCE)
    write_zip(SOURCE, members(SOURCE) | {"code/big.py": b"#\n" * 17 * MIB})


def script_with_long_paths(code=b"", attributes=0):
    jit.save(jit.script(torch.nn.Linear(1, 1)), SOURCE)
    name, new = "x" * 60_000, b"c__torch__\nNet\n)\x81}("
    held = b"".join(text(b"a%d" % n) + b"G12345678" for n in range(attributes))
    data = b"\x80\x02" + new + text(name.encode()) + new + held + b"ubub."
    write_zip(SOURCE, members(SOURCE) | {"data.pkl": data, f"code/{name}.py": code})


def shared_modules():
    module = torch.nn.Linear(1, 1)
    for _ in range(40):
        module = torch.nn.Sequential(module, module)
    save(module, SOURCE)


def shared_state():
    state = b"}q\x01(" + b"".join(text(b"k%d" % n) + b"N" for n in range(20_000)) + b"u0"
    pickled(b"cm\nC\nq\x00" + state + b"(" + b"h\x00)\x81h\x01b" * 20_000 + b"l")


def repeated(instructions, times=5_000_000):
    """Memo 0 is the function that builds a tensor, 1 a storage's identifier and 2 the arguments.

    3, 4 and 5 are the names in those.
    """
    storage = b"(" + text(b"storage") + b"q\3ctorch\nFloatStorage\nq\4" + text(b"0") + text(b"cpu")
    start = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nq\0(" + storage + b"K\2tq\1Q"
    start += b"K\0K\2\x85K\1\x85\x89}tq\2h\0h\2Rccollections\nOrderedDict\nq\5"
    held = members(save(torch.ones(2), SOURCE))
    write_zip(SOURCE, held | {"data.pkl": start + b"(" + instructions * times + b"l."})


def long_embedded():
    inner = save({"w": torch.zeros(33 * MIB, dtype=torch.float64)}, SOURCE).read_bytes()
    save({"inner": inner}, SOURCE, pickle_protocol=4)


def tuple_in_its_own_lists(count=2000):
    slots = [struct.pack("<I", n + 1) for n in range(count)]
    lists = b"".join(b"]r" + slot for slot in slots)
    pickled(b"(" + lists + b"tq\0" + b"".join(b"j" + slot + b"h\0a0" for slot in slots))


def tied_names():
    save(dict.fromkeys(map(str, range(5000)), torch.zeros(MIB)), SOURCE)


USUAL = b"h\0((h\3h\4" + text(b"0") + text(b"cpu") + b"K\2tQK\0K\2\x85K\1\x85\x89h\5)RtR"
OBJECTS, STEPS = limits.PICKLE_OBJECTS + 100_000, limits.PICKLE_STEPS + 100_000
FLAT = ("--format", "safetensors")
PAST = {  # how to make it, what the message names, and any flags
    "instructions": (lambda: pickled(b"N" * STEPS), "instructions"),
    "slow instructions": (lambda: pickled(b"N" + b"20" * (STEPS // 2)), "safety limit"),
    "text instructions": (lambda: pickled(b"I1\n" * STEPS), "safety limit"),
    "short strings": (lambda: pickled(text(b"ab") * STEPS), "safety limit"),
    "floats": (lambda: pickled(b"G12345678" * STEPS), "safety limit"),
    "dicts": (lambda: pickled(b"}" * OBJECTS), "objects"),
    "sets": (lambda: pickled(b"\x8f" * OBJECTS), "instructions"),
    "self-containing tuple": (tuple_in_its_own_lists, "contain themselves"),
    "marks": (lambda: pickled(b"(" * OBJECTS), "objects"),
    "memo": (lambda: pickled(b"N" + b"\x94" * OBJECTS), "objects"),
    "names": (lambda: pickled(b"ca\nb\n" * OBJECTS), "safety limit"),
    "states": (lambda: pickled(b"ca\nb\n)R" + b"Nb" * OBJECTS), "instructions"),
    "structure": (lambda: pickled(text(b"x" * 4000) * 27_000), "MiB of structure"),
    "wide characters": (
        lambda: pickled(text("\U0001f600".encode() + b"x" * 3996) * 27_000),
        "MiB of structure",
    ),
    "endless line": (lambda: pickled(b"V" + b"x" * 110 * MIB), "MiB of structure"),
    "digits": (lambda: pickled(b"L" + b"9" * MIB + b"\n"), "digits"),
    "depth": (lambda: pickled(nested_lists(limits.DEPTH + 10)), "levels deep"),
    "great depth": (lambda: pickled(b")" + b"\x85" * 1_000_000), "levels deep"),
    "paths": (
        lambda: pickled(text(b"k" * 4000) + b"q\x000" + b"}h\x00" * 1000 + b"]" + b"s" * 1000),
        "characters",
    ),
    "dimensions": (lambda: save(torch.ones([1] * (limits.DIMENSIONS + 1)), SOURCE), "dimensions"),
    "wrappings": (lambda: gzipped(limits.NESTED_CONTAINERS + 1), "containers"),
    "embedded archives": (lambda: embedded(limits.NESTED_PICKLES + 1), "pickles inside"),
    "gzip growth": (zeros_gzip, "would grow"),
    "zip growth": (zeros_zip, "would grow"),
    "zip directory": (long_directory, "directory"),
    "zip members": (many_members, "members"),
    "tar header": (long_tar_header, "directory"),
    "header size": (lambda: safetensors_header(b"{%*s}" % (limits.HEADER_BYTES, b"")), "header"),
    "header entries": (lambda: safetensors_header(b'{"a":[' + b"[]," * 10**7 + b"0]}"), "header"),
    "script": (long_script, "TorchScript"),
    "script floats": (lambda: script_with_long_paths(b"a = 1e99\n" * 20_000), "structure"),
    "script literals": (lambda: script_with_long_paths(b"torch.to(x, 7)\n" * 20_000), "structure"),
    "script attributes": (lambda: script_with_long_paths(attributes=20_000), "structure"),
    "shared state": (shared_state, "same state"),
    "shared modules": (shared_modules, "too many names", "--state-dict"),
    "zero strides": (lambda: save({"w": torch.ones(1).expand(1 << 40)}, SOURCE), "grow", *FLAT),
    "tied names": (tied_names, "grow", *FLAT),
    "tensors": (lambda: repeated(b"h\0h\2R"), "400,000 tensors"),
    "usual tensors": (lambda: repeated(USUAL, 700_000), "instructions"),
    "storages": (lambda: repeated(b"h\1Q"), "instructions"),
    "overlapping view": (
        lambda: save(torch.ones(1 << 18).as_strided([1 << 17] * 2, [1, 1]), SOURCE),
        "data to verify",
        "--verify",
    ),
}


@pytest.fixture(autouse=True)
def _remove_the_large_files(tmp_path):
    yield
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit_is_refused_within_the_caps(name):
    make, named, *flags = PAST[name]
    make()
    code, errors = capped("convert", SOURCE, *flags)
    assert code == 2
    assert "past a safety limit" in errors
    assert named in errors
    assert files_in(".") == ["in.pt"]


def colliding_keys():
    keys = (pickle.encode_long(n * sys.hash_info.modulus) for n in range(50_000))
    pickled(b"}(" + b"".join(b"\x8a" + bytes([len(key)]) + key + b"N" for key in keys) + b"u")


def shared_tensor():
    value = torch.ones(2, dtype=torch.float64)
    for _ in range(100):
        value = {"a": value, "b": value}
    save(value, SOURCE)


AWKWARD = {
    "deep lists": lambda: pickled(nested_lists(limits.DEPTH - 10)),
    "deep tuples": lambda: pickled(b")" + b"\x85" * (limits.DEPTH - 10)),
    "deep objects": lambda: pickled(b"cm\nC\n" * 2000 + b"N" + b"\x85R" * 2000),
    "deep key": lambda: pickled(b"})" + b"\x85" * (limits.DEPTH - 10) + b"Ns"),
    "doubling tuples": lambda: pickled(b"K\x01" + doubling(200)),
    "doubling key": lambda: pickled(b"}K\x01" + doubling(200) + b"Ns"),
    "doubling set item": lambda: pickled(b"(K\x01" + doubling(200) + b"\x91"),
    "doubling dicts": shared_tensor,
    "colliding keys": colliding_keys,
    "huge memo index": lambda: pickled(b"]r\xff\xff\xff\xff"),
    "list in itself": lambda: pickled(b"]2a"),
    "wrappings": lambda: gzipped(limits.NESTED_CONTAINERS),
    "zero strides": lambda: save({"w": torch.ones(1).double().expand(1 << 40)}, SOURCE),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_shape_finishes_under_every_command(name):
    AWKWARD[name]()
    assert capped("convert", SOURCE, "-o", "out.pt") == (0, "")
    assert capped("check", "out.pt") == (0, "")
    assert capped("inspect", SOURCE) == (0, "")
    code, errors = capped("diff", SOURCE, "out.pt", "--atol", "1")
    if name == "zero strides":
        assert (code, "would grow" in errors) == (2, True)
    else:
        assert (code, errors) in ((0, ""), (1, ""))


@pytest.mark.parametrize("name", ["deep key", "doubling key", "doubling set item", "zero strides"])
def test_verify_does_not_expand_what_is_shared(name):
    AWKWARD[name]()
    assert capped("convert", SOURCE, "--verify", seconds=15, mib=1500) == (0, "")  # imports torch


@pytest.mark.parametrize("opcode", [b"\x8e", b"\x8d", b"\x96", b"B", b"X", b"T", b"\x8b"])
def test_a_huge_length_allocates_nothing(opcode):
    pickled(opcode + b"\xff\xff\xff\x7f\xff\xff\xff\x7f")
    code, errors = capped("convert", SOURCE, mib=100)
    assert (code, "cut short" in errors) == (2, True)


def test_a_huge_storage_size_allocates_nothing():
    held = members(save(torch.ones(77), SOURCE))
    huge = b"\x8a\x08" + struct.pack("<q", 1 << 60)
    write_zip(SOURCE, held | {"data.pkl": held["data.pkl"].replace(b"KM", huge, 1)})
    code, errors = capped("convert", SOURCE, mib=100)
    assert (code, "damaged" in errors) == (2, True)


def test_a_state_dict_of_200_000_tensors_is_within_the_limits():
    names = (f"model.layers.{n // 100}.experts.{n % 100}.weight" for n in range(200_000))
    torch.save({name: torch.ones(1, 1) for name in names}, SOURCE)
    assert capped("convert", SOURCE, seconds=60, mib=1000) == (0, "")


@pytest.mark.parametrize(
    ("entry", "times", "named"),
    [(b'"a":"b",', 2 * limits.MODEL_TENSORS, "too many"), (b" " * MIB, 321, "larger than")],
    ids=["entries", "bytes"],
)
def test_an_endless_shard_index_is_refused(entry, times, named):
    index = Path("model.safetensors.index.json")
    index.write_bytes(b'{"weight_map":{' + entry * times + b'"a":"b"}}')
    code, errors = capped("check", index)
    assert (code, named in errors) == (2, True)


def test_a_deep_shard_index_is_refused():
    index = Path("model.safetensors.index.json")
    index.write_text('{"a":' * (limits.JSON_DEPTH + 1) + "0" + "}" * (limits.JSON_DEPTH + 1))
    code, errors = capped("check", index)
    assert (code, "levels deep" in errors) == (2, True)


def test_a_file_at_the_dimension_limit_converts():
    save(torch.ones([1] * limits.DIMENSIONS).double(), SOURCE)
    assert capped("convert", SOURCE, "--best-effort") == (0, "")
    assert load("in.mps.pt").shape == (1,) * limits.DIMENSIONS


def test_a_large_checkpoint_held_as_bytes_converts_within_the_caps():
    long_embedded()
    assert capped("convert", SOURCE) == (0, "")
