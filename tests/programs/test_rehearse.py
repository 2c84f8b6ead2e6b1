"""A rehearsal names exactly the lines that would fail, and nothing else."""

import pickle
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import save_file
from small_programs import (
    CORRECT,
    MISSING_KERNEL,
    REPAIRABLE,
    UNREPAIRABLE,
    corrected,
    marks,
    numbers,
    places,
    plain_numbers,
    play,
)
from support import jit, save
from torch.utils.flop_counter import FlopCounterMode

import ckptconv
from ckptconv._programs import session
from ckptconv._programs.stand_in import install as stand_in

FAULTY = REPAIRABLE | UNREPAIRABLE | {"a missing kernel": MISSING_KERNEL}
SOUND = CORRECT | {name: corrected(text) for name, text in REPAIRABLE.items()}


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    monkeypatch.delenv("PYTORCH_ENABLE_MPS_FALLBACK", raising=False)


@pytest.mark.parametrize("name", FAULTY)
def test_one_mistake_gives_one_finding_and_the_program_goes_on(name):
    result, _, ending = play(FAULTY[name])
    assert ending.code == 0 and not result.ready
    assert places(result.findings) == marks(FAULTY[name])


@pytest.mark.parametrize("name", SOUND)
def test_a_correct_program_is_silent_and_gives_its_usual_numbers(name):
    result, printed, _ = play(SOUND[name])
    assert (result.findings, result.ready, result.used_mps) == ([], True, True)
    assert numbers(printed) == pytest.approx(plain_numbers(SOUND[name]), abs=1e-5)


INFERENCE = """
    x, w = torch.rand(2, 2).to("mps"), nn.Parameter(torch.rand(2, 2).to("mps"))
    F, stray = nn.functional, torch.rand(2, 2)
    made = [x + w, x - 1, x * x, x / 2, -x, x.pow(2), x.rsqrt(), x.tanh(), x.sigmoid(), x.argmax(1)]
    made += [torch.addmm(w[0], x, w), x[None].bmm(x[None]), x @ w, F.linear(x, w), x.softmax(1)]
    made += [F.scaled_dot_product_attention(x, x, x), F.relu(x), F.gelu(x), F.silu(x), x.clone()]
    made += [F.layer_norm(x, (2,), w[0]), F.dropout(x), torch.cat([x, w]), x.T.contiguous()]
    made += [x.T.reshape(4), F.embedding(x.long(), w), *torch.where(x > 0), x.where(x > 0, w)]
    made += [x.view(4), x.transpose(0, 1), *x.split(1), x.to_sparse() * 2, torch.tanh(input=x)]
    big = x > 0.5
    made += [big | big, big & big, ~big, x == w, 1 - x, big.any(), x.mean(), x[0, None], x[True]]
    made += [*x.max(1), torch.isin(x, x), x.permute(1, 0), torch.tensor([1], device=x.device)]
    made += [torch.arange(2, device="mps"), torch.full((2,), 1.0, device="mps")]
    print({each.device.type for each in made}, (stray * 2).device, stray.view(4).device)
    x + stray  # mixed-devices: pass
    torch.cat([x, stray])  # mixed-devices: pass
    F.layer_norm(x, (2,), weight=stray[0])  # mixed-devices: pass
    torch.add(x.detach(), 1, out=stray)  # mixed-devices: pass
    x.softmax(1, dtype=torch.float64)  # float64: pass
    torch.zeros(2, dtype=torch.float64, device="mps")  # float64: pass
    torch.isin(x, stray)  # mixed-devices: pass
    F.embedding(stray.long(), w)  # mixed-devices: pass
"""


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_shortcut_of_inference_changes_no_verdict(mode):
    with mode():
        result, printed, ending = play(INFERENCE)
    assert ending.code == 0 and printed == "{'mps'} cpu cpu\n"
    assert places(result.findings) == marks(INFERENCE)


def test_a_program_s_own_mode_sees_every_operator():
    with ckptconv.rehearse(), torch.no_grad():
        x = torch.ones(2, 2).to("mps")
        with FlopCounterMode(display=False) as counter:
            assert (x @ x).is_mps
    assert counter.get_total_flops() == 16


def test_a_program_s_own_mode_sees_every_call():
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with ckptconv.rehearse():
        x = torch.ones(2).to("mps")
        with Spy():
            y = torch.nn.functional.relu(x.view(x.shape))
        assert y.is_mps
    assert seen == [torch.Tensor.shape.__get__, torch.Tensor.view, torch.nn.functional.relu]


def test_torch_s_own_errors_stand():
    with ckptconv.rehearse():
        x = torch.ones(2).to("mps")
        with pytest.raises(RuntimeError, match="invalid for input of size 2"):
            x.view(3)
        with pytest.raises(AttributeError, match="not writable"):
            x.shape = (1, 2)
        with pytest.raises(IndexError):
            torch.nn.functional.softmax(x, 5)
        assert x.is_mps


NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        def forward(net, x):
            x = net.first(x)  # mixed-devices: pass
            x = net.norm(x)
            return net.last(x) + x @ net.last.weight.T * (net.last.bias[:2] > 0)
    train(Net(), torch.rand(4, 3).to("mps"))
"""


def test_a_whole_module_left_on_the_cpu_is_one_mistake():
    result, printed, _ = play(NET)
    assert places(result.findings) == marks(NET)
    assert "The whole Net module" in result.findings[0].help
    assert len(numbers(printed)) > 30


def test_two_layers_left_on_the_cpu_are_two_mistakes():
    text = NET.replace("BatchNorm1d(4)", "BatchNorm1d(4).to('mps')")
    sources = [finding.source[:16] for finding in play(text)[0].findings]
    assert sources == ["x = net.first(x)", "return net.last("]


def test_a_library_s_module_left_on_the_cpu_is_one_mistake(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/zoo.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n"
        "        places = torch.ones(2, device=self.weight.device)\n"
        "        x = super().forward(x)\n        return x + places\n"
    )
    monkeypatch.syspath_prepend("site-packages")
    (finding,) = play("import zoo\nzoo.Net(2, 2)(torch.ones(2).to('mps'))")[0].findings
    assert "The whole Net module" in finding.help and "zoo.Net(2, 2)" in finding.message


def test_layers_in_a_plain_list_are_named_as_such():
    (finding,) = play("""
        class Stack(nn.Linear):
            def encode(self, x):
                return self.layers[0](self(x))
        model = Stack(2, 2)
        model.layers = [nn.Linear(2, 2)]
        model.to("mps").encode(torch.ones(2).to("mps"))
    """)[0].findings
    assert "nn.ModuleList" in finding.help


def test_each_stray_of_a_line_is_traced():
    text = "mean = torch.ones(2)\nspread = torch.ones(2)\n(mean.to('mps') - mean) / spread"
    (finding,) = play(text)[0].findings
    assert ": mean = torch" in finding.message and ": spread = torch" in finding.message


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autocast_goes_by_the_pretended_device(mode):
    with ckptconv.rehearse() as rehearsal, mode():
        x = torch.ones(2, 2).to("mps")
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)).to("mps").half()
        with torch.autocast("mps"):
            assert (layers(x) @ x.half()).is_mps
            with pytest.raises(RuntimeError, match="dtype"):
                x.scatter(0, x.long(), x.half())
        with torch.autocast("cpu"):
            assert [(t @ t).dtype for t in (x, x.cpu())] == [torch.float32, torch.bfloat16]
        with pytest.raises(RuntimeError, match="dtype"):
            layers(x)
    assert rehearsal.ready


def test_export_from_mps_is_refused_and_does_not_end_the_process():
    with ckptconv.rehearse():
        model, x = torch.nn.Linear(2, 2), torch.ones(2)
        assert torch.export.export(model, (x,)).module()(x).equal(model(x))
        with pytest.raises(RuntimeError, match="Do this step on the CPU"):
            torch.export.export(model.to("mps"), (x.to("mps"),))


def test_streams_profilers_and_own_generators_work():
    with ckptconv.rehearse() as rehearsal:

        class Own(torch.Generator):
            def again(self):
                return torch.Generator.manual_seed(self, 3)

        with torch.mps.profiler.profile(), torch.Stream(device="mps"):
            assert Own().again().initial_seed() == 3 and not isinstance(torch.Generator(), Own)
        assert torch.accelerator.memory_stats()["allocated_bytes.all.peak"] == 0
    assert [finding.code for finding in rehearsal.findings] == ["never-used-mps"]


def test_it_looks_like_a_mac():
    with ckptconv.rehearse():
        assert torch.backends.mps.is_available() and not torch.cuda.is_available()
        x = torch.ones(2).to("mps")
        assert (str(x.device), x.is_mps, x.is_cpu, x[0].is_mps) == ("mps:0", True, False, True)
        assert x.cpu().is_cpu and x.is_mps


def test_a_stray_tensor_is_traced_to_the_line_that_made_it():
    (finding,) = play(REPAIRABLE["a hidden state"])[0].findings
    assert f"made at main.py:{finding.line - 1}: h0 = torch.zeros" in finding.message


def test_a_fault_in_a_library_names_the_caller_too(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/plotter.py").write_text("def plot(x):\n    return x.numpy()\n")
    monkeypatch.syspath_prepend("site-packages")
    text = "import plotter\nfor _ in range(3):\n    plotter.plot(torch.ones(2).to('mps'))"
    (finding,) = play(text + "\nplotter.plot(torch.zeros(2).to('mps'))")[0].findings
    assert (Path(finding.file).name, finding.line, finding.count) == ("plotter.py", 2, 4)
    assert finding.message.count("main.py") == 2
    assert "plotter.plot(torch.ones" in finding.message and "(torch.zeros" in finding.message


@pytest.mark.parametrize("legacy", [False, True])
def test_a_file_that_would_not_load_gives_the_command_that_fixes_it(legacy):
    save({"w": torch.arange(2.0)}, "my model.pt", device="cuda:0", legacy=legacy)
    result, printed, _ = play("show(torch.load('my model.pt', weights_only=False)['w'])")
    (finding,) = result.findings
    assert finding.code == "cuda" and "ckptconv convert 'my model.pt'" in finding.help
    assert numbers(printed) == [0, 1]


def test_a_float64_safetensors_file_is_named_and_can_be_repaired():
    save_file({"w": torch.arange(2.0, dtype=torch.float64)}, "w.safetensors")
    text = "import safetensors.torch as st\nshow(st.load_file('w.safetensors', 'mps')['w'] + 1)"
    result, printed, _ = play(text)
    (finding,) = result.findings
    assert finding.code == "float64" and "ckptconv convert w.safetensors" in finding.help
    result, repaired, _ = play(text, repair_for="mps")
    assert result.ready and numbers(printed) == numbers(repaired) == [1, 2]


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch loads no TorchScript")
def test_a_script_that_was_saved_on_mps_loads_there():
    with ckptconv.rehearse():
        torch.jit.trace(torch.nn.Linear(2, 2).to("mps"), torch.ones(2).to("mps")).save("s.pt")
        torch.jit.save(m=torch.jit.trace(lambda t: t * 2, torch.ones(2)), f="function.pt")
        assert torch.jit.load("s.pt").weight.is_mps and torch.jit.load("s.pt", "cpu").weight.is_cpu


def test_a_probe_gets_the_error_that_it_expects():
    result, printed, _ = play("""
        x = torch.ones(1).to("mps")
        try:
            x = x.double()
        except TypeError:
            show(32)
    """)
    assert result.ready and numbers(printed) == [32]
    assert [(f.code, f.severity) for f in result.findings] == [("float64", "warning")]


@pytest.mark.parametrize(
    ("handler", "is_a_probe"),
    [
        ("if 'float64' not in str(error): raise", True),
        ("if 'out of memory' in str(error): torch.cuda.empty_cache()", False),
        ("if len(x) == 1: raise", False),
        ("__import__('traceback').print_exc()", False),
    ],
)
def test_a_handler_that_is_not_there_for_this_error_excuses_nothing(handler, is_a_probe):
    result = play(f"""
        x = torch.ones(1).to("mps")
        try:
            x = x.double()
        except Exception as error:
            {handler}
    """)[0]
    assert (result.ready, len(result.findings)) == (is_a_probe, 1)


@pytest.mark.parametrize(
    ("caller", "ready"),
    [
        ("try: widen(x)\nexcept TypeError: widen(x.cpu())", True),
        ("with __import__('pytest').raises(TypeError): widen(x)", True),
        ("try: widen(x)\nexcept TypeError: widen(x.cpu())\nwiden(x)", False),
        ("try: widen(x)\nexcept TypeError: ok = False", False),
        ("with __import__('contextlib').suppress(TypeError): widen(x)", False),
        ("try: widen(x)\nexcept Exception: widen(x.cpu())", False),
        ("try: widen(x)\nexcept TypeError as error: print(error)", False),
        ("try: x + torch.ones(1)\nexcept Exception as error: print('skipped', error)", False),
        ("try: x + torch.ones(1)\nexcept RuntimeError: x.cpu() + torch.ones(1)", True),
    ],
)
def test_a_caller_s_probe_counts_if_it_names_the_error_and_has_another_way(caller, ready):
    result, _, ending = play(f"widen, x = lambda t: t.double(), torch.ones(1).to('mps')\n{caller}")
    assert (ending.code, result.ready, len(result.findings)) == (0, ready, 1)


def test_a_program_that_stays_on_the_cpu_is_not_ready():
    result = play("torch.ones(1).to('cuda' if torch.cuda.is_available() else 'cpu')")[0]
    (finding,) = result.findings
    assert (finding.code, result.ready, result.used_mps) == ("never-used-mps", False, False)
    assert "is_available" in finding.source


@pytest.mark.filterwarnings("ignore:The operator")
def test_the_fallback_setting_excuses_only_a_missing_kernel(monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    assert play(MISSING_KERNEL)[0].ready
    assert not play(UNREPAIRABLE["a kernel's limit"])[0].ready


def test_a_block_leaves_torch_as_it_was_even_after_an_error():
    owners = (torch, torch.cuda, torch.mps, torch.backends.mps, torch.accelerator, torch.Tensor)
    owners += (torch.serialization, torch.UntypedStorage, torch._C, threading.Thread)
    owners += (torch.nn.functional, torch._tensor, torch.nn.parallel, torch.autograd.Function)
    with ckptconv.rehearse():  # the first one imports parts of torch
        pass
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), ckptconv.rehearse() as rehearsal:
        x = torch.ones(2).to("mps")
        x.double()
        torch.set_default_device("mps")
        raise KeyError
    assert [f.code for f in rehearsal.findings] == ["float64"] and not rehearsal.ready
    for owner, names in zip(owners, before, strict=True):
        assert vars(owner).keys() == names.keys()
        assert all(vars(owner)[name] is value for name, value in names.items())
    assert x.is_cpu and x.double().numpy().tolist() == [1, 1]
    assert not torch.overrides.has_torch_function([x])


@pytest.mark.parametrize("around", ["suppress(RuntimeError)", "torch.device('meta')"])
def test_what_surrounds_the_first_block_is_not_taken_for_a_changed_torch(around, monkeypatch):
    monkeypatch.setattr(session, "_passed", [])
    text = f"""
        import ckptconv
        from contextlib import suppress
        torch.set_default_dtype(torch.float64)
        try:
            with {around}, ckptconv.rehearse() as rehearsal:
                torch.arange(2, device="mps")
        finally:
            torch.set_default_dtype(torch.float32)
        print(rehearsal.ready)
    """
    assert play(text, rehearses=False)[1] == "True\n"


def test_a_torch_that_has_changed_too_much_is_named(monkeypatch):
    monkeypatch.setattr(session, "_passed", [])
    monkeypatch.delattr(stand_in.internals, "redispatch_function")
    with pytest.raises(ckptconv.CheckpointError, match="too old or too changed") as raised:
        ckptconv.rehearse().__enter__()
    assert raised.value.code == "torch-unsupported"


class Pair(tuple):
    """As e3nn has."""

    __len__ = __iter__ = __getitem__ = None

    def __reduce__(self):
        return Pair, (list(tuple.__iter__(self)),)


@pytest.mark.parametrize("repair_for", [None, "mps"])
def test_no_method_of_a_loaded_container_is_called(repair_for):
    save(Pair([torch.ones(2)]), "pair.pt")
    text = "print(tuple.__getitem__(torch.load('pair.pt', 'mps', weights_only=False), 0).device)"
    result, printed, _ = play(text, repair_for=repair_for)
    assert result.ready and printed == "mps:0\n"


@pytest.mark.parametrize("repair_for", [None, "mps"])
def test_our_own_load_gives_torchscript_that_runs(repair_for):
    jit.save(jit.script(torch.nn.Linear(2, 2).double()), "script.pt")
    text = """
        import ckptconv
        model = ckptconv.load("script.pt", "mps", weights_only=False)
        print(model(torch.ones(2, device="mps")).device)
    """
    result, printed, _ = play(text, repair_for=repair_for)
    assert result.ready and printed == "mps:0\n"


@pytest.mark.parametrize("repair_for", [None, "mps"])
def test_whatever_is_patched_can_be_pickled(repair_for):
    modules = [module for name, module in sys.modules.items() if name.startswith("torch")]
    modules = [module for module in modules if type(module) is ModuleType]
    before = [dict(vars(module)) for module in modules]
    with ExitStack() as stack:
        session.Session().enter(stack, rehearses=True, repair_for=repair_for)
        patched = [
            value
            for module, names in zip(modules, before, strict=True)
            for name, value in vars(module).items()
            if callable(value) and value is not names.get(name, value)
        ]
        assert torch.load in patched and torch.serialization.load is torch.load
        assert all(pickle.loads(pickle.dumps(value)) is value for value in patched)


def test_a_library_that_is_told_to_use_cuda_is_one_mistake_of_the_program(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/placer.py").write_text(
        "import threading, torch\n"
        "def place(device):\n"
        "    torch.cuda.synchronize(device)\n"
        "    thread = threading.Thread(target=lambda: torch.ones(1).to(device))\n"
        "    thread.start(), thread.join()\n"
        "def insist():\n"
        "    return torch.ones(1).cuda()\n"
    )
    monkeypatch.syspath_prepend("site-packages")
    findings = play("import placer\nwhere = 'cuda'\nplacer.place(where)\nplacer.insist()")[
        0
    ].findings
    assert [f.source for f in findings] == ["placer.place(where)", "return torch.ones(1).cuda()"]


@pytest.mark.skipif(hasattr(torch.mps, "_initialized"), reason="this torch replays the state")
def test_a_segment_that_restores_the_random_state_itself_is_sound():
    result = play("""
        from torch.utils.checkpoint import checkpoint
        def segment(x, state):
            torch.mps.set_rng_state(state)
            return nn.functional.dropout(x) * x
        x = torch.ones(8, device="mps", requires_grad=True)
        checkpoint(segment, x, torch.mps.get_rng_state(), use_reentrant=False).sum().backward()
        checkpoint(lambda t: t * torch.rand(8).to("mps"), x, use_reentrant=False).sum().backward()
    """)[0]
    assert result.findings == []


def test_memory_on_mps_cannot_be_shared():
    (finding,) = play("nn.Linear(1, 1).to('mps').share_memory()")[0].findings
    assert finding.code == "kernel-limit"


GROUP = """
    import torch.distributed as dist
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = torch.ones(2, device="mps")
        dist.all_reduce(x)  # distributed: pass
        dist.broadcast(x, 0)  # distributed: pass
        dist.all_gather([torch.empty_like(x)], x)  # distributed: pass
        dist.barrier(device_ids=[0])  # distributed: pass
        dist.all_reduce(x.cpu()), dist.barrier(), dist.all_gather_object([None], 1)
        net = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to("mps"))  # distributed: pass
        train(net, x)
    finally:
        dist.destroy_process_group()
"""


def test_no_collective_takes_a_tensor_on_mps(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    result, _, ending = play(GROUP)
    assert ending.code == 0 and places(result.findings) == marks(GROUP)
