"""A program for CUDA prints what it would with one card. The values follow torch's source."""
# ruff: noqa: E501

import json
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from small_programs import play, write
from support import run

from ckptconv._programs.findings.failures import describe

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

ON_A_CARD = {
    "where a tensor is": (
        """
        x, device = torch.ones(2).cuda(), torch.device("cuda", 0)
        print(x.is_cuda, x.cpu().is_cuda, x.device, x.device == device, x.get_device(), x.type())
        print(isinstance(x, torch.cuda.FloatTensor), isinstance(x, torch.FloatTensor), x)
        best = x.cpu() if x.device.type == "cuda" else x
        x += 1
        print(best.tolist(), isinstance(device, torch.device), f"{device}", {device: 1}[x.device])
        """,
        "True False cuda:0 True 0 torch.cuda.FloatTensor True False "
        "tensor([1., 1.], device='cuda:0') [1.0, 1.0] True cuda:0 1",
    ),
    "a device that is saved, copied or made the default": (
        """
        device = torch.device("cuda")
        torch.save({"device": device, "w": torch.ones(1).to(device), "b": torch.ones(1)}, "d.pt")
        saved = torch.load("d.pt")
        print(saved["device"] == device == copy.deepcopy(device), saved["w"].is_cuda, saved["b"].is_cuda)
        with device:
            print(torch.ones(1).device, torch.ones(1).to(str(device)).device)
        """,
        "True True False cuda:0 cuda:0",
    ),
    "a default device alone": (
        "with torch.device('cuda'):\n    x = torch.ones(1)\nprint(x.is_cuda, torch.ones(1).is_cuda)",
        "True False",
    ),
    "a program that chose mps": (
        "torch.cuda.is_available()\nx = torch.ones(1).to('mps')\nprint(x.device, x.is_cuda)",
        "mps:0 False",
    ),
    "DataParallel": (
        """
        net, x = nn.DataParallel(nn.ReLU(inplace=True)), -torch.ones(2)
        y = nn.DataParallel(nn.Linear(2, 2))(x)
        print(net(input=x).device, x.tolist(), net.device_ids, y.is_cuda)
        """,
        "cuda:0 [-1.0, -1.0] [0] True",
    ),
    "random numbers": (
        """
        def draw(seed):
            torch.cuda.manual_seed(seed)
            return torch.rand(2, device="cuda").tolist()
        with torch.random.fork_rng():
            inside = torch.rand(2, device="cuda").tolist()
        print(inside == torch.rand(2, device="cuda").tolist())
        before = torch.get_rng_state()
        print(draw(5) == draw(5) != draw(6), torch.get_rng_state().equal(before))
        from torch.utils.checkpoint import checkpoint
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = checkpoint(lambda t: nn.functional.dropout(t) * t, x, use_reentrant=False)
        y.sum().backward()
        print(x.grad.equal(2 * y))
        """,
        "True True True True",
    ),
    "a write through numpy": (
        """
        x = torch.zeros(2).cuda()
        torch.from_numpy(x.numpy()).add_(1)
        torch.as_tensor(x.numpy(), dtype=torch.float32).add_(1)
        torch.asarray(x.numpy()).add_(1)
        torch.asarray(x.numpy(), copy=True).add_(1)
        try:
            torch.from_numpy(x.numpy()[1:]).add_(1)
        except RuntimeError:
            print(x.tolist())
        """,
        "[3.0, 3.0]",
    ),
    "autocast": (
        """
        from torch.utils.checkpoint import checkpoint
        net = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1), nn.LayerNorm(3)).cuda()
        x = torch.full((2, 1, 3), 60000.0).cuda().half().requires_grad_()
        with torch.autocast("cuda"):
            y = checkpoint(net, x, use_reentrant=False)
            kept = torch.zeros(2, 1, 3).cuda().half()
            kept[torch.tensor([0, 1]).cuda()] = y
            print(torch.is_autocast_enabled(), x.sum().item(), (x[0] * 0 @ x[0].T).dtype)
        y.sum().backward()
        print(net[1].running_mean.item() != 0, net[0].weight.grad.dtype, torch.is_autocast_enabled())
        """,
        "True 360000.0 torch.float16 True torch.float32 False",
    ),
    "a function that wants float32 under autocast": (
        """
        class Square(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
            def forward(ctx, t): return t * t
        with torch.autocast("cuda"):
            print(Square.apply(torch.tensor([300.0]).cuda().half()).item())
        """,
        "90000.0",
    ),
    "a half tensor that is scaled in place": (
        """
        with torch.autocast("cuda"):
            small = torch.tensor([2.0**-10]).cuda().half()
            small *= torch.tensor([2.0**17]).cuda()
        print(small.item())
        """,
        "128.0",
    ),
    "cuDNN, and a packed sequence": (
        """
        packed = nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1, 1).cuda(), [2])
        print(packed.is_cuda, torch.backends.cudnn.is_available(), torch.backends.cudnn.version() > 7000)
        """,
        "True True True",
    ),
    "the accelerator, and a sparse tensor": (
        """
        device = torch.accelerator.current_accelerator()
        print(device.type, torch.eye(2).to(device).to_sparse().t().device)
        """,
        "cuda cuda:0",
    ),
    "a device that may be a string": (
        "d = torch.device('cuda')\ntorch.ones(1).to(d)\n"
        "print(d.startswith('cuda') if isinstance(d, str) else d.type == 'cuda')",
        "True",
    ),
    "GradScaler": (
        """
        w = nn.Parameter(torch.ones(1).cuda())
        optimizer, scaler = torch.optim.SGD([w], 0.25), torch.amp.GradScaler(init_scale=8.0)
        for factor in (1.0, float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale((w * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        print(w.item(), scaler.state_dict()["scale"])
        """,
        "0.5 4.0",
    ),
    "attention's kernels": (
        """
        q = torch.ones(1, 1, 2, 2).cuda()
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
            print(nn.functional.scaled_dot_product_attention(q, q, q).sum().item())
        """,
        "4.0",
    ),
    "streams and events": (
        """
        side, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        with torch.cuda.stream(side):
            x = torch.ones(2).pin_memory().cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        x.record_stream(torch.cuda.current_stream())
        end.record(), end.synchronize()
        print(x.sum().item(), start.elapsed_time(end) > 0)
        """,
        "2.0 True",
    ),
    "an extension that cannot be built": (
        """
        import torch.utils.cpp_extension
        torch.ones(1).cuda()
        try:
            torch.utils.cpp_extension.load("fused", ["absent.cpp", "absent.cu"])
        except RuntimeError as error:
            print(error)
        """,
        "A CUDA extension cannot be built without CUDA.",
    ),
    "one process": (
        """
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            net = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(1)))
            net = nn.parallel.DistributedDataParallel(net.to(0), device_ids=[0])
            with net.no_sync():
                net(torch.tensor([[1.0], [3.0]])).sum().backward()
            total, gathered = net.module[0].bias.grad.double(), [torch.zeros(1).cuda()]
            dist.all_reduce(total, async_op=True).wait()
            dist.all_gather(gathered, total.float())
            dist.all_gather_into_tensor(gathered[0].view(1, 1), total.float())
            dist.broadcast(total, 0), dist.barrier(device_ids=[0])
            print(gathered[0].item(), dist.get_backend(), next(iter(copy.deepcopy(net).state_dict())))
        finally:
            dist.destroy_process_group()
        """,
        "2.0 nccl module.0.weight",
    ),
}


@pytest.fixture(params=["mps", "cpu"])
def played(request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return lambda text: play(text, rehearses=request.param == "mps", repair_for=request.param)


@pytest.mark.parametrize("name", ON_A_CARD)
def test_it_prints_what_a_card_would(played, name):
    text, expected = ON_A_CARD[name]
    result, printed, _ = played(text)
    assert (printed.split(), result.findings) == (expected.split(), [])


@pytest.mark.mps
@pytest.mark.parametrize("name", ON_A_CARD)
def test_on_an_apple_gpu(name):
    done = run("run", "--device", "mps", write(ON_A_CARD[name][0]))
    assert done.stdout.split() == ON_A_CARD[name][1].split(), done.stderr


@pytest.mark.parametrize("setting", ["", "-1"])
def test_the_card_can_be_hidden(played, monkeypatch, setting):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    _, printed, ending = played("print(torch.cuda.device_count())\ntorch.ones(1).cuda()")
    assert printed == "0\n" and "No CUDA GPUs" in str(ending.error)


def test_a_library_sees_the_truth_and_its_device_equals_the_card(played, monkeypatch):
    Path("site-packages").mkdir(exist_ok=True)
    Path("site-packages/truth.py").write_text("def look(x, d): return x.device, d.type, x.is_cuda")
    monkeypatch.syspath_prepend("site-packages")
    text = """
        import truth
        x = torch.ones(1).cuda()
        device, kind, is_cuda = truth.look(x, x.device)
        print(device == x.device == device, kind, is_cuda)
    """
    assert played(text)[1] == "True mps False\n"


def test_a_file_that_is_saved_on_the_cpu_opens_without_us():
    play("torch.save(torch.ones(1).cuda(), 'w.pt')", rehearses=False, repair_for="cpu")
    assert torch.load("w.pt").is_cpu


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            "torch.distributed.init_process_group('nccl', rank=0, world_size=2)",
            "--nproc-per-node 1",
        ),
        ("torch.multiprocessing.Queue().put([torch.ones(1).cuda()])", "on the CPU"),
        ("torch.multiprocessing.SimpleQueue().put(torch.ones(1).cuda())", "on the CPU"),
        (
            "nn.Linear(1, 1).cuda().share_memory()\n"
            "torch.multiprocessing.get_context('fork').Process(target=print).start()",
            "on the CPU",
        ),
    ],
)
def test_what_one_gpu_of_a_mac_cannot_do_stops_at_its_line(played, text, advice):
    error = played(text)[2].error
    failure = describe(error, error.__traceback__)
    assert failure.place.source == text.splitlines()[-1] and advice in failure.explanation


def script(text, name="main.py"):
    Path(name).write_text(textwrap.dedent(text))
    return name


def reported(*arguments):
    done = run(arguments[0], "--report", "r.json", *arguments[1:])
    return done, json.loads(Path("r.json").read_text())


def test_children_see_the_card_and_join_the_report():
    script("import torch\nprint(torch.ones(1).cuda().device, flush=True)", "child.py")
    main = script("""
        import subprocess, sys, torch
        def work(rank):
            print(torch.ones(1).to(rank).device, flush=True)
        class Items(list):
            def __getitem__(self, at): return scale
        if __name__ == "__main__":
            subprocess.run([sys.executable, "child.py"], env={}, check=True)
            torch.multiprocessing.spawn(work, nprocs=torch.cuda.device_count())
            scale, spawned = 2, {"num_workers": 1, "multiprocessing_context": "spawn"}
            print(*torch.utils.data.DataLoader(Items([0]), **spawned))
            print(*torch.utils.data.DataLoader([3], collate_fn=lambda b: b, **spawned))
    """)
    done, report = reported("run", "--device", "cpu", main)
    assert done.stdout == "cuda:0\ncuda:0\ntensor([2])\n[3]\n", done.stderr
    found = [(Path(r["file"]).name, r["code"]) for r in report["repairs"]]
    assert found == [("child.py", "cuda"), ("main.py", "cuda"), *[("main.py", "child-process")] * 2]


def test_a_loaders_workers_see_what_the_program_has_set():
    script("size = 1\nfixed = 5\nclass Config:\n    size = 1", "settings.py")
    main = script("""
        import settings, torch
        from torch.utils.data import DataLoader, get_worker_info
        class OfModule(list):
            def __getitem__(self, at): return settings.size
        class OfClass(list):
            def __getitem__(self, at): return settings.Config.size
        class Fixed(list):
            def __getitem__(self, at): return settings.fixed + (get_worker_info() is not None)
        if __name__ == "__main__":
            settings.size, settings.Config.size = 10, 20
            for kind in OfModule, OfClass, Fixed:
                print(*DataLoader(kind([0]), num_workers=1))
            prepare = lambda _: get_worker_info().dataset.append(2)
            print(*DataLoader([1], 2, num_workers=1, worker_init_fn=prepare))
            with torch.autocast("cuda", enabled=torch.cuda.is_available()):
                torch.ones(1).cuda()
    """)
    done, _ = reported("rehearse", "--repair", main)
    assert done.stdout == "tensor([10])\ntensor([20])\ntensor([6])\ntensor([1, 2])\n", done.stderr
    assert "Under autocast" in done.stderr


def test_a_child_has_the_settings_that_it_would_have_on_linux():
    script("size = 1\ntable = {'a': 1}\nclass Config:\n    size = 1", "settings.py")
    main = script("""
        import multiprocessing
        model, is_loaded = None, False
        def load():
            global model, is_loaded
            if not is_loaded:
                model, is_loaded = object(), True
            return model is not None
        def work():
            import settings
            return settings.size, settings.table["a"], settings.Config.size, late, load()
        def plain():
            import settings
            return settings.size
        if __name__ == "__main__":
            import settings, torch
            settings.size, settings.table["a"], settings.Config.size, late = 2, 3, 4, 5
            load()
            with multiprocessing.Pool(1) as pool:
                print(*pool.apply(work))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(plain))
    """)
    done = run("rehearse", "--repair", main)
    assert done.stdout == "2 3 4 5 True\n1\n", done.stderr


def test_rehearse_goes_past_a_question_for_cuda_and_groups_what_one_edit_cures():
    main = script("""
        import torch
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(0)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.ones(1).to(device)
        torch.ones(1).double().to(device)
        fixed = torch.device("cuda:0")
        torch.ones(1).to(fixed)
        torch.zeros(1, device=fixed)
    """)
    done, report = reported("rehearse", main)
    found = [(f["code"], f["line"], f["cause"]) for f in report["findings"]]
    assert found == [
        ("never-used-mps", 5, ""),
        ("float64", 7, ""),
        ("cuda", 9, "main.py:8"),
        ("cuda", 10, "main.py:8"),
    ]
    assert done.stderr.count("blocker[cuda]") == 1 and "chosen at main.py:8" in done.stderr


def test_a_child_that_is_forked_cannot_use_the_device():
    main = script("""
        import multiprocessing, torch
        x = torch.ones(1).to("mps")
        for work in (lambda: torch.ones(x.shape) + 1), (
            lambda: x + 1
        ):
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start(), child.join()
    """)
    _, report = reported("rehearse", main)
    assert [(f["code"], f["line"]) for f in report["findings"]] == [("child-process", 5)]


def test_like_repairs_are_listed_together():
    done = run("run", script("import torch\ntorch.ones(1).cuda()\ntorch.ones(2).cuda()"))
    assert done.stderr.count("repaired[") == 1 and "main.py:3: torch.ones(2)" in done.stderr


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    cells = [{"cell_type": "markdown", "source": "# Title"}, *code]
    Path("own.ipynb").write_text(json.dumps({"cells": cells}), "utf-8-sig")
    return "own.ipynb"


def test_a_notebook_is_run_and_its_places_are_cells():
    cells = "%matplotlib inline\nimport torch", "\nprint(torch.ones(1).cuda().device)", "1 / 0"
    done, report = reported("run", notebook(*cells))
    ((file, cell, line),) = [(r["file"], r["cell"], r["line"]) for r in report["repairs"]]
    assert (done.returncode, done.stdout) == (1, "cuda:0\n")
    assert (Path(file).name, cell, line) == ("own.ipynb", 3, 2)
    assert "own.ipynb:cell 3:2" in done.stderr and "own.ipynb:cell 4:1\n    1 / 0" in done.stderr


@pytest.mark.parametrize(("cells", "cause"), [([], "no cell"), (["!ls"], "pip install ipython")])
def test_a_notebook_that_cannot_be_run_says_why(cells, cause):
    if cells and find_spec("IPython"):
        pytest.skip("IPython is here")
    done = run("run", notebook(*cells))
    assert done.returncode == 2 and cause in done.stderr


def test_one_line_turns_the_repairs_on():
    code = "import ckptconv; made = ckptconv.repair('cpu')\nimport torch\n"
    code += "print(torch.ones(1).cuda().device, len(made.repairs), ckptconv.repair() is made)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("cuda:0 1 True\n", "")
