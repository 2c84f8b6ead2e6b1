"""examples/libtorch_load.cpp, built against the torch wheel, reads our outputs."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, save

import ckptconv

CPP_NAMES = {
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.bool: "Bool",
}


SAVE_AND_LOAD = """
#include <torch/serialize.h>
#include <iostream>

int main(int argc, char** argv) {
  std::vector<at::Tensor> tensors;
  if (argc == 1) {
    tensors = {at::arange(3, at::kDouble) / 4, at::arange(5)};
    torch::save(tensors, "saved.pt");
  } else {
    torch::load(tensors, argv[1]);
  }
  for (auto& t : tensors) std::cout << t.scalar_type() << ' ' << t.sum().item<double>() << ';';
}
"""


def build(source, folder):
    wheel, built = Path(torch.__file__).parent, folder / source.stem
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", abi, "-o", built]
    command += [source, f"-I{wheel}/include"]
    command += [f"-I{wheel}/include/torch/csrc/api/include", f"-L{wheel}/lib"]
    subprocess.run([*command, f"-Wl,-rpath,{wheel}/lib", "-ltorch_cpu", "-lc10"], check=True)
    return lambda *arguments: subprocess.run([built, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(ROOT / "examples/libtorch_load.cpp", tmp_path_factory.mktemp("cpp"))


def rows(result):
    assert result.returncode == 0, result.stderr
    fields = (line.split("\t") for line in result.stdout.splitlines())
    return [(*row[:3], [float(value) for value in row[3].split()]) for row in fields]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.norm = torch.nn.BatchNorm1d(3)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.first(x.to(torch.float64)) + torch.arange(3, dtype=torch.float64)
        return self.second(self.norm(x)) * 0.5


def test_pickle_load_reads_a_state_dict(program):
    state = Net().double().state_dict(keep_vars=True)
    state["transposed"] = torch.randn(4, 5, dtype=torch.float64)[1:, 2:].t()
    state["half"], state["brain"] = torch.randn(2).half(), torch.randn(2).bfloat16()
    state["mask"], state["empty"] = torch.tensor([True, False]), torch.zeros(0, 2)
    save({"state_dict": state, "epoch": 3}, "net.pt", device="cuda:0", pickle_protocol=4)
    assert program("weights", "net.pt").returncode == 1

    ckptconv.convert("net.pt", "out.pt", state_dict=True)
    cast = {k: v.float() if v.dtype is torch.float64 else v for k, v in state.items()}
    assert rows(program("weights", "out.pt")) == [
        (name, CPP_NAMES[value.dtype], str(list(value.shape)), value.flatten().tolist())
        for name, value in cast.items()
    ]


def test_pickle_load_reads_sizes_beyond_32_bits(program):
    save({"wide": torch.zeros(0, 2**31 + 5, dtype=torch.float64)}, "wide.pt")
    ckptconv.convert("wide.pt", "out.pt", state_dict=True)
    assert rows(program("weights", "out.pt")) == [("wide", "Float", f"[0, {2**31 + 5}]", [])]


@pytest.mark.parametrize("kind", ["traced", "scripted", "frozen"])
def test_jit_load_runs_torchscript_in_float32(program, kind):
    net, ones = Net().double().eval(), torch.ones(2, 3)
    module = torch.jit.trace(net, ones) if kind == "traced" else torch.jit.script(net)
    (torch.jit.freeze(module) if kind == "frozen" else module).save("net.pt")
    ckptconv.convert("net.pt", "out.pt")
    [(_, dtype, shape, values)] = rows(program("run", "out.pt", "2", "3"))
    assert (dtype, shape) == ("Float", "[2, 3]")
    assert values == pytest.approx(net(ones).flatten().tolist(), abs=1e-6)


def test_torch_load_reads_a_converted_torch_save(tmp_path):
    Path("both.cpp").write_text(SAVE_AND_LOAD)
    both = build(Path("both.cpp"), tmp_path)
    assert both().stdout == "Double 0.75;Long 10;"
    ckptconv.convert("saved.pt", "out.pt", verify=True)
    assert both("out.pt").stdout == "Float 0.75;Long 10;"


def test_an_archive_with_gaps_and_a_late_pickle_is_read(program):
    state = {"wide": torch.arange(3000).double(), "long": -torch.arange(200_000.0)}
    ckptconv.convert(
        save(state, "net.pt"), "out.pt", state_dict=True, rename="*=" + "x" * 15_000 + "*"
    )
    with zipfile.ZipFile("out.pt") as archive:
        assert archive.infolist()[0].filename == "net/byteorder"
    printed = [row[3] for row in rows(program("weights", "out.pt"))]
    assert printed == [tensor[:16].tolist() for tensor in state.values()]
