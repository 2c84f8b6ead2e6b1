"""Devices that a model remembers. Each model is loaded by the printed line, and rehearsed."""

import enum
import io
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from support import (
    codes,
    jit,
    load,
    plain_pickle,
    printed_code,
    refused,
    result_of,
    save,
    write_model,
)
from torch import nn

import ckptconv

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")


class Net(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        vars(self).update(attributes)


class Remembers(Net):
    def forward(self, x):
        return self.layer(x) + torch.ones(3, device=self.device)


class Exports(Net):
    def forward(self, x):
        return self.layer(x).detach().to(self.out_device).numpy()


class Scales(Net):
    def forward(self, x):
        return self.layer(x) * torch.as_tensor(self.scale).to(x.device if self.moves else None)


class Traced(Net):
    def forward(self, x):
        return self.layer(x) + torch.ones(3, device=x.device) + torch.arange(3).to(x.device)


class Backend(enum.Enum):
    cuda = "cuda"


def faults(get_model):
    with ckptconv.rehearse() as rehearsal:
        get_model()(torch.ones(3).to("mps"))
    return [finding.code for finding in rehearsal.findings]


def faults_by_printed_line(source, part=lambda loaded: loaded):
    code = printed_code(source)
    return faults(lambda: part(result_of(code)))


@pytest.mark.parametrize("write", [save, plain_pickle])
@pytest.mark.parametrize("device", [CUDA, "cuda:1", "mps", CPU, "cpu"], ids=repr)
def test_a_remembered_device_follows_the_weights(device, write):
    source = write(Remembers(device=device), "in.pkl")
    assert faults_by_printed_line(source) == []
    assert faults(lambda: ckptconv.load(source, "mps", weights_only=False)) == []
    assert ckptconv.load("in.mps.pkl", "cpu", weights_only=False)(torch.ones(3)).shape == (3,)


@pytest.mark.parametrize("write", [save, plain_pickle])
@pytest.mark.parametrize("cpu", [CPU, "cpu"], ids=repr)
@pytest.mark.parametrize("gpu_in", ["tags", "a value"])
def test_beside_a_gpu_the_cpu_was_meant(gpu_in, cpu, write):
    model = Exports(out_device=cpu, device=CUDA if gpu_in == "a value" else None)
    source = write(model, "in.pkl", device="cuda:0" if gpu_in == "tags" else "cpu")
    assert faults_by_printed_line(source) == []
    for path in (source, "in.mps.pkl", ckptconv.convert("in.mps.pkl", "again.pt").output):
        assert faults(lambda path=path: ckptconv.load(path, "mps", weights_only=False)) == []


def test_only_names_that_mean_a_device_are_rewritten():
    moved = {"device": "cuda", "gpuDevice": "cuda:1", "map_location": "cuda", "devices": ["cuda:0"]}
    moved |= {"hf_device_map": {"layers.0": "cuda:0"}, "classifier_device": "cuda:0"}
    kept = {"labels": ["cuda"], "trained_on": "cuda:0", "supported_devices": ["cuda"], "cuda": 1}
    result = load(ckptconv.convert(save(Namespace(**moved, **kept), "in.pt")).output)
    assert "cuda" not in str([getattr(result, name) for name in moved])
    assert {name: getattr(result, name) for name in kept} == kept


def test_a_file_from_a_mac_is_ready_for_mps_alone():
    source = save(Remembers(device=torch.device("mps", 0)), "in.pt", "mps")
    assert ckptconv.check(source).ready and not ckptconv.check(source, target="cpu").ready


def test_a_plain_attribute_beside_a_random_state():
    model = Scales(scale=torch.rand(3), moves=False)
    source = save({"model": model, "rng": torch.get_rng_state()}, "in.pt")

    def resume(checkpoint):
        torch.set_rng_state(checkpoint["rng"])
        return checkpoint["model"]

    assert faults_by_printed_line(source, resume) == []


def test_a_model_that_is_held_as_bytes():
    torch.save(nn.Linear(3, 3), held := io.BytesIO())
    source = save({"model": held.getvalue()}, "in.pt")
    assert faults_by_printed_line(source, lambda c: load(io.BytesIO(c["model"]))) == []


def test_a_trace_that_fixed_the_cpu():
    jit.trace(Traced(), torch.ones(3)).save("in.pt")
    assert faults_by_printed_line("in.pt") == []
    with ckptconv.rehearse():
        code = result_of(printed_code("in.pt")).code
    assert code.count('device("mps:0")') >= 2 and '"cpu"' not in code


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_graph_module_that_fixed_its_device(device):
    class Moves(Net):
        def forward(self, x):
            return self.layer(x.to(device))

    assert faults_by_printed_line(save(torch.fx.symbolic_trace(Moves()), "in.pt")) == []


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_modules_own_numpy_array_is_cast(protocol):
    scale, other = np.asfortranarray(np.random.default_rng(0).random((2, 3))), np.ones(2)
    value = {"model": Scales(scale=scale, moves=True), "history": other}
    source = save(value, "in.pt", pickle_protocol=protocol)
    assert faults_by_printed_line(source, lambda checkpoint: checkpoint["model"]) == []
    result = load("in.mps.pt")
    assert np.array_equal(result["model"].scale, scale.astype("float32"))
    assert result["history"].dtype == np.float64 and result["model"].scale.flags.writeable
    assert codes(refused(save(Net(eps=np.array([1e-99])), "tiny.pt"))) == ["underflow"]


@pytest.mark.parametrize(
    ("attributes", "code"),
    [({"device": Backend.cuda}, "enum-value"), ({"make": torch.cuda.FloatTensor}, "fixed-device")],
)
def test_what_a_module_remembers_and_cannot_be_moved_blocks(attributes, code):
    assert codes(refused(save(Net(**attributes), "in.pt"))) == [code]
    assert ckptconv.convert(save(attributes, "data.pt")).ready


def test_arrays_in_a_modules_lists_and_dicts_are_cast():
    source = save(Net(stats={"mean": [np.ones(2)]}, args=Namespace(grid=np.ones(2))), "in.pt")
    result = load(ckptconv.convert(source).output)
    assert (result.stats["mean"][0].dtype, result.args.grid.dtype) == (np.float32, np.float64)


@pytest.mark.parametrize("packed", [False, True])
def test_a_model_that_remembers_the_cpu_among_other_files(packed):
    others = {"README.md": b""} if packed else {"config.json": {}, "optimizer.pt": {}}
    source = write_model("model", others)
    save(Remembers(device=CPU), source / "net.pt")
    assert (
        faults_by_printed_line(shutil.make_archive("m", "zip", source) if packed else source) == []
    )
