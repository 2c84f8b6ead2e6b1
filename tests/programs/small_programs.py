"""Small programs, each with one kind of mistake, and a way to run them in this process.

A line that ends in `# CODE: TEXT` is a fault with that code, and TEXT is the line corrected.
`# fix: TEXT` is an edit that some other line's fault calls for.
"""
# ruff: noqa: E501

import contextlib
import io
import linecache
import os
import re
import runpy
import textwrap
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

from ckptconv._programs.findings.places import Place
from ckptconv._programs.session import Session, conclude

PREAMBLE = """
import copy, threading
import numpy as np, torch
from torch import nn
torch.manual_seed(0)
def show(*values):
    print([value.tolist() if hasattr(value, "tolist") else value for value in values])
def train(model, x, steps=3, kind=torch.optim.Adam):
    optimizer = kind(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    show(*model.state_dict().values())
"""

REPAIRABLE = {
    "numpy inputs": """
        data = torch.from_numpy(np.linspace(0, 1, 12).reshape(4, 3))
        x = data.to("mps")  # float64: x = data.float().to("mps")
        train(nn.Linear(3, 2).to("mps"), x)
    """,
    "double on the device": """
        x = torch.rand(3).to("mps")
        y = x.double()  # float64: y = x
        z = x.sum(dtype=torch.float64)  # float64: z = x.sum()
        w = torch.tensor(np.ones(3), device="mps")  # float64: w = torch.ones(3, device="mps")
        v = torch.zeros_like(x, dtype=torch.float64)  # float64: v = torch.zeros_like(x)
        show(y * z + w + v)
    """,
    "other ways to float64": """
        x, half = torch.rand(3).to("mps"), torch.tensor(np.float64(0.5))
        a = x.sum() * half  # float64: a = x.sum() * half.float()
        b = x.long() / half  # float64: b = x.long() / half.float()
        c = torch.zeros_like(x, dtype=float)  # float64: c = torch.zeros_like(x)
        d = x.softmax(0, torch.float64)  # float64: d = x.softmax(0)
        torch.set_default_dtype(torch.float64)
        e = torch.arange(0.0, 3, device="mps")  # float64: e = torch.arange(3, device="mps").float()
        torch.set_default_dtype(torch.float32)
        show(a + b + c + d + e, x * half, x.sum() < half)
    """,
    "a grid, and where to split": """
        x, at = torch.rand(3).to("mps"), torch.tensor([1]).to("mps")
        rows, columns = torch.meshgrid(x, torch.ones(2), indexing="ij")  # mixed-devices: rows, columns = torch.meshgrid(x, torch.ones(2).to("mps"), indexing="ij")
        show(*(rows + columns).tensor_split(at))  # mixed-devices: show(*(rows + columns).tensor_split(at.cpu()))
    """,
    "copies into float64": """
        x, home = torch.rand(2).to("mps"), torch.zeros(4, dtype=torch.float64)
        home[:2] = x  # float64: home[:2] = x.cpu()
        home[2:].copy_(x, non_blocking=True)  # float64: home[2:].copy_(x.cpu())
        home[0] = x.sum()  # float64: home[0] = x.sum().item()
        a = torch.as_tensor(x, dtype=torch.float64, device="cpu")  # float64: a = x.cpu().double()
        b = x.to("cpu", torch.float64)  # float64: b = x.cpu().double()
        c = x.type_as(home)  # float64: c = x.cpu().type_as(home)
        d = home.new_tensor(x)  # float64: d = home.new_tensor(x.cpu())
        e = x.type(torch.DoubleTensor)  # float64: e = x.cpu().double()
        show(home, a + b + c + d + e)
    """,
    "a gradient that would be widened on its way back": """
        w = torch.ones(2, dtype=torch.float64, requires_grad=True)
        y = w.to("mps", torch.float32)  # float64: y = w.float().to("mps")
        y.square().sum().backward()
        show(w.grad)
    """,
    "a type by its name": """
        x = torch.rand(2).to("mps")
        y = torch.ones(2).long().type(x.type())  # tensor-type: y = torch.ones(2).long().type_as(x)
        show(x + y)
    """,
    "a subclass with its own way to move": """
        class Packed(nn.Parameter):
            def to(self, *args, **kwargs):
                return Packed(super().to(*args, **kwargs).data, requires_grad=False)
        w = Packed(torch.ones(2), requires_grad=False).to("mps")
        show(w.double())  # float64: show(w)
    """,
    "a double model": """
        model = nn.Linear(3, 2).double()
        model.to("mps")  # float64: model.float().to("mps")
        train(model, torch.rand(4, 3).to("mps"))
    """,
    "a hidden state": """
        lstm, x = nn.LSTM(3, 4).to("mps"), torch.rand(5, 2, 3).to("mps")
        h0 = torch.zeros(1, 2, 4)  # fix: h0 = torch.zeros(1, 2, 4, device="mps")
        out, _ = lstm(x, (h0, h0))  # mixed-devices: out, _ = lstm(x, (h0, h0))
        out.sum().backward()
        show(out, lstm.weight_hh_l0.grad)
    """,
    "a parameter left behind": """
        class Scaled(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(3, 2).to("mps")
                self.scale = nn.Parameter(torch.ones(2))
            def forward(self, x):
                return self.linear(x) * self.scale  # mixed-devices: return self.linear(x) * self.scale.to("mps")
        train(Scaled(), torch.rand(4, 3).to("mps"))
    """,
    "statistics left behind": """
        norm, x = nn.BatchNorm1d(3), torch.rand(4, 3).to("mps")
        y = norm(x)  # mixed-devices: y = norm.to("mps")(x)
        show(y + x, norm.running_mean, norm.running_var)
    """,
    "a total on the CPU": """
        total, alias = torch.zeros(3), []
        alias.append(total)
        for _ in range(3):
            total += torch.rand(3).to("mps")  # mixed-devices: total += torch.rand(3).to("mps").cpu()
        show(alias[0])
    """,
    "indices on the device": """
        table, at = torch.rand(5), torch.tensor([0, 3]).to("mps")
        picked = table[at]  # mixed-devices: picked = table[at.cpu()]
        table[at] = 7  # mixed-devices: table[at.cpu()] = 7
        show(picked, table)
    """,
    "lengths on the device": """
        from torch.nn.utils.rnn import pack_padded_sequence as pack
        x, sizes = torch.rand(3, 2, 1).to("mps"), torch.tensor([3, 2]).to("mps")
        packed = pack(x, sizes)  # mixed-devices: packed = pack(x, sizes.cpu())
        show(packed.data)
    """,
    "numpy": """
        x = torch.rand(3).to("mps")
        show(x.numpy())  # numpy: show(x.cpu().numpy())
        show(np.asarray(x))  # numpy: show(np.asarray(x.cpu()))
    """,
    "a hook": """
        weight, mask = torch.ones(2).to("mps").requires_grad_(), torch.tensor([1.0, 0.0])
        weight.register_hook(lambda g: g * mask)  # mixed-devices: weight.register_hook(lambda g: g * mask.to("mps"))
        weight.square().sum().backward()
        show(weight.grad)
    """,
    "a mask left behind": """
        attend, q = nn.functional.scaled_dot_product_attention, torch.rand(1, 2, 3, 4).to("mps")
        mask, layer = torch.ones(3, 3).tril(), nn.MultiheadAttention(4, 2).to("mps")
        show(attend(q, q, q, attn_mask=mask))  # mixed-devices: show(attend(q, q, q, attn_mask=mask.to("mps")))
        show(attend(q, q, q, mask.bool()))  # mixed-devices: show(attend(q, q, q, mask.bool().to("mps")))
        x, how = q[0, 0], {"need_weights": False, "attn_mask": mask}  # fix: x, how = q[0, 0], {"need_weights": False, "attn_mask": mask.to("mps")}
        show(layer(x, x, x, **how)[0])  # mixed-devices: show(layer(x, x, x, **how)[0])
    """,
    "a gradient left behind": """
        w, ones = torch.rand(3).to("mps").requires_grad_(), torch.ones(3)
        (g,) = torch.autograd.grad(w * w, w, ones)  # mixed-devices: (g,) = torch.autograd.grad(w * w, w, ones.to("mps"))
        (w * w).backward(ones)  # mixed-devices: (w * w).backward(ones.to("mps"))
        (w * w).sum().backward(torch.tensor(2.0))
        show(g + w.grad + w)
    """,
    "numbers that are joined": """
        loss = torch.rand(2).to("mps").sum()
        show(torch.stack([loss, torch.tensor(1.0)]))  # mixed-devices: show(torch.stack([loss, torch.tensor(1.0).to("mps")]))
    """,
    "one index left behind": """
        table = nn.Embedding(3, 2).to("mps")
        show(table(torch.tensor(1)))  # mixed-devices: show(table(torch.tensor(1).to("mps")))
    """,
    "results gathered in float64": """
        scores, x = torch.zeros(3, dtype=torch.float64), torch.rand(2).to("mps")
        x = x.double()  # float64: pass
        scores[[0, 2]] = x  # mixed-devices: scores[[0, 2]] = x.cpu().double()
        show(scores)
    """,
    "data_parallel": """
        model = nn.Linear(3, 2).cuda()  # cuda: model = nn.Linear(3, 2).to("mps")
        x = torch.rand(4, 3).to(model.weight.device)
        show(nn.parallel.data_parallel(model, x, [0]))  # cuda: show(model(x))
    """,
    "a thread": """
        def work():
            show(torch.ones(2).to("mps").numpy())  # numpy: show(torch.ones(2).to("mps").cpu().numpy())
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """,
    "CUDA throughout": """
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        model.cuda()  # cuda: model.to("mps")
        x = torch.rand(4, 3).to("cuda:0", non_blocking=True)  # cuda: x = torch.rand(4, 3).to("mps")
        x = x + torch.ones(3, device="cuda")  # cuda: x = x + torch.ones(3, device="mps")
        x = x * torch.cuda.FloatTensor([1, 2, 3])  # cuda: x = x * torch.tensor([1, 2, 3]).to("mps")
        train(model, x)
        torch.cuda.synchronize()  # cuda: pass
    """,
    "a move is a copy": """
        x = torch.zeros(2)
        y = x.cuda()  # cuda: y = x.to("mps", copy=True)
        y += 1
        show(x, y)
    """,
    "a parameter's move is a copy too": """
        layer, fixed = nn.Linear(1, 1), nn.Parameter(torch.ones(1), requires_grad=False)
        start = layer.bias.cuda().detach()  # cuda: start = layer.bias.detach().clone()
        fixed.cuda().add_(1)  # cuda: pass
        train(layer.cuda(), torch.ones(1).cuda())  # cuda: train(layer.to("mps"), torch.ones(1).to("mps"))
        show(start, fixed)
    """,
    "a move to where it is already": """
        x = torch.ones(2).cuda()  # cuda: x = torch.ones(2).to("mps")
        queue, kept = torch.zeros_like(x), []
        queue.to(x.device)[:] = x
        (queue * 1).to(x).add_(1)
        queue.cuda().add_(1)  # cuda: queue.add_(1)
        w = nn.Parameter(x * 3).cuda()  # cuda: w = nn.Parameter(x * 3)
        (w * w).sum().backward()
        w.grad.cuda().mul_(2)  # cuda: w.grad.mul_(2)
        kept.append(queue.cpu().numpy())  # fix: kept.append(queue.cpu().numpy().copy())
        queue += 1
        show(queue, kept[0], w.grad)
    """,
    "CUDA's settings": """
        torch.set_default_device("cuda")  # cuda: torch.set_default_device("mps")
        x = torch.ones(2) + torch.arange(2)
        torch.set_default_device(None)
        with torch.cuda.device(0):  # cuda: if True:
            x += torch.ones(2, pin_memory=True).to(x.device)  # fix: x += 1
        state = torch.cuda.get_rng_state()  # cuda: state = torch.get_rng_state()
        torch.rand(1, device=x.device)
        torch.cuda.set_rng_state(state)  # fix: torch.set_rng_state(state)
        torch.cuda.memory_summary()  # cuda: pass
        torch.cuda.nvtx.range_push("step")  # cuda: pass
        show(torch.cuda.initial_seed())  # cuda: show(0)
        show(x, torch.rand(1, device=x.device))
    """,
    "CUDA as the default type": """
        torch.set_default_tensor_type(torch.cuda.FloatTensor)  # cuda: torch.set_default_device("mps")
        w = torch.Tensor([1, 2])  # fix: w = torch.tensor([1.0, 2])
        kept = w.cpu()  # fix: kept = w.cpu().clone()
        w += torch.ones(2)
        torch.set_default_tensor_type(torch.FloatTensor)  # fix: torch.set_default_device(None)
        show(w, kept, torch.Tensor([3]).numpy())
    """,
    "a float64 file": """
        w = torch.rand(2, dtype=torch.float64)
        torch.save({"a": w, "b": w}, "w.pt")  # fix: torch.save(dict.fromkeys("ab", w.float()), "w.pt")
        got = torch.load("w.pt", map_location="mps")  # float64: got = torch.load("w.pt", map_location="mps")
        got["a"] += 1
        show(got["b"])
    """,
}

CORRECT = {
    "a module that follows a tensor": """
        x = torch.rand(2, 3).to("mps")
        train(nn.Linear(3, 2).double().to(x), x)
    """,
    "calls to CUDA that do nothing without it": """
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
        torch.cuda.set_rng_state_all([])
        torch.cuda.set_rng_state(torch.get_rng_state())
        torch.cuda.set_device(-2)
        with torch.cuda.device(-2):
            show(torch.rand(1).to("mps"))
    """,
    "training": """
        layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2)
        model = nn.Sequential(*layers).to("mps")
        train(model, torch.rand(2, 1, 4, 4).to("mps"))
        train(copy.deepcopy(model), torch.rand(2, 1, 4, 4).to("mps"), kind=torch.optim.SGD)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    """,
    "attention": """
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True).to("mps")
        x = torch.rand(2, 3, 4).to("mps")
        train(layer, x, kind=torch.optim.SGD)
        with torch.inference_mode():
            show(layer.eval()(x).unflatten(2, (2, 2)))
    """,
    "what may mix": """
        x = torch.rand(4).to("mps")
        x = x * torch.tensor(2.0, dtype=torch.float64)
        x[torch.tensor([0])] = 0
        x[1:3] = torch.ones(2)
        show(torch.ones(2).fill_(x.sum()))
        home = torch.zeros(4).copy_(x)
        show(x[torch.tensor([True, False, True, False])], home, x.numpy(force=True))
        show(torch.ones(2, dtype=torch.float64).to("mps", torch.float32))
    """,
    "a detour through the CPU": """
        w = torch.rand(3).to("mps").requires_grad_()
        w.cpu().double().cumsum(0).float().to("mps").sum().backward()
        show(w.grad + w)
    """,
    "packed sequences": """
        from torch.nn.utils import rnn
        packed = rnn.pack_padded_sequence(torch.rand(3, 2, 1).to("mps"), torch.tensor([3, 2]))
        out, sizes = rnn.pad_packed_sequence(nn.GRU(1, 2).to("mps")(packed)[0])
        show(out, sizes.numpy())
    """,
    "saving and loading": """
        x = torch.rand(2).to("mps")
        torch.save(x, "x.pt")
        show(torch.load("x.pt") + x, torch.load("x.pt", map_location="cpu").numpy())
    """,
    "a default device": """
        with torch.device("mps"):
            x = torch.ones(2) + torch.arange(2)
        show(x + torch.ones(2).to("mps"))
    """,
    "tracing and scripting": """
        from torch.jit._script import CompilationUnit
        from torch.jit._trace import trace
        class Gridded(nn.Conv2d):
            def forward(self, x):
                y = nn.functional.silu(super().forward(x), inplace=True)
                self.grid = torch.arange(y.shape[-1], device=y.device).float() + 1
                return y[torch.zeros(1, dtype=torch.long, device=y.device)] * self.grid
        model, x = Gridded(1, 2, 1).to("mps"), torch.rand(1, 1, 2, 2).to("mps")
        traced = trace(model, torch.ones(1, 1, 2, 2).to("mps"))
        show(traced(x) + x * model.grid, trace(lambda t: t.sin().add_(1), x)(x * 2))
        early = trace(nn.Conv2d(1, 1, 1), torch.ones(1, 1, 2, 2)).to("mps")
        show(early(x) + CompilationUnit("def f(x):\\n    return x * 2\\n").f(x))
    """,
    "copies of a generator": """
        import pickle
        first = torch.Generator("mps").manual_seed(1)
        for each in copy.deepcopy(first), pickle.loads(pickle.dumps(first)), first.clone_state():
            show(torch.rand(1, device="mps", generator=each).shape)
    """,
    "lazy modules, subclasses and torch.fx": """
        class Tagged(torch.Tensor):
            pass
        class Flat(nn.Module):
            def forward(self, x):
                return x + fixed.view(x.shape[0], -1).transpose(0, 1).permute(1, 0)
        fixed = torch.rand(6).to("mps")
        x = torch.rand(2, 3).to("mps")
        train(nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).to("mps"), x, 1, torch.optim.SGD)
        tagged = x.as_subclass(Tagged).view(6).unsqueeze(0)
        show(isinstance(tagged, Tagged) + 0, tagged.shape, tagged.size(1), tagged + fixed)
        show(torch.fx.symbolic_trace(Flat())(x))
    """,
    "gradients of its own": """
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, factor, x, number, fixed):
                return x * factor, x.cpu()
            @staticmethod
            def backward(ctx, g, _):
                return None, torch.from_numpy(g.cpu().numpy() * 2).to(g.device), torch.tensor(1.0), torch.ones(2)
        w = torch.rand(2).to("mps").requires_grad_()
        w.grad = torch.ones_like(w)
        w.register_hook(lambda g: None)
        Twice.apply(2, w, w.sum(), w.detach())[0].sum().backward()
        show(w.grad)
    """,
    "checkpointing": """
        from torch.utils.checkpoint import checkpoint
        model, x = nn.Linear(3, 3).to("mps"), torch.rand(2, 3).to("mps")
        checkpoint(model, x, use_reentrant=False).sum().backward()
        checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
        show(model.weight.grad)
    """,
}

UNREPAIRABLE = {
    "generators": """
        torch.rand(2, device="mps", generator=torch.Generator())  # generator-device: pass
        torch.rand(2, generator=torch.Generator("mps"))  # generator-device: pass
        torch.rand(2, device="mps", generator=torch.Generator("mps"))
    """,
    "gradients made on the CPU": """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, factor, x: x * factor)
            backward = staticmethod(lambda ctx, g: (None, torch.from_numpy(g.cpu().numpy() * 2)))
        w = torch.rand(2).to("mps").requires_grad_()
        w.grad = torch.ones(2)  # mixed-devices: pass
        Twice.apply(2, w * w).sum().backward()  # mixed-devices: pass
        w.register_hook(lambda g: g.cpu())
        (w * w).sum().backward()  # mixed-devices: pass
        torch.optim.SGD([w]).step()
    """,
    "a random state on the device": """
        torch.save(torch.get_rng_state(), "state.pt")
        torch.set_rng_state(torch.load("state.pt", map_location="mps"))  # mixed-devices: pass
    """,
    "a view as float64": """
        x = torch.zeros(2).to("mps").view(torch.float64)  # float64: pass
        x + x
    """,
    "a kernel's limit": """
        lstm = nn.LSTM(2, 4, proj_size=2).to("mps")
        lstm(torch.ones(1, 1, 2).to("mps"))  # kernel-limit: pass
    """,
}
if not hasattr(torch.mps, "_initialized"):
    REPAIRABLE["dropout in a checkpoint"] = """
        from torch.utils.checkpoint import checkpoint
        net, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to("mps"), torch.rand(4).to("mps").requires_grad_()
        a = checkpoint(net, x, use_reentrant=False)  # checkpoint-random: a = net(x)
        b = checkpoint(net, a, use_reentrant=True)  # checkpoint-random: b = net(a)
        c = checkpoint(net[0], b, use_reentrant=False)
        c.square().sum().backward()
        show(x.grad, torch.rand(1, device="mps"))
    """
if torch.__version__ < "2.16":
    REPAIRABLE["attention with dropout"] = """
        attend, q = nn.functional.scaled_dot_product_attention, torch.rand(1, 2, 4, 8).to("mps")
        mask, live = torch.ones(4, 4).tril().bool().to("mps"), q.clone().requires_grad_()
        a = attend(q, q, q, mask, 0.5)  # kernel-limit: a = attend(live, q, q, mask, 0.5)
        with torch.no_grad(): b = attend(live, q, q, dropout_p=0.5, scale=2.0)  # kernel-limit: b = attend(live, q, q, dropout_p=0.5, scale=2.0)
        show(a, b, attend(q, q, q), attend(live, q, q, dropout_p=0.5))
    """

MISSING_KERNEL = """
    x = torch.rand(1, 1, 6, 6).to("mps")
    nn.FractionalMaxPool2d(2, output_size=3)(x)  # no-kernel: pass
"""
MARK = re.compile(r"^( *).+?  # ([\w-]+): (.+)$", re.MULTILINE)


def write(text, name="main.py"):
    Path(name).write_text(PREAMBLE + textwrap.dedent(text))
    return name


def corrected(text, device="mps"):
    return MARK.sub(r"\1\3", text).replace('"mps"', f'"{device}"')


def marks(text):
    lines = enumerate((PREAMBLE + textwrap.dedent(text)).splitlines(), 1)
    found = ((MARK.match(line), number) for number, line in lines)
    return sorted((mark[2], number) for mark, number in found if mark and mark[2] != "fix")


def places(entries):
    return sorted((entry.code, entry.line) for entry in entries)


def play(text, rehearses=True, repair_for=None):
    """The result, what the program printed, and how it ended."""
    path, printed, session = os.path.abspath(write(text)), io.StringIO(), Session()
    ending = SimpleNamespace(code=0, error=None)
    linecache.checkcache()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(printed))
        session.enter(stack, rehearses, repair_for)
        try:
            runpy.run_path(path, run_name="__main__")
        except Exception as error:
            traceback.print_exc()
            ending = SimpleNamespace(code=1, error=error)
    start = Place(path, 1) if rehearses else None
    conclude(session.result, session.faults.facts, start, succeeded=ending.code == 0)
    return session.result, printed.getvalue(), ending


def numbers(printed):
    return [float(number) for number in re.findall(r"-?\d[\d.e-]*", printed)]


def plain_numbers(text):
    """Those of the corrected program, with nothing of ours in place."""
    _, printed, ending = play(corrected(text, "cpu"), rehearses=False)
    assert ending.code == 0 and printed
    return numbers(printed)
