"""A repaired program gives the numbers of its corrected form. What is not certain is left."""

from unittest import mock

import pytest
import torch
from small_programs import (
    CORRECT,
    REPAIRABLE,
    UNREPAIRABLE,
    marks,
    numbers,
    places,
    plain_numbers,
    play,
    write,
)
from support import Reduces, run, save

from ckptconv._programs.findings.failures import describe

ALL = REPAIRABLE | CORRECT


@pytest.mark.parametrize("name", ALL)
def test_each_fault_is_repaired_and_nothing_else(name):
    result, printed, _ = play(ALL[name], repair_for="mps")
    assert result.findings == [] and result.ready
    assert places(result.repairs) == marks(ALL[name])
    assert numbers(printed) == pytest.approx(plain_numbers(ALL[name]), abs=1e-6)


@pytest.mark.mps
@pytest.mark.parametrize("name", ALL)
def test_on_an_apple_gpu(name):
    done = run("run", "--device", "mps", write(ALL[name]))
    assert done.returncode == 0, done.stderr
    assert numbers(done.stdout) == pytest.approx(plain_numbers(ALL[name]), abs=1e-3)


@pytest.mark.parametrize("name", [name for name in ALL if "# cuda" in ALL[name]])
def test_the_cpu_can_stand_in_for_cuda(name):
    result, printed, _ = play(ALL[name], rehearses=False, repair_for="cpu")
    assert places(result.repairs) == marks(ALL[name])
    assert numbers(printed) == plain_numbers(ALL[name])


@pytest.mark.parametrize("device", ["cpu", "mps"])
@pytest.mark.parametrize(
    "parameter",
    [
        "torch.load('p.pt', map_location=device).to(device)",
        "torch.load('p.pt', map_location=x.device).to(device)",
        "torch.load('p.pt', lambda s, _: s.cuda(x.get_device()) if s.size() else s).to(device)",
        "nn.Parameter(torch.ones(1, device=device.type)).to(device)",
        "nn.Parameter(x).type(x.type())",
        "nn.Parameter(x).to(copy.deepcopy(device))",
    ],
)
def test_a_parameter_that_is_on_the_gpu_already_is_trained(parameter, device):
    text = f"""
        device = torch.device("cuda")
        torch.save(nn.Parameter(torch.ones(1)), "p.pt")
        x, model = torch.ones(1).to(device), nn.Module()
        model.p = {parameter}
        before = model.p.data.cpu()
        model.p.sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        show(before, model.p)
    """
    assert numbers(play(text, rehearses=device == "mps", repair_for=device)[1]) == [1, 0.5]


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_pinning_copies(device):
    text = "x = torch.zeros(1)\nx.pin_memory().add_(1)\nshow(x)"
    assert numbers(play(text, rehearses=device == "mps", repair_for=device)[1]) == [0]


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_seeding_cuda_seeds_the_device(device):
    text = """
        for _ in range(2):
            torch.cuda.manual_seed_all(3)
            print(torch.rand(1, device="cuda").item())
    """
    with mock.patch("small_programs.PREAMBLE", "import torch"):
        printed = play(text, rehearses=device == "mps", repair_for=device)[1]
    assert numbers(printed) == [torch.rand(1, generator=torch.manual_seed(3)).item()] * 2


def test_seeding_cuda_does_not_disturb_a_seeded_cpu():
    text = "torch.rand(1)\ntorch.cuda.manual_seed(0)\nshow(torch.rand(1))"
    assert numbers(play(text, rehearses=False, repair_for="cpu")[1]) == plain_numbers(text)


def test_the_cpu_s_own_autocast_stays_on():
    text = "x = torch.ones(1).cuda().cpu()\nwith torch.autocast('cpu'): print((x @ x).dtype)"
    assert play(text, rehearses=False, repair_for="cpu")[1] == "torch.bfloat16\n"


def test_one_assignment_is_one_repair():
    text = (
        "x = torch.zeros(3)\nx[torch.tensor([0, 2]).to('mps')] = torch.ones(2).to('mps')\nshow(x)"
    )
    result, printed, _ = play(text, repair_for="mps")
    assert [repair.count for repair in result.repairs] == [1] and result.ready
    assert numbers(printed) == [1, 0, 1]


def test_float64_stays_on_the_cpu():
    text = "print(torch.ones(1, dtype=torch.float64).cuda().dtype)"
    assert play(text, rehearses=False, repair_for="cpu")[1] == "torch.float64\n"


@pytest.mark.parametrize("name", UNREPAIRABLE)
def test_what_the_repairs_miss_is_still_a_finding(name):
    result = play(UNREPAIRABLE[name], repair_for="mps")[0]
    assert places(result.findings) == marks(UNREPAIRABLE[name]) and not result.ready


def test_only_the_program_is_told_that_there_is_cuda(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/asker.py").write_text(
        "import torch\nHAS = torch.cuda.is_available()"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    text = "import asker\nprint(torch.cuda.is_available(), asker.HAS)"
    assert play(text, repair_for="mps")[1] == "True False\n"


@pytest.mark.parametrize("legacy", [False, True])
def test_a_cuda_file_loads_with_its_views(legacy):
    whole = torch.arange(4.0, dtype=torch.float64)
    save([whole, whole[2:]], "w.pt", device="cuda:0", legacy=legacy)
    text = """
        whole, part = torch.load("w.pt", weights_only=False)
        part += 10
        print(whole.tolist(), whole.device, whole.dtype)
        print(torch.load("w.pt", "cpu", weights_only=False)[0].dtype)
    """
    result, printed, _ = play(text, repair_for="mps")
    assert printed == "[0.0, 1.0, 12.0, 13.0] cuda:0 torch.float32\ntorch.float64\n"
    assert result.ready


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("torch.load('code.pt')", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"),
        ("torch.ones(2).cuda().numpy()[0] = 5", "it is a copy"),
        ("torch.cuda.CUDAGraph().capture_begin()", "not emulated"),
        ("nn.Linear(1, 1).cuda()(torch.ones(1).cuda().half())", "one dtype"),
    ],
)
def test_what_is_not_repaired_stops_with_an_explanation(line, advice):
    save(Reduces(print, ("ran",)), "code.pt")
    _, printed, ending = play(line, repair_for="mps")
    failure = describe(ending.error, ending.error.__traceback__)
    assert failure.place.source == line and advice in failure.explanation and not printed
