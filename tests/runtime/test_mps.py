"""The faults and their fixes on a real Apple GPU. Everywhere else these are skipped."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_bits, load, save
from torch import nn

import ckptconv

pytestmark = pytest.mark.mps


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.mix = torch.rand(2, 2)

    def forward(self, x):
        return nn.functional.linear(self.linear(x), self.mix)


def test_float64_loads_after_conversion():
    weight = torch.rand(3, dtype=torch.float64)
    source = save({"w": weight}, "in.pt", device="cuda:0")
    with pytest.raises((TypeError, RuntimeError), match="float64"):
        load(source, map_location="mps")
    result = load(ckptconv.convert(source, verify=True).output, map_location="mps")["w"]
    assert result.device.type == "mps"
    assert_bits(result.cpu(), weight.float())


def test_safetensors_and_float8():
    weight = torch.rand(3).to(torch.float8_e5m2)
    ckptconv.convert(save({"w": weight}, "in.pt"), "out.safetensors", verify=True)
    assert_bits(load_file("out.safetensors", device="mps")["w"].cpu(), weight.half())


def test_register_buffers():
    model, x = Scaled(), torch.rand(1, 2)
    source = save(model, "in.pt")
    with pytest.raises(RuntimeError, match=r"(?i)mps"):
        load(source).to("mps")(x.to("mps"))
    result = load(ckptconv.convert(source, register_buffers=True).output).to("mps")
    torch.testing.assert_close(result(x.to("mps")).cpu(), model(x))


@pytest.mark.parametrize("device", ["mps", "auto"])
def test_load(device):
    model, x = Scaled().double(), torch.rand(1, 2)
    value = {"model": model, "tied": model.linear.weight, "rng": torch.get_rng_state()}
    result = ckptconv.load(save(value, "in.pt", device="cuda:0"), device, weights_only=False)
    assert result["tied"] is result["model"].linear.weight
    assert_bits(result["rng"], value["rng"])
    torch.testing.assert_close(result["model"](x.to("mps")).cpu(), model.float()(x))


def test_map_location_breaks_rng_states():
    source = save({"rng": torch.get_rng_state()}, "in.pt")
    with pytest.raises((TypeError, RuntimeError)):
        torch.set_rng_state(load(source, map_location="mps")["rng"])
    assert ckptconv.load(source, "mps")["rng"].device.type == "cpu"
