"""What convert fixes by default: each fault is shown in the source, and gone from the output."""

import argparse
import enum
import io
import pathlib
import pickle
import pickletools
import sys
from unittest import mock

import dill
import numpy as np
import pytest
import torch
from support import Reduces, assert_bits, codes, load, members, pickle_zip, save

import ckptconv

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="the fault needs no CUDA")


def converted(value, **options):
    report = ckptconv.convert(save(value, "in.pt"), **options)
    return load(report.output), report


def changes(report):
    return [(c.kind, c.path, c.from_, c.to) for c in report.changes]


def globals_in(path):
    steps = pickletools.genops(members(path)["data.pkl"])
    return {argument.replace(" ", ".") for op, argument, _ in steps if op.name == "GLOBAL"}


def load_by_the_mps_rule(path):
    """torch's MPS allocator refuses 64-bit floats, and loading allocates for every tensor."""
    rebuild = torch._utils._rebuild_tensor

    def refusing(storage, *geometry):
        if storage.dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return rebuild(storage, *geometry)

    with mock.patch("torch._utils._rebuild_tensor", refusing):
        return load(path)


@pytest.mark.parametrize(
    "wide", [torch.ones(2).double(), torch.ones(0).double(), torch.tensor(1j).cdouble()]
)
def test_one_wide_tensor_anywhere_stops_the_load(wide):
    source = save({"w": torch.ones(2), "extra": [argparse.Namespace(t=wide)]}, "in.pt")
    with pytest.raises(TypeError, match="float64"):
        load_by_the_mps_rule(source)
    found = load_by_the_mps_rule(ckptconv.convert(source).output)["extra"][0].t
    assert_bits(found, wide.to(torch.complex64 if wide.is_complex() else torch.float32))


@without_cuda
@pytest.mark.parametrize("target", ["mps", "cpu"])
def test_device_tags(target):
    source = save({"w": torch.ones(2)}, "in.pt", device="cuda:1")
    with pytest.raises(RuntimeError, match="Attempting to deserialize object on a CUDA device"):
        load(source)
    report = ckptconv.convert(source, target=target)
    assert_bits(load(report.output)["w"], torch.ones(2))
    assert changes(report) == [("device", "w", "cuda:1", "cpu")]


@without_cuda
def test_device_objects_which_map_location_misses():
    device = torch.device("cuda", 0)
    value = {"args": argparse.Namespace(device=device), "all": (device, torch.device("cuda"))}
    result, report = converted(value)
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        torch.ones(1).to(load("in.pt", map_location="cpu")["args"].device)
    assert result["all"] == (torch.device("mps"),) * 2
    assert result["args"].device is result["all"][0]
    assert changes(report) == [
        ("device", "args.device", "cuda:0", "mps"),
        ("device", "all.0", "cuda:0", "mps"),
        ("device", "all.1", "cuda", "mps"),
    ]


class Setting(enum.Enum):
    DOUBLE = torch.float64
    GPU = torch.device("cuda")
    BOTH = (torch.float64, "cuda")


@pytest.mark.parametrize("member", Setting)
def test_an_enums_value_stays_so_that_it_loads(member):
    by_value = Reduces(Setting, (member.value,))  # some versions of Python pickle the name
    result, report = converted({"member": by_value, "dtype": torch.float64})
    assert result == {"member": member, "dtype": torch.float32}
    assert codes(report)[0] == "enum-value"
    assert ckptconv.check(report.output).ready


def test_a_device_as_the_root():
    assert converted(torch.device("cuda"))[0] == torch.device("mps")


def test_cpu_and_meta_devices_stay():
    value = [torch.device("cpu"), torch.device("meta")]
    result, report = converted(value)
    assert (result, report.changes) == (value, [])


def test_keys_and_set_members_stay():
    a, b = torch.device("cuda", 0), torch.device("cuda", 1)
    value = {
        "by_device": {a: 1, b: 2, torch.device("cpu"): 3},
        "by_dtype": {torch.float64: 1, torch.float32: 2},
        "by_pair": {(a, torch.float64): 1, (b, torch.float32): 2},
        "sets": [{a, b}, frozenset({torch.float64, torch.float32})],
    }
    result, _ = converted({**value, "value": a})
    assert result == {**value, "value": torch.device("mps")}


@without_cuda
@pytest.mark.parametrize(
    ("target", "expected"), [("mps", torch.FloatTensor), ("cpu", torch.DoubleTensor)]
)
def test_cuda_tensor_types(target, expected):
    result, report = converted({"cls": torch.cuda.DoubleTensor}, target=target)
    with pytest.raises((TypeError, RuntimeError)):
        load("in.pt")["cls"](2)
    assert result["cls"] is expected
    assert result["cls"](2).device.type == "cpu"
    assert changes(report) == [
        ("type", "cls", "torch.cuda.DoubleTensor", f"torch.{expected.__name__}")
    ]


def test_cuda_storage_types():
    source = pickle_zip("in.pt", b"\x80\x02]ctorch.cuda\nHalfStorage\na.")
    assert globals_in(source) == {"torch.cuda.HalfStorage"}
    assert globals_in(ckptconv.convert(source).output) == {"torch.HalfStorage"}


def test_dtype_objects_would_cast_back():
    value = {"w": torch.ones(1), "as": [torch.float64, torch.complex128, torch.float16]}
    result, report = converted(value)
    assert result["w"].to(load("in.pt")["as"][0]).dtype == torch.float64
    assert result["as"] == [torch.float32, torch.complex64, torch.float16]
    assert [c.kind for c in report.changes] == ["type", "type"]
    assert converted(value, target="cpu")[0]["as"] == value["as"]


@pytest.mark.parametrize("text", ["cuda", "cuda:0", "torch.cuda.FloatTensor"])
def test_device_strings_are_reported_and_left(text):
    value = {"trained_on": text, "name": "barracuda", "cuda": True}
    result, report = converted(value)
    assert (result, report.changes) == (value, [])
    assert [(f.code, f.path) for f in report.findings] == [("device-string", "trained_on")]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows can build one")
@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
def test_windows_paths(module):
    parts = pickle.dumps(("C:\\", "runs\\exp"), 2)[2:-1]
    source = pickle_zip("in.pt", b"\x80\x02c" + module + b"\nWindowsPath\n" + parts + b"R.")
    with pytest.raises((NotImplementedError, ModuleNotFoundError)):
        load(source)
    report = ckptconv.convert(source)
    assert load(report.output) == pathlib.Path("C:/runs/exp")
    assert [(c.kind, c.to) for c in report.changes] == [("class", "pathlib.Path")]


def test_paths_from_python_3_13():
    source = pickle_zip("in.pt", b"\x80\x02cpathlib._local\nPurePosixPath\nX\x03\0\0\0a/b\x85R.")
    with mock.patch.dict(sys.modules, {"pathlib._local": None}):
        with pytest.raises(ModuleNotFoundError):
            load(source)
        assert load(ckptconv.convert(source).output) == pathlib.PurePosixPath("a/b")


def test_dills_built_in_types():
    made = Reduces(Reduces(dill._dill._load_type, ("set",)), ([1, 2],))
    with mock.patch.object(Reduces, "__call__", create=True):  # as pickle asks of what it calls
        source = save({"type": int, "made": made}, "in.pt", pickle_module=dill)
    with mock.patch.dict(sys.modules, {"dill": None, "dill._dill": None}):
        with pytest.raises(ModuleNotFoundError):
            load(source)
        report = ckptconv.convert(source)
        assert load(report.output) == {"type": int, "made": {1, 2}}
    assert [(c.kind, c.path) for c in report.changes] == [("class", "type"), ("class", "made")]


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_numpys_spelling_is_kept(core):
    data = pickle.dumps([np.ones(2), np.float32(1)], 2).replace(b"numpy._core", b"numpy.core")
    source = pickle_zip("in.pt", data.replace(b"numpy.core", core))
    assert globals_in(ckptconv.convert(source).output) == globals_in(source)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_widens_exactly(dtype):
    every = torch.arange(256).byte().view(dtype)
    result, report = converted({"w": every, "norm.scale": torch.ones(1)})
    assert result["w"].dtype == torch.float16
    assert_bits(result["w"].float(), every.float())
    assert codes(report, "warning") == ["float8-widened"]
    assert report.changes[0].max_abs_error == 0


@pytest.mark.parametrize(
    "scale",
    [
        *("a.scale_weight", "a.weight_scale", "a.weight_scale_inv", "a.input_scale", "a.scale"),
        *("a.scales", "a.weight.scale", "a.weight_scales", "scaled_fp8"),
    ],
)
def test_scaled_float8_is_a_blocker(scale):
    weight = torch.ones(2).to(torch.float8_e4m3fn)
    source = save({"a.weight": weight, scale: torch.tensor(0.5)}, "in.pt")
    with pytest.raises(ckptconv.NotReady) as caught:
        ckptconv.convert(source)
    found = [(f.code, f.severity, f.path) for f in caught.value.report.findings]
    assert found == [("scaled-float8", "blocker", "a.weight")]
    for options in ({"best_effort": True}, {"target": "cpu"}):
        assert_bits(load(ckptconv.convert(source, **options).output)["a.weight"], weight)


@pytest.mark.parametrize(
    "value",
    [
        {"e.up_proj": torch.ones(2).to(torch.float8_e5m2), "e.up_proj_scale": torch.ones(1)},
        {"weight": torch.ones(2).byte(), "weight_scale": torch.ones(1).to(torch.float8_e4m3fn)},
    ],
)
def test_float8_never_stays_in_a_ready_file(value):
    assert codes(ckptconv.check(save(value, "in.pt")), "blocker") == ["scaled-float8"]


def test_a_converted_file_needs_nothing_more():
    value = [torch.ones(1).double(), torch.device("cuda"), torch.float64, torch.cuda.FloatTensor]
    source = save(value, "in.pt", device="cuda:0")
    assert not ckptconv.check(source).ready
    assert ckptconv.check(ckptconv.convert(source).output).ready


def test_a_checkpoint_held_as_bytes_is_fixed_too():
    inner = save({"w": torch.ones(2).double()}, "inner.pt", device="cuda:0").read_bytes()
    result, _ = converted({"blob": inner})
    assert_bits(load(io.BytesIO(result["blob"]))["w"], torch.ones(2))
