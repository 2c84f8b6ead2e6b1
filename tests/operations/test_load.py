"""ckptconv.load. The meta device stands in for a GPU."""

import argparse
import os
import sys
import tempfile
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from support import (
    SAMPLES,
    Reduces,
    assert_bits,
    assert_converted,
    codes,
    files_in,
    jit,
    load,
    plain_pickle,
    save,
)
from torch import nn

import ckptconv

WRITERS = {
    "zip": lambda value: save(value, "in.pt", device="cuda:0"),
    "legacy": lambda value: save(value, "in.pt", device="cuda:0", legacy=True),
    "pickle": lambda value: plain_pickle(value, "in.pt", protocol=2, device="cuda:0"),
    "pickle 4": lambda value: plain_pickle(value, "in.pt", protocol=4, device="cuda:0"),
    "safetensors": lambda value: save_file(value, "in.pt"),
}


def failure(*arguments, **options):
    with pytest.raises(ckptconv.CheckpointError) as caught:
        ckptconv.load(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("kind", WRITERS)
def test_every_kind_of_file(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    value = {"a": torch.rand(2, 3, dtype=torch.float64), "b": torch.rand(2).half()}
    WRITERS[kind](value)
    assert_converted(ckptconv.load("in.pt", "cpu", target="mps"), value)
    assert_converted(ckptconv.load("in.pt", "cpu"), value, casts={})
    assert all(t.is_meta for t in ckptconv.load("in.pt", torch.device("meta")).values())
    assert files_in(".") == ["in.pt"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript():
    model, x = nn.Linear(2, 2).double(), torch.rand(2)
    jit.save(jit.trace(model, x.double()), "in.pt")
    assert failure("in.pt", "cpu").code == "needs-code"
    result = ckptconv.load("in.pt", "cpu", target="mps", weights_only=False)
    assert_bits(result(x), model.float()(x))
    assert_converted(
        ckptconv.load("in.pt", "cpu", target="mps", state_dict=True), {**model.state_dict()}
    )


def test_every_tensor_goes_to_the_device_except_rng_states():
    model = nn.Linear(2, 2).double()
    model.plain, model.grid = torch.ones(1).double(), [torch.ones(1)]
    model.device = torch.device("cuda")
    model.register_buffer("mask", torch.ones(16).byte())
    value = {"generator": model, "rng": torch.get_rng_state(), "g": torch.Generator()}
    source = save(value, "in.pt", device="cuda:0")
    with pytest.raises((TypeError, RuntimeError)):
        torch.set_rng_state(load(save({"rng": value["rng"]}, "rng.pt"), map_location="meta")["rng"])

    result = ckptconv.load(source, "meta", target="mps", weights_only=False)
    model = result["generator"]
    assert all(t.is_meta for t in (model.weight, model.plain, model.grid[0], model.mask))
    assert (model.weight.dtype, model.plain.dtype) == (torch.float32, torch.float32)
    assert model.device == torch.device("meta")
    assert_bits(result["rng"], value["rng"])
    assert_bits(result["g"].get_state(), value["g"].get_state())


def test_ties_and_views_are_kept():
    base = torch.rand(4, 4, dtype=torch.float64)
    weight = nn.Parameter(base)
    value = {"a": weight, "b": weight, "view": base[1:, 2], "sparse": base.to_sparse()}
    assert_converted(ckptconv.load(save(value, "in.pt"), "cpu", target="mps"), value)


def test_weights_only_is_the_default():
    source = save({"w": torch.ones(1), "x": Reduces(os.mkdir, ("ran",))}, "in.pt")
    error = failure(source, "cpu")
    assert error.code == "needs-code"
    assert "mkdir" in error.message
    assert list(ckptconv.load(source, "cpu", state_dict=True)) == ["w"]
    assert not os.path.exists("ran")
    ckptconv.load(source, "cpu", weights_only=False)
    assert os.path.exists("ran")


def test_a_newer_protocol_needs_permission():
    source = save({"n": b"1"}, "in.pt", pickle_protocol=4)
    assert failure(source, "cpu").code == "needs-code"
    assert ckptconv.load(source, "cpu", weights_only=False) == {"n": b"1"}


def test_names_allowed_through_torch():
    source = save(argparse.Namespace(n=1), "in.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert ckptconv.load(source, "cpu").n == 1


def test_missing_code():
    with mock.patch.dict(sys.modules, {"models": None}):
        error = failure(SAMPLES / "yolo_style.pt", "cpu", weights_only=False)
    assert error.code == "missing-code"
    assert "models" in error.message


@pytest.mark.parametrize(
    ("mps", "cuda", "device", "target"),
    [(True, True, "mps", "mps"), (False, True, "cuda", "cpu"), (False, False, "cpu", "cpu")],
)
def test_auto_and_the_casts_follow_the_device(mps, cuda, device, target):
    with (
        mock.patch("torch.backends.mps.is_available", return_value=mps),
        mock.patch("torch.backends.mps.is_built", return_value=mps),
        mock.patch("torch.cuda.is_available", return_value=cuda),
        mock.patch("torch.empty"),
        mock.patch("ckptconv._operations.load.load") as inner,
    ):
        ckptconv.load("in.pt")
    _, chosen, options, weights_only = inner.call_args.args
    assert (chosen.type, options.target, weights_only) == (device, target, True)


@pytest.mark.parametrize("device", ["mps", "cuda", "xpu"])
def test_an_unavailable_device(device):
    if getattr(torch, device).is_available():
        pytest.skip("this machine has one")
    error = failure(save({}, "in.pt"), device)
    assert error.code == "device-unavailable"
    assert f'"{device}"' in error.message


def test_a_name_that_is_no_device():
    assert failure(save({}, "in.pt"), "gpu").code == "bad-option"


def test_overflow():
    source = save({"w": torch.tensor([1e300], dtype=torch.float64)}, "in.pt")
    assert codes(failure(source, "cpu", target="mps").report) == ["overflow"]
    with pytest.warns(UserWarning, match="w: 1 value will not fit"):
        result = ckptconv.load(source, "cpu", target="mps", on_overflow="clamp")
    assert result["w"].item() == torch.finfo(torch.float32).max


def test_a_choice_of_weights_is_not_silent():
    source = save({"model": nn.Linear(1, 1), "ema": nn.Linear(1, 1)}, "in.pt")
    with pytest.warns(UserWarning, match="the ones in ema were taken"):
        ckptconv.load(source, "cpu", state_dict=True)
