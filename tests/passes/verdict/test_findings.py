"""What convert reports and does not fix."""

import argparse
import collections
import copy
import os
import pathlib
import pickle
import re

import numpy as np
import pytest
import torch
from support import SAMPLES, Reduces, assert_bits, codes, files_in, load, refused, run, save
from torch import nn
from torch._weights_only_unpickler import _get_allowed_globals

import ckptconv
from ckptconv._checkpoint.imports import SAFE, are_allowed


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.register_buffer("unsaved", torch.ones(2), persistent=False)
        self.gain = torch.rand(2)

    def forward(self, x):
        return self.linear(x) * self.gain


class Detect(nn.Module):
    stride = None  # as in YOLO's heads


def found(report):
    return [(f.code, f.severity, f.path) for f in report.findings]


def check(value, **options):
    return ckptconv.check(save(value, "in.pt"), **options)


BLOCKED = {
    "per-tensor": lambda: torch.quantize_per_tensor(torch.rand(2), 0.1, 0, torch.qint8),
    "per-channel": lambda: torch.quantize_per_channel(
        torch.rand(2, 2), torch.tensor([0.1, 0.3]).double(), torch.zeros(2).long(), 0, torch.quint8
    ),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "csc": lambda: torch.eye(2).to_sparse_csc(),
    "bsr": lambda: torch.eye(2).to_sparse_bsr((1, 1)),
    "bsc": lambda: torch.eye(2).to_sparse_bsc((1, 1)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", BLOCKED)
def test_blockers(kind):
    tensor = BLOCKED[kind]()
    source = save({"bad": tensor, "good": torch.ones(1)}, "in.pt")
    with pytest.raises(ckptconv.NotReady) as caught:
        ckptconv.convert(source)
    code = "quantized" if tensor.is_quantized else "compressed-sparse"
    assert found(caught.value.report) == [(code, "blocker", "bad")]
    assert files_in(".") == ["in.pt"]
    assert not ckptconv.check(source).convertible
    assert ckptconv.check(source, target="cpu").ready
    assert list(load(ckptconv.convert(source, drop="bad").output)) == ["good"]


def test_packed_dtypes_are_blockers():
    report = check({"w": torch.ones(2).byte().view(torch.float4_e2m1fn_x2)})
    assert found(report) == [("unsupported-dtype", "blocker", "w")]


def test_a_generator_on_another_device_is_a_blocker():
    state = (1, 0, torch.zeros(16).byte())
    value = {"g": Reduces(torch.Generator, (torch.device("cuda"),), state), "c": torch.Generator()}
    assert [f for f in found(check(value)) if f[1] == "blocker"] == [
        ("device-generator", "blocker", "g")
    ]
    result = load(ckptconv.convert("in.pt", drop="g").output)
    assert_bits(result["c"].get_state(), value["c"].get_state())


@pytest.mark.parametrize(
    "tensor",
    [
        *(torch.ones(2, dtype=d) for d in (torch.bfloat16, torch.complex64)),
        *(torch.ones(2, dtype=d) for d in (torch.uint16, torch.uint32, torch.uint64)),
        torch.eye(2).to_sparse(),
    ],
)
def test_minimum_versions(tensor):
    report = check({"w": tensor})
    assert report.ready
    assert found(report) == [("minimum-version", "note", "w")]
    assert re.search(r"torch 2\.\d+ and macOS 14", report.findings[0].message)
    assert check({"w": tensor}, target="cpu").findings == []


def test_notes_describe_the_output():
    source = save({"b": torch.ones(1).bfloat16(), "c": torch.ones(1).cdouble()}, "in.pt")
    assert found(ckptconv.convert(source, dtype="float32")) == [("minimum-version", "note", "c")]


@pytest.mark.parametrize("wrapped", [False, True])
def test_register_buffers(wrapped):
    model = Scaled()
    source = save(nn.DataParallel(model) if wrapped else model, "in.pt")
    path = "module.gain" if wrapped else "gain"
    assert copy.deepcopy(model).to("meta").gain.device.type == "cpu"
    report = ckptconv.convert(source, strip_prefix=wrapped)
    assert found(report) == [("unregistered-tensor", "note", path)]
    assert "Placeholder storage" in report.findings[0].message

    report = ckptconv.convert(source, strip_prefix=wrapped, register_buffers=True)
    result, x = load(report.output), torch.rand(2)
    assert [c.path for c in report.changes if c.kind == "buffer"] == [path]
    assert codes(report) == ["buffer-may-be-hidden"]
    assert list(result.state_dict()) == list(model.state_dict())
    assert_bits(result(x), model(x))
    assert result.to("meta").gain.is_meta


def test_register_buffers_on_a_module_from_before_unsaved_buffers():
    model = nn.Linear(1, 1)
    model.gain = torch.ones(1)
    model._buffers = collections.OrderedDict()
    del model._non_persistent_buffers_set
    result = load(ckptconv.convert(save(model, "in.pt"), register_buffers=True).output)
    assert list(result.state_dict()) == ["weight", "bias"]
    assert result.to("meta").gain.is_meta


def test_register_buffers_leaves_what_yolos_class_would_hide(monkeypatch):
    head = Detect()
    head._buffers["stride"] = torch.ones(1)
    assert head.stride is None
    head = Detect()
    head.stride, head.grid = torch.tensor([8.0]), torch.ones(1)
    monkeypatch.setattr("ckptconv._passes.portable.buffers._YOLO_MODULES", (f"{__name__}.",))
    report = ckptconv.convert(save(head, "in.pt"), register_buffers=True)
    assert_bits(load(report.output).stride, head.stride)
    assert [c.path for c in report.changes] == ["grid"]
    assert ("unregistered-tensor", "note", "stride") in found(report)


def test_register_buffers_keeps_shallow_copies_apart():
    a = Scaled()
    b = copy.copy(a)
    b.gain = torch.zeros(2)
    result = load(ckptconv.convert(save([a, b], "in.pt"), register_buffers=True).output)
    assert_bits(result[0].gain, a.gain)
    assert_bits(result[1].gain, b.gain)


@pytest.mark.parametrize("holder", [list, dict, collections.OrderedDict])
def test_tensors_in_a_modules_containers(holder):
    model = nn.Identity()
    model.grid = [torch.ones(1)] if holder is list else holder({0: torch.ones(1)})
    assert found(check(model)) == [("unregistered-tensor", "note", "grid")]
    assert model.to("meta").grid[0].device.type == "cpu"


def test_ordinary_modules_have_no_findings():
    assert check(nn.Sequential(nn.LSTM(2, 2), nn.BatchNorm1d(2))).findings == []


def test_numpy_float64():
    value = {"mean": np.ones(2), "single": np.ones(2, "f4"), "ids": np.arange(2)}
    report = ckptconv.convert(save(value, "in.pt"))
    assert found(report) == [("numpy-float64", "note", "mean")]
    assert torch.from_numpy(load(report.output)["mean"]).dtype == torch.float64


def test_rng_states():
    state, small = torch.get_rng_state(), lambda: torch.zeros(16).byte()
    with pytest.raises((TypeError, RuntimeError)):
        torch.set_rng_state(state.to("meta"))
    value = {"cpu": state, "cuda": [small()], "rng_states": {"a": small()[:9]}}
    others = {"generator.mask": small(), "random_projection": small()[:9], "labels": small()}
    report = check(value | others)
    assert found(report) == [("rng-state", "note", p) for p in ("cpu", "cuda.0", "rng_states.a")]


@pytest.mark.parametrize("key", ["module.w", "_orig_mod.w", "net._orig_mod.w"])
def test_prefixes(key):
    report = check({"state_dict": {key: torch.ones(1)}})
    assert found(report) == [("wrapper-prefix", "note", "state_dict")]
    assert ckptconv.convert("in.pt", strip_prefix=True).findings == []


def test_large_whole_numbers():
    ids = torch.tensor([2**24, 2**24 + 1, 2**24 + 2], dtype=torch.float64)
    assert int((ids.float().double() != ids).sum()) == 1
    value = {
        "ids": ids,
        "exact": torch.tensor([2.0**40]).double(),
        "w": torch.rand(9, dtype=torch.float64),
    }
    report = refused(save(value, "in.pt"))
    assert found(report) == [("large-integers", "blocker", "ids")]
    assert report.findings[0].message.startswith("1 value ")


def test_the_safe_names_are_torchs():
    assert set(_get_allowed_globals()) == {name for name in SAFE if are_allowed({name})}


def loads_by_default(path):
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


VALUES = {
    "state dict": nn.BatchNorm1d(1).state_dict(),
    "module": nn.Linear(1, 1),
    "parameter": nn.Parameter(torch.ones(1)),
    "buffer": nn.Buffer(torch.ones(1)),
    "sparse": torch.eye(2).double().to_sparse(),
    "meta": torch.ones(1, device="meta").double(),
    "float8": torch.ones(1).to(torch.float8_e5m2),
    "storage": torch.ones(1).untyped_storage(),
    "plain": [1.5, None, True, 2**70, "é", b"x", bytearray(b"x"), 1j, {1}, torch.Size([1])],
    "huge integer": 1 << 3000,
    "empty bytes": b"",
    "frozenset": frozenset({1}),
    "counter": collections.Counter("ab"),
    "defaultdict": collections.defaultdict(list),
    "torch values": [torch.device("cuda"), torch.float64, torch.cuda.FloatTensor],
    "generator": torch.Generator(),
    "numpy": np.float64(1),
    "path": pathlib.PurePosixPath("a"),
    "namespace": argparse.Namespace(),
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("kind", VALUES)
def test_weights_only_and_imports_agree_with_torch(kind, protocol):
    source = save({"value": VALUES[kind]}, "in.pt", pickle_protocol=protocol)
    assert ckptconv.check(source).weights_only == loads_by_default(source)
    report = ckptconv.convert(source)
    assert report.weights_only == loads_by_default(report.output)
    assert report.weights_only or not loads_by_default(source)
    if protocol == 2 and kind != "huge integer":
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(report.output)
        assert report.imports == sorted(unsafe)


def test_imports_are_those_of_the_output():
    source = SAMPLES / "yolo_style.pt"
    assert "models.yolo.Model" in ckptconv.check(source).imports
    with pytest.raises(ModuleNotFoundError, match="No module named 'models'"):
        load(source, map_location="cpu")
    report = ckptconv.convert(source, "out.pt", state_dict=True)
    assert (report.imports, report.weights_only, loads_by_default("out.pt")) == ([], True, True)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    ("function", "argument"), [(os.system, "mkdir ran"), (eval, "open('ran', 'w').close()")]
)
def test_dangerous_names(function, argument, protocol):
    value = {"w": torch.ones(1), "x": Reduces(function, (argument,))}
    source = save(value, "in.pt", pickle_protocol=protocol)
    [blocker] = refused(source).findings
    assert blocker.code == "dangerous-import" and function.__name__ in blocker.message
    assert "--state-dict" in blocker.help
    for options in ({"state_dict": True}, {"format": "safetensors"}, {"drop": "x"}):
        report = ckptconv.convert(source, verify=True, **options)
        assert codes(report, "warning") == ["dangerous-import"] and report.imports == []
    assert not os.path.exists("ran")
    load(source)
    assert os.path.exists("ran")


def test_nothing_to_fix_points_at_the_code():
    result = run("convert", save({"w": torch.ones(1)}, "in.pt"))
    text = " ".join(result.stdout.split())
    assert result.returncode == 0
    assert re.search(r"Nothing .*needed fixing.* code .*inputs", text)


def test_a_call_cannot_hide_where_no_path_leads():
    hidden = Reduces(os.mkdir, ("ran",))
    meta = Reduces(
        torch._utils._rebuild_meta_tensor_no_storage, (torch.float32, (1,), hidden, False)
    )
    source = save({"w": torch.ones(1), "x": meta, "other": 1}, "in.pt")
    assert codes(refused(source, drop="other"), "blocker") == ["dangerous-import"]


def test_names_that_run_nothing_do_not_block():
    dill = pytest.importorskip("dill")
    value = {
        "w": torch.ones(1),
        "size": os.terminal_size((1, 2)),
        "schedule": lambda step: step / 2,
    }
    report = ckptconv.convert(save(value, "in.pt", pickle_module=dill))
    assert report.ready and load(report.output)["schedule"](3) == 1.5
