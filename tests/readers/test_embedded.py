"""Checkpoints that a pickle holds as bytes."""

import io
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import assert_bits, codes, load, plain_pickle, save
from torch import nn

import ckptconv

THIRDS = torch.arange(5).double() / 3


def stream(value, legacy):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


PACKINGS = {
    **{f"pickle {n}": (lambda v, n=n: pickle.dumps(v, n), pickle.loads) for n in range(6)},
    "bytearray": (lambda v: bytearray(pickle.dumps(v)), pickle.loads),
    "pre-1.6": (lambda v: stream(v, True), lambda data: load(io.BytesIO(data))),
    "zip": (lambda v: stream(v, False), lambda data: load(io.BytesIO(data))),
}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("packing", PACKINGS)
def test_casts_and_device_tags_reach_inside(packing, protocol):
    pack, unpack = PACKINGS[packing]
    large = torch.randn(2000).double() / 3
    with mock.patch("torch.serialization.location_tag", return_value="cuda:1"):
        held = pack({"small": THIRDS, "large": large, "step": 7})
    source = save({"held": held}, "in.pt", pickle_protocol=protocol)
    assert not ckptconv.check(source).ready
    report = ckptconv.convert(source, "out.pt", verify=True)
    assert {change.path.rpartition(".")[2] for change in report.changes} == {"small", "large"}
    result = load("out.pt")["held"]
    assert type(result) is type(held) and unpack(result)["step"] == 7
    assert_bits(unpack(result)["small"], THIRDS.float())
    assert_bits(unpack(result)["large"], large.float())


def test_at_any_depth_and_at_the_root():
    value = THIRDS
    for level in range(10):
        value = pickle.dumps(value if level % 2 else [value])
    result = Path(ckptconv.convert(plain_pickle(value, "in.pkl"), verify=True).output).read_bytes()
    while not torch.is_tensor(result):
        result = result[0] if isinstance(result, list) else pickle.loads(result)
    assert_bits(result, THIRDS.float())


def test_a_device_that_is_the_whole_of_the_bytes():
    ckptconv.convert(save({"device": pickle.dumps(torch.device("cuda", 1))}, "in.pt"), "out.pt")
    assert pickle.loads(load("out.pt")["device"]) == torch.device("mps")


def test_other_bytes_and_numpy_data_stay_as_they_are():
    held = {
        "text": b"(about torch).",
        "settings": pickle.dumps({"lr": 0.1}),
        "sound": pickle.dumps(torch.ones(2)),
        "array": np.frombuffer(pickle.dumps(THIRDS), "u1"),
    }
    report = ckptconv.convert(save(held, "in.pt"), "out.pt")
    assert report.changes == report.findings == []
    assert {k: bytes(v) for k, v in load("out.pt").items()} == {
        k: bytes(v) for k, v in held.items()
    }


def test_tensors_in_bytes_that_cannot_be_read_are_named():
    report = ckptconv.check(save({"two": pickle.dumps(THIRDS) * 2}, "in.pt"))
    assert [(f.code, f.path) for f in report.findings] == [("unread-bytes", "two")]


def test_weights_are_taken_from_bytes_only_in_a_skorch_net_or_if_there_are_no_others():
    model = nn.Linear(2, 2)
    held = pickle.dumps({"module_": model, "optimizer_": torch.optim.SGD(model.parameters())})
    net = {"module": nn.Linear(2, 2), "__cuda_dependent_attributes__": held}
    ckptconv.convert(save(net, "in.pt"), "in.safetensors")
    torch.testing.assert_close(load_file("in.safetensors"), dict(model.state_dict()))
    report = ckptconv.convert(save({"w": THIRDS, "held": held}, "both.pt"), "both.safetensors")
    assert list(load_file("both.safetensors")) == ["w"] and codes(report) == []
    assert "held.module_.weight" in report.omitted
