"""Every container that people bring, through `inspect`, `check` and `convert`."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    MPS_CASTS,
    Reduces,
    assert_bits,
    assert_converted,
    assert_sound_zip,
    files_in,
    load,
    members,
    plain_pickle,
    run,
    save,
    write_zip,
)

import ckptconv
from ckptconv._writers import zip_records

PROTOCOLS = range(6)


def doubles(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def sample():
    weight = doubles(4, 6)
    return {
        "weights": OrderedDict(weight=weight, tied=weight, column=weight[1:, 2]),
        "others": [torch.arange(5), torch.randn(3).half(), torch.randn(2, dtype=torch.complex128)],
        "parameter": torch.nn.Parameter(doubles(2)),
        "empty": doubles(0, 3),
        "epoch": 3,
        "name": "é\n\\",
    }


def converted(source, container, output="out.pt", **options):
    """Convert a source that needs it. All three commands must agree on what it is."""
    inspection, before = ckptconv.inspect(source), ckptconv.check(source)
    assert (inspection.format, before.source_format) == (container, container)
    assert (before.ready, before.convertible) == (False, True)
    report = ckptconv.convert(source, output, **options)
    assert report.tensors == before.tensors == len(inspection.tensors)
    assert [(c.kind, c.path) for c in report.changes] == [(c.kind, c.path) for c in before.changes]
    assert ckptconv.check(report.output).ready
    return Path(report.output)


def unpickle(path):
    return pickle.loads(Path(path).read_bytes())


# Formats that only old versions of torch wrote are built by hand, and current torch must read them.


class Id:
    """Pickles as a persistent id."""

    def __init__(self, value):
        self.value = value


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return value.value if isinstance(value, Id) else None


def dumps(*values):
    buffer = io.BytesIO()
    for value in values:
        _Pickler(buffer, 2).dump(value)
    return buffer.getvalue()


def counted(tensor):
    return struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes()


def legacy_file(body, storages):
    system = {"protocol_version": 1001, "little_endian": True, "type_sizes": {}}
    head = dumps(torch.serialization.MAGIC_NUMBER, 1001, system)
    data = b"".join(map(counted, storages.values()))
    Path("old.pt").write_bytes(head + body + dumps(list(storages)) + data)
    return Path("old.pt")


def storage_id(size, view=None, key="1"):
    return Id(("storage", torch.DoubleStorage, key, "cuda:1", size, view))


def rebuilt(storage, offset, shape, stride):
    return Reduces(torch._utils._rebuild_tensor, (storage, offset, shape, stride))


def write_tar(path, named, mode="w"):
    with tarfile.open(path, mode, format=tarfile.PAX_FORMAT) as archive:
        for name, data in named.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5  # a fraction adds a pax header, as torch's had
            archive.addfile(info, io.BytesIO(data))
    return Path(path)


def tar_tensor(key, storage, cls, shape, stride, offset):
    numbers = struct.pack(f"<{2 * len(shape) + 2}q", len(shape), *shape, *stride, offset)
    return dumps((key, storage, cls)) + numbers


def test_tar_of_torch_0_1():
    data, ids = doubles(12), torch.arange(3)
    storages = dumps(2, (1, "cuda:0", torch.DoubleStorage)) + counted(data)
    storages += dumps((2, "cpu", torch.LongStorage)) + counted(ids) + dumps([(3, 1, 4, 8)])
    tensors = dumps(3) + tar_tensor(10, 1, torch.DoubleTensor, (3, 4), (1, 3), 0)
    tensors += tar_tensor(11, 2, torch.LongTensor, (3,), (1,), 0)
    tensors += tar_tensor(12, 3, torch.DoubleTensor, (2,), (2,), 1)
    cls = Id((torch.nn.ReLU, "activation.py", "class ReLU: ..."))
    body = {"weight": Id("10"), "ids": Id("11"), "view": Id("12"), "tied": Id("10"), "class": cls}
    named = {"sys_info": dumps({}), "pickle": dumps(body), "tensors": tensors, "storages": storages}
    source = write_tar("old.pth", named)

    weight = data.view(4, 3).t()
    expected = {"weight": weight, "ids": ids, "view": data[5:9:2], "tied": weight}
    assert_bits(load(source, map_location="cpu")["view"], expected["view"])
    assert ckptconv.inspect(source).devices == {"cuda:0": 2, "cpu": 1}
    assert_converted(load(converted(source, "tar")), expected | {"class": torch.nn.ReLU})


def test_tar_tensor_that_never_had_a_storage():
    tensors = dumps(1) + tar_tensor(10, None, torch.DoubleTensor, (), (), 0)
    named = {"pickle": dumps([Id("10")]), "tensors": tensors, "storages": dumps(0, [])}
    assert_converted(load(converted(write_tar("old.pth", named), "tar")), [doubles(0)])


def py2_string(data):
    return b"U" + bytes([len(data)]) + data


def python_2_file(key):
    """Its strings are bytes, its longs are small, and its OrderedDict takes a list of pairs."""
    data = doubles(3)
    identifier = py2_string(b"storage") + b"ctorch\nDoubleStorage\n" + py2_string(b"1")
    identifier += py2_string(b"cuda:0") + b"\x8a\x01\x03N"
    tensor = b"ctorch._utils\n_rebuild_tensor\n((" + identifier + b"tQ"
    tensor += b"\x8a\x00\x8a\x01\x03\x85\x8a\x01\x01\x85tR"
    pairs = b"](" + py2_string(key) + tensor + b"e"
    pairs += b"](" + py2_string(b"kinds") + b"c__builtin__\nset\n]c__builtin__\nunicode\na\x85Re"
    body = b"\x80\x02ccollections\nOrderedDict\n](" + pairs + b"e\x85R."
    return legacy_file(body, {"1": data})


@pytest.mark.parametrize("encoding", ["utf-8", "latin1"])
def test_python_2_file(encoding):
    source = python_2_file("café".encode(encoding))
    expected = load(source, map_location="cpu", encoding=encoding)
    assert list(expected) == ["café", "kinds"]
    assert_converted(load(converted(source, "legacy"), encoding=encoding), expected)


def test_python_2_names_in_safetensors():
    source = python_2_file("café".encode())
    ckptconv.convert(source, "out.safetensors")
    expected = {"café": load(source, map_location="cpu")["café"]}
    assert_converted(safetensors.torch.load_file("out.safetensors"), expected)
    with pytest.raises(ckptconv.ReadError, match="not valid Unicode"):
        ckptconv.convert(python_2_file("café".encode("latin1")), "latin1.safetensors")


def test_legacy_storage_views():
    data = doubles(10)
    body = [
        rebuilt(storage_id(10, ("2", 4, 6)), 1, (2, 2), (2, 1)),
        rebuilt(storage_id(10), 0, (10,), (1,)),
    ]
    source = legacy_file(dumps(body), {"1": data})
    expected = [data[5:9].view(2, 2), data]
    assert_bits(load(source, map_location="cpu")[0], expected[0])
    assert_converted(load(converted(source, "legacy")), expected)


def test_legacy_view_saved_as_a_storage():
    data = doubles(10)
    source = legacy_file(dumps([storage_id(10, ("2", 4, 3))]), {"1": data})
    assert load(source, map_location="cpu")[0].tolist() == data[4:7].tolist()
    assert load(converted(source, "legacy"))[0].tolist() == data[4:7].float().tolist()


def test_legacy_module_with_its_source_code():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).double().eval()
    source = save(model, "old.pt", "cuda:0", legacy=True)
    assert b"class Linear" in source.read_bytes()
    output, batch = converted(source, "legacy"), torch.randn(4, 3)
    assert b"class Linear" not in output.read_bytes()
    assert_converted(load(output, mmap=True), model)
    assert_bits(load(output)(batch), model.float()(batch))


@pytest.mark.parametrize("module", ["torch", "torch.cuda"])
def test_tensor_that_is_made_empty_and_then_filled(module):
    data = doubles(7)
    body = dumps(Reduces(torch.DoubleTensor, (), (storage_id(7), 1, (2, 3), (1, 2))))
    expected = load(legacy_file(body, {"1": data}), map_location="cpu")
    assert_bits(expected, data[1:].view(3, 2).t())
    body = body.replace(b"torch\nDoubleTensor", f"{module}\nDoubleTensor".encode())
    assert_converted(load(converted(legacy_file(body, {"1": data}), "legacy")), expected)


@pytest.mark.parametrize("cls", [torch.autograd.Variable, torch.nn.Parameter])
def test_variable_of_torch_0_3(cls):
    state = rebuilt(storage_id(4), 0, (4,), (1,)), None, None, True, False
    source = legacy_file(dumps({"weight": Reduces(cls, (), state)}), {"1": doubles(4)})
    expected = load(source, map_location="cpu")
    assert (expected["weight"].dtype, expected["weight"].requires_grad) == (torch.float64, True)
    assert_converted(load(converted(source, "legacy")), expected)
    ckptconv.convert(source, "out.safetensors")
    assert_bits(
        safetensors.torch.load_file("out.safetensors")["weight"], expected["weight"].float()
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_pickle_protocols(container, protocol):
    value = sample()
    source = save(value, "in.pt", "cuda:0", container == "legacy", pickle_protocol=protocol)
    assert_converted(load(converted(source, container, verify=True)), value)


def test_legacy_module_in_protocol_0_is_refused():
    source = save(torch.nn.Linear(2, 2), "in.pt", legacy=True, pickle_protocol=0)
    with pytest.raises(ckptconv.ReadError, match="protocol 0"):
        ckptconv.convert(source)


BYTE_ORDERED = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex128]
BYTE_ORDERED += [torch.complex64, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool]


@pytest.mark.parametrize("dtype", BYTE_ORDERED, ids=str)
def test_big_endian(dtype):
    base = (torch.randn(3, 4, dtype=torch.complex128 if dtype.is_complex else None) * 50).to(dtype)
    value = {"base": base, "view": base.t()[1:]}
    named = members(save(value, "in.pt", "cuda:0"))
    width = base.element_size() // (2 if dtype.is_complex else 1)
    named["data/0"] = np.frombuffer(named["data/0"], f"u{width}").byteswap().tobytes()
    source = write_zip("big.pt", without_layout(named) | {"byteorder": b"big"})
    assert_converted(load(source, map_location="cpu"), value, {})
    assert_converted(load(converted(source, "zip"), mmap=True), value)
    ckptconv.convert(source, "out.safetensors")
    for name, tensor in safetensors.torch.load_file("out.safetensors").items():
        assert_bits(tensor, value[name].to(MPS_CASTS.get(dtype, dtype)))


def without_layout(named):
    return {name: data for name, data in named.items() if name != ".format_version"}


def test_zero_crcs():
    value = sample()
    data = bytearray(save(value, "in.pt").read_bytes())
    with zipfile.ZipFile("in.pt") as archive:
        for info in archive.infolist():
            data = data.replace(struct.pack("<I", info.CRC), bytes(4))
    Path("in.pt").write_bytes(data)
    with zipfile.ZipFile("in.pt") as archive:
        assert {info.CRC for info in archive.infolist()} == {0}
    assert_converted(load(converted("in.pt", "zip")), load("in.pt"))
    assert_sound_zip("out.pt")


def test_deflated_members():
    value = sample() | {"large": doubles(300_000)}
    named = without_layout(members(save(value, "in.pt")))
    source = write_zip("deflated.pt", named, compression=zipfile.ZIP_DEFLATED)
    assert_converted(load(converted(source, "zip"), mmap=True), value)
    assert_sound_zip("out.pt")


def test_zip64_source(monkeypatch):
    value = sample()
    named = without_layout(members(save(value, "in.pt")))
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 16)
        source = write_zip("wide.pt", named)
    assert source.read_bytes().count(b"\xff" * 8) > 4
    assert_converted(load(converted(source, "zip")), value)


@pytest.mark.parametrize("threshold", [1, 90, 1000])
def test_zip64_output(threshold, monkeypatch):
    monkeypatch.setattr(zip_records, "ZIP64_FROM", threshold)
    value = sample()
    output = converted(save(value, "in.pt"), "zip")
    with zipfile.ZipFile(output) as archive:
        assert archive.infolist()[-1].extra[:2] == b"\x01\x00"
    assert_sound_zip(output)
    assert_converted(load(output), value)
    assert_converted(load(output, mmap=True), value)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_pickle_stays_one(protocol):
    value = sample() | {"large": doubles(40_000), "array": np.arange(3.0)}
    expected = unpickle(plain_pickle(value, "cpu.pkl", protocol))
    source = plain_pickle(value, "in.pkl", protocol, "cuda:0")
    assert set(ckptconv.inspect(source).devices) == {"cuda:0"}
    output = converted(source, "pickle", None, verify=True)
    assert output.name == "in.mps.pkl"
    assert_converted(unpickle(output), expected)


def test_plain_pickle_in_another_format():
    value = {"weight": doubles(3, 2), "ids": torch.arange(3)}
    source = plain_pickle(value, "in.pkl", device="cuda:0")
    output = converted(source, "pickle", None, format="pt")
    assert output.name == "in.mps.pt"
    assert_converted(load(output, weights_only=True, mmap=True), value)
    output = converted(source, "pickle", None, format="safetensors")
    assert output.name == "in.mps.safetensors"
    assert_converted(dict(sorted(safetensors.torch.load_file(output).items())[::-1]), value)


@pytest.mark.parametrize("protocol", [0, 2, 4])
@pytest.mark.parametrize("kind", [None, "pt"])
def test_plain_pickle_of_2017(kind, protocol):
    weight = doubles(2, 3)
    storage = Reduces(torch.DoubleStorage, (doubles(6).tolist(),))
    value = [
        Reduces(torch.DoubleTensor, (weight.tolist(),)),
        Reduces(torch.DoubleTensor, (), (storage, 1, (2, 2), (1, 2))),
        Reduces(torch.DoubleTensor, (), (storage, 0, (6,), (1,))),
        Reduces(torch.nn.Parameter, (Reduces(torch.FloatTensor, ([0.1, 0.2],)),)),
        Reduces(torch.LongTensor, ([1, -(2**40)],)),
        Reduces(torch.FloatTensor, ([],)),
    ]
    source = plain_pickle(value, "in.p", protocol)
    output = converted(source, "pickle", None, format=kind)
    assert_converted(load(output) if kind else unpickle(output), unpickle(source))


def test_several_pickles_in_one_file_are_refused():
    Path("in.pkl").write_bytes(pickle.dumps(doubles(2)) + pickle.dumps(doubles(2)))
    with pytest.raises(ckptconv.ReadError, match="More data follows"):
        ckptconv.convert("in.pkl")


ARRAYS = {
    "matrix": np.arange(6).reshape(2, 3) / 7,
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3) / 7),
    "big-endian": (np.arange(4) / 7).astype(">f8"),
    "scalar": np.array(0.1),
    "empty": np.zeros((0, 2)),
    "large": np.arange(40_000) / 7,
    "complex": np.arange(3) / 7 + 1j,
    "half": np.arange(3, dtype="f2"),
    "long": np.arange(3),
    "bool": np.array([True, False]),
}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("function", ["_rebuild_device_tensor_from_numpy", "_rebuild_xla_tensor"])
def test_device_tensors_saved_as_numpy_arrays(function, protocol):
    rebuild = torch._utils._rebuild_device_tensor_from_numpy
    expected, value = {}, {}
    for name, array in ARRAYS.items():
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
        expected[name] = tensor.requires_grad_(name == "matrix")
        value[name] = Reduces(rebuild, (array, tensor.dtype, "xla:1", tensor.requires_grad))
    half = expected["bfloat16"] = torch.randn(5).bfloat16()
    value["bfloat16"] = Reduces(rebuild, (half.float().numpy(), half.dtype, "xla:1", False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rebuild, "__qualname__", function)
        source = save(value, "in.pt", pickle_protocol=protocol)
    assert function.encode() in source.read_bytes()
    assert set(ckptconv.inspect(source).devices) == {"xla:1"}

    actual = load(converted(source, "zip", verify=True), weights_only=protocol == 2)
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert_bits(actual[name], tensor.to(MPS_CASTS.get(tensor.dtype, tensor.dtype)))
        assert actual[name].requires_grad == tensor.requires_grad


@pytest.mark.parametrize("device", ["hpu:0", "xla:0", "mtia"])
def test_device_tensors_saved_as_cpu_tensors(device):
    def on(device, data, requires_grad):
        rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
        return Reduces(rebuild, (data, data.dtype, device, requires_grad))

    weight, half = doubles(2, 3), torch.randn(4).bfloat16()
    save([on("cpu", weight, True), on("cpu", half, False)], "cpu.pt")
    source = save([on(device, weight, True), on(device, half, False)], "in.pt")
    assert ckptconv.inspect(source).devices == {device: 2}
    assert_converted(load(converted(source, "zip"), weights_only=True), load("cpu.pt"))


SAFETENSORS_DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16
float32 float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("name", SAFETENSORS_DTYPES.split())
def test_safetensors_dtypes(name):
    dtype = getattr(torch, name, None) or pytest.skip("this torch lacks the dtype")
    data = torch.randint(2 if name == "bool" else 64, (3, 16), dtype=torch.uint8).view(dtype)
    data = torch.randn(3, 2, dtype=dtype) if name == "float64" else data  # or all would vanish
    value = {"matrix": data, "odd": torch.ones(3, dtype=torch.uint8), "empty": data[:0].clone()}
    if name != "float4_e2m1fn_x2":
        value["scalar"] = data[0, 0].clone()
    safetensors.torch.save_file(value, "in.safetensors")
    blocked = name in ("float8_e8m0fnu", "float4_e2m1fn_x2")
    report = ckptconv.check("in.safetensors")
    assert report.convertible != blocked
    assert report.ready == (dtype not in MPS_CASTS and not blocked)
    inspected = {t.path: (t.dtype, t.shape) for t in ckptconv.inspect("in.safetensors").tensors}
    assert inspected["matrix"] == (name, data.shape)

    for target, casts in [("cpu", {})] + [("mps", MPS_CASTS)] * (not blocked):
        expected = {k: raw(t.to(casts.get(t.dtype, t.dtype))) for k, t in value.items()}
        ckptconv.convert("in.safetensors", f"{target}.safetensors", target=target)
        ckptconv.convert("in.safetensors", f"{target}.pt", target=target)
        ckptconv.convert(f"{target}.pt", f"{target}.back.safetensors", target=target)
        for actual in (
            safetensors.torch.load_file(f"{target}.safetensors"),
            load(f"{target}.pt", weights_only=True),
            safetensors.torch.load_file(f"{target}.back.safetensors"),
        ):
            assert {key: raw(tensor) for key, tensor in actual.items()} == expected


@pytest.mark.parametrize("metadata", [None, {"format": "np"}, {"é": "模型\n", "empty": ""}])
def test_safetensors_metadata(metadata):
    safetensors.torch.save_file({"é.模型": doubles(2)}, "in.safetensors", metadata)
    with safetensors.safe_open(converted("in.safetensors", "safetensors", None), "pt") as file:
        assert file.metadata() == {"format": "pt"} | (metadata or {})
        assert file.keys() == ["é.模型"]


def test_safetensors_dtype_that_torch_lacks():
    header = json.dumps({"a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    Path("in.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(3))
    with pytest.raises(ckptconv.ReadError, match="F6_E2M3"):
        ckptconv.convert("in.safetensors")


def unzipped(value):
    with zipfile.ZipFile(save(value, "best.pt")) as archive:
        archive.extractall()
    Path("best.pt").unlink()
    Path("best/.DS_Store").write_bytes(b"litter")
    return Path("best")


@pytest.mark.parametrize("source", ["best", "best/", "best/data.pkl"])
def test_unzipped_folder(source):
    value = sample()
    before = files_in(unzipped(value))
    output = converted(source, "zip", None)
    assert output == Path("best.mps.pt")
    assert_converted(load(output, mmap=True), value)
    assert ".DS_Store" not in members(output)
    assert files_in("best") == before


def test_unzipped_folder_is_not_ready_until_it_is_a_file():
    value = {"weight": torch.ones(2)}
    unzipped(value)
    assert run("check", "best").returncode == 1
    assert run("convert", "best", "-o", "out.pt").returncode == 0
    assert_converted(load("out.pt"), value)


def test_data_pkl_without_its_storages():
    unzipped(sample())
    Path("best/data/0").unlink()
    with pytest.raises(ckptconv.ReadError, match="data/0 is missing"):
        ckptconv.convert("best")
    with pytest.raises(ckptconv.ReadError, match="data folder beside it"):
        ckptconv.convert(Path("best/data.pkl").rename("data.pkl"))


def as_finder_zips(named):
    litter = {f"__MACOSX/{Path(n).parent}/._{Path(n).name}": b"\0\5\x16\7" for n in named}
    folders = {f"{Path(name).parent}/": b"" for name in named if "/" in name}
    return write_zip("in.zip", folders | named | litter, "", zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("top", ["best/", "", "runs/best/", "mod\u00e8le 2/"])
@pytest.mark.parametrize("pack", [as_finder_zips, lambda named: write_tar("in.tgz", named, "w:gz")])
def test_folder_packed_again(pack, top):
    value = sample()
    folder = unzipped(value)
    source = pack({top + name: (folder / name).read_bytes() for name in files_in(folder)})
    assert_converted(load(converted(source, "zip", None), mmap=True), value)


def saved_as(container, value):
    path = Path("inner")
    if container == "safetensors":
        safetensors.torch.save_file(value, path)
    elif container == "pickle":
        plain_pickle(value, path)
    else:
        save(value, path, legacy=container == "legacy")
    return path.read_bytes()


def loaded_as(container, path):
    if container == "safetensors":
        return safetensors.torch.load(path.read_bytes())
    with path.open("rb") as file:
        return pickle.load(file) if container == "pickle" else load(file)


def gzipped(data):
    Path("in.gz").write_bytes(data)
    return Path("in.gz")


NAMES = {"zip": "a.pt", "legacy": "a.pth.tar", "pickle": "data.pkl", "safetensors": "a.safetensors"}
WRAPPINGS = {
    "zip": lambda name, data: write_zip("in.zip", {name: data}, ""),
    "finder": lambda name, data: as_finder_zips({f"run/{name}": data}),
    "gzip": lambda _, data: gzipped(gzip.compress(data)),
    "gzip-in-parts": lambda _, data: gzipped(gzip.compress(data[:99]) + gzip.compress(data[99:])),
    "tar": lambda name, data: write_tar("in.tar", {f"._{name}": b"litter", name: data}),
    "tar.gz": lambda name, data: write_tar("in.tar.gz", {name: data}, "w:gz"),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("container", NAMES)
def test_checkpoint_inside_an_archive(container, wrapping):
    value = {"weight": doubles(30, 20)}
    source = WRAPPINGS[wrapping](NAMES[container], saved_as(container, value))
    output = converted(source, container, None)
    is_hidden = container == "pickle" or (container == "safetensors" and "tar" in wrapping)
    kind = "zip" if is_hidden else container  # the output is named before it is known
    assert (output.suffix == ".safetensors") == (kind == "safetensors")
    assert_converted(loaded_as(kind, output), value)


FILE_NAMES = {
    "MODEL.PT": "MODEL.mps.PT",
    "model": "model.mps.pt",
    "model.txt": "model.mps.txt",
    "model.onnx": "model.mps.onnx",
    "model.safetensors": "model.mps.pt",
    "model.zip": "model.mps.pt",
    "model.pt.gz": "model.mps.pt",
    "model.pth.tar": "model.mps.pth.tar",
    "best (1) [copy].pt": "best (1) [copy].mps.pt",
    "模型 é.pt": "模型 é.mps.pt",
    "loss=0.25": "loss=0.25.mps.pt",
    "data.pkl": "data.mps.pkl",
    "model.json": "model.mps.json",
}


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("container", NAMES)
def test_any_file_name(container, name):
    value = {"weight": doubles(3)}
    Path(name).write_bytes(saved_as(container, value))
    output = converted(name, container, None)
    if container == "safetensors":
        assert output.suffix == ".safetensors"
    else:
        is_renamed = FILE_NAMES[name].endswith(".pt") and ".pt" not in name
        suffix = ".pkl" if container == "pickle" and is_renamed else output.suffix
        assert output.name == str(Path(FILE_NAMES[name]).with_suffix(suffix))
    assert_converted(loaded_as(container, output), value)
