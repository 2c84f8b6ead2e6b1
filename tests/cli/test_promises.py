"""Every sample and every kind of source, with no flags: whatever is printed to do, works.

Commands are split by a real shell. Load lines, and a forward pass, run under a rehearsal.
"""

import gzip
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import SAMPLES, Reduces, called, jit, plain_pickle, result_of, save, write_model
from torch import nn

import ckptconv

pytestmark = pytest.mark.filterwarnings("ignore")
FLOAT8 = torch.float8_e4m3fn
WEIGHTS_FILE = "pytorch_model.bin"
TIMES = 1.7e9 + torch.arange(9).double()


class Net(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.layer = nn.Linear(4, 4).double()
        vars(self).update({"device": torch.device("cpu"), **attributes})

    def forward(self, x):
        return self.layer(x) + torch.ones(4, device=self.device)


class Cluster(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.device_ids, self.output_device = Net(), [0], 0
        self.dim, self.broadcast_buffers = 0, True


def weights(**more):
    return {**Net().state_dict(), **more}


def model(**files):
    return write_model("in", {"config.json": {}, WEIGHTS_FILE: weights(), **files})


def script(module, path="in.pt"):
    jit.script(module).save(path)
    return path


def written(name, data):
    Path(name).write_bytes(data)
    return name


def distributed():
    dcp.save(weights(), checkpoint_id="in", no_dist=True)
    return "in"


def mobile():
    jit.script(Net())._save_for_lite_interpreter("in.ptl")
    return "in.ptl"


def scaled_float8():
    return {"fc.weight": torch.ones(4, 4).to(FLOAT8), "fc.weight_scale": torch.tensor(0.5)}


def generator():
    return Reduces(torch.Generator, (torch.device("cuda"),))


READY = {
    "state dict": lambda: save(weights(), "in.pt", "cuda:0"),
    "before 1.6": lambda: save(weights(), "in.pth", "cuda:0", legacy=True),
    "model from a GPU": lambda: save(Net(device="cuda:0"), "in.pt", "cuda:0"),
    "model from the CPU": lambda: save(Net(), "in.pt"),
    "model from a Mac": lambda: save(Net(device="mps").float(), "in.pt", "mps"),
    "wrapped model": lambda: save(nn.DataParallel(Net()), "in.pt"),
    "training": lambda: save({"model": Net(), "rng": torch.get_rng_state()}, "in.pt"),
    "plain pickle": lambda: plain_pickle(Net(), "in.pkl"),
    "TorchScript": lambda: script(nn.Linear(4, 4).double()),
    "TorchScript from a GPU": lambda: script(Net(device=torch.device("cuda"))),
    "torch.fx": lambda: save(torch.fx.symbolic_trace(Net()), "in.pt"),
    "safetensors": lambda: write_model(".", {"in.safetensors": weights()}) / "in.safetensors",
    "gzip": lambda: written("in.pt.gz", gzip.compress(save(Net(), "a").read_bytes())),
    "folder": model,
    "one file of a folder": lambda: model(**{"config.json": {"dtype": "float64"}}) / WEIGHTS_FILE,
    "shards": lambda: ckptconv.convert(save(weights(), "a"), "in", max_shard_size=70).output,
    "archive": lambda: shutil.make_archive("in", "gztar", model()),
    "distributed": distributed,
    "in the Hub's cache": lambda: shutil.copytree(model(), "hub/models--me--net/snapshots/abc"),
}
BLOCKED = {
    "times": lambda: save(weights(seen=TIMES), "in.pt"),
    "epsilon": lambda: save(weights(eps=torch.tensor(1e-99, dtype=torch.float64)), "in.pt"),
    "overflow": lambda: save(weights(top=torch.tensor(1e99, dtype=torch.float64)), "in.pt"),
    "float8": lambda: save(scaled_float8(), "in.pt"),
    "qint": lambda: save(
        {"w": torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)}, "in.pt"
    ),
    "sparse": lambda: save(weights(a=torch.eye(2).to_sparse_csr()), "in.pt"),
    "dimensions": lambda: save(weights(a=torch.ones([1] * 17)), "in.pt"),
    "generator": lambda: save({"model": Net(), "g": generator()}, "in.pt"),
    "command": lambda: save({"model": Net(), "x": Reduces(os.system, ("false",))}, "in.pt"),
    "two at once": lambda: save({**scaled_float8(), "g": generator()}, "in.pt"),
    "one behind another": lambda: save(weights(seen=TIMES, g=generator()), "in.pt"),
    "tensor type": lambda: save(Net(make=torch.cuda.FloatTensor), "in.pt"),
    "cluster": lambda: save(Cluster(), "in.pt"),
    "mobile": mobile,
    "two in one": lambda: written("in.pt", save(weights(), "a", legacy=True).read_bytes() * 2),
    "one part": lambda: save(weights(), "consolidated.01.pth"),
    "second network": lambda: model(**{"head.pt": {"g": generator(), "w": torch.ones(1)}}),
}


def words_of(command):
    show = f"printf '%s\\0' {command}"
    output = subprocess.run(["bash", "-c", show], capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in output.split(b"\0")[1:-1]]


def advice_in(text, arguments):
    """Each whole command, and each that comes of adding the flags that a blocker's help gives."""
    commands = re.findall(r"^ +(ckptconv convert .+)$", text, re.MULTILINE)
    helps = re.findall(r"^blocker.*\n(?:  .*\n)+", text, re.MULTILINE)
    flags = re.findall(r", convert with (--.+?)\.(?: [A-Z]|$)", "".join(helps), re.MULTILINE)
    added = [["convert", *arguments, *words_of(f"x {each}")] for each in dict.fromkeys(flags)]
    return [*map(words_of, commands), *added]


def assert_loads(text, takes=(4,)):
    if not (code := text.partition("Load it with:\n")[2]):
        assert text.endswith("its files have the same names.\n")
        return
    with ckptconv.rehearse() as rehearsal:
        loaded = result_of(code)
        network = loaded.get("model") if isinstance(loaded, dict) else loaded
        if isinstance(network, nn.Module) and "Ready for mps." in text:
            assert {weight.device.type for weight in network.parameters()} == {"mps"}
            network(torch.ones(takes).to("mps", next(network.parameters()).dtype))
    assert [f.code for f in rehearsal.findings if f.code != "never-used-mps"] == []


def follow(arguments, takes=(4,)):
    code, text = called(*arguments)
    assert code == 0, (arguments, text)
    assert_loads(text, takes)
    return text


@pytest.mark.parametrize("kind", READY)
def test_what_converts(kind):
    source = str(READY[kind]())
    for command in advice_in(called("check", source)[1], [source]):
        follow(command)
    text = follow(["convert", source])
    assert "Ready for mps." in text
    for command in advice_in(text, [source]):
        follow(command)


@pytest.mark.parametrize("kind", BLOCKED)
def test_what_is_blocked_has_ways_out_that_work(kind):
    source = str(BLOCKED[kind]())
    code, text = called("convert", source)
    assert code == 1 and text.splitlines()[-1].startswith("  ckptconv convert ")
    for command in advice_in(text, [source]):
        follow(command)


@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.glob("*.*[th]")))
def test_the_samples(sample, monkeypatch):
    maker = runpy.run_path(str(SAMPLES / "make_samples.py"))
    for name, module in maker["model_code"]().items():
        monkeypatch.setitem(sys.modules, name, module)
    follow(["convert", shutil.copy(SAMPLES / sample, sample)], takes=(1, 3, 8, 8))


@pytest.mark.parametrize(
    "name", ["-best.pt", "~a.pt", "学習\u3000済み.pt", "a\xa0b's $x.pt", "tab\there\u200b.pt"]
)
def test_printed_commands_and_lines_for_any_name(name):
    save(weights(), name)
    [command] = advice_in(called("check", f"./{name}")[1], [])
    follow(command)
    save(weights(seen=TIMES), name)
    follow(advice_in(called("convert", f"./{name}", "-o", f"./{name}.out")[1], [])[0])
    assert os.path.exists(f"{name}.out")


def test_a_flag_that_would_be_refused_is_not_advised():
    packed = {"fc.qweight": torch.ones(4, 4).int(), "fc.scales": torch.ones(1, 4)}
    for command in ("convert", "check"):
        code, text = called(command, save(packed, "in.pt"))
        assert code == 1 and "--" not in text and "ckptconv convert" not in text


def test_advice_from_inside_the_hubs_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(READY["in the Hub's cache"]())
    [command] = advice_in(called("check", ".")[1], [])
    follow(command)
