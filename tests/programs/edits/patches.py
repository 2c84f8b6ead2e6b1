"""Small programs, each with its patch: `fix` must remove the lines with - and add those with +.

The helpers that a patch defines are not shown. A line that ends in `# left` keeps its fault.
"""
# ruff: noqa: E501

CHOICE = (
    '"cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"'
)

DEVICES = {
    "the choice, and its uses": f"""
        - device = torch.device("cuda")
        + device = torch.device({CHOICE})
        - model = nn.Linear(2, 1).cuda()
        + model = nn.Linear(2, 1).to(device)
        - show(model(torch.ones(2).to(device) + torch.ones(2, device="cuda:0")))
        + show(model(torch.ones(2).to(device) + torch.ones(2, device=device)))
    """,
    "cuda or cpu": """
        - a = "cuda:0" if torch.cuda.is_available() else "cpu"
        + a = "cuda:0" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        - b = "cpu" if not torch.cuda.is_available() else "cuda"
        + b = ("mps" if torch.backends.mps.is_available() else "cpu") if not torch.cuda.is_available() else "cuda"
          if torch.cuda.device_count() > 0:
              c = torch.device("cuda")
          else:
        -     c = torch.device("cpu")
        +     c = torch.device("mps" if torch.backends.mps.is_available() else "cpu")
          show(torch.ones(2).to(a) + torch.ones(2).to(b) + torch.ones(2).to(c))
    """,
    "a variable that is not sure to be the GPU": """
          device = "cpu"
          def put(x, device=None):
        -     return x.cuda()
        +     return x.to(DEVICE)
        - show(put(torch.ones(2)) + torch.ones(2).cuda())
        + show(put(torch.ones(2)) + torch.ones(2).to(DEVICE))
    """,
    "a card's number": """
          n, none = 1, None
        - a = torch.ones(2).cuda(n) + torch.ones(2).cuda(none) + torch.ones(2).cuda(0)
        + a = torch.ones(2).to(gpu_or_best(n)) + torch.ones(2).to(gpu_or_best(none)) + torch.ones(2).to(DEVICE)
        - b = a.to(f"cuda:{n}") + a.to(torch.device("cuda", n))
        + b = a.to(f"cuda:{n}" if torch.cuda.is_available() else DEVICE) + a.to(torch.device("cuda", n) if torch.cuda.is_available() else torch.device(DEVICE))
        - show(b + torch.ones(2).cuda(b.get_device()))
        + show(b + torch.ones(2).to(b.device))
    """,
    "defaults": """
          parser = argparse.ArgumentParser()
        - parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cuda")
        + parser.add_argument("--device", default=DEVICE, choices=["cuda", "mps", "cpu"], help="cuda")
          parser.add_argument("--impl", default="cuda")
        - settings = {"device": "cuda", "backend": "cuda"}
        + settings = {"device": DEVICE, "backend": "cuda"}
        - def ones(device="cuda", impl="cuda"):
        + def ones(device=DEVICE, impl="cuda"):
              return torch.ones(2, device=device) * (impl == "cuda")
        - x = ones() + ones("cuda", "cuda") + ones(os.getenv("OWN_DEVICE", "cuda"))
        + x = ones() + ones(DEVICE, "cuda") + ones(os.getenv("OWN_DEVICE", DEVICE))
          show(x + ones(settings["device"]) + ones(parser.parse_args([]).device))
    """,
    "what is harmless": """
          torch.cuda.manual_seed_all(0)
          torch.backends.cudnn.benchmark = True
          scaler = torch.amp.GradScaler("cuda")
          with torch.autocast(device_type="cuda"):
        -     x = torch.ones(2).cuda()  # x.cuda() is "cuda"
        +     x = torch.ones(2).to(DEVICE)  # x.cuda() is "cuda"
          torch.cuda.empty_cache()
          if torch.cuda.is_available():
              torch.cuda.synchronize()
          show(x, "cuda")
    """,
    "aliases and strings": """
          x = torch.ones(2)
        - if has_gpu():
        + if DEVICE != 'cpu':
        -     x = x.cuda(non_blocking=True)
        +     x = x.to(DEVICE, non_blocking=torch.cuda.is_available())
        - wait()
        + synchronize()
        - print(f"{x.to('cuda').sum()}")
        + print(f"{x.to(DEVICE).sum()}")
    """,
    "calls": """
        - torch.cuda.set_device(0)
        + if torch.cuda.is_available():
        +     torch.cuda.set_device(0)
        - name = torch.cuda.get_device_name(torch.cuda.current_device()).upper()
        + name = (torch.cuda.get_device_name(torch.cuda.current_device()) if torch.cuda.is_available() else DEVICE).upper()
        - for _ in range(1): torch.cuda.reset_peak_memory_stats()
        + for _ in range(1): torch.cuda.reset_peak_memory_stats() if torch.cuda.is_available() else None
        - with torch.cuda.device(0):
        + with torch.cuda.device(0 if torch.cuda.is_available() else -1):
        -     show(torch.ones(2).pin_memory().cuda())
        +     show(torch.ones(2).to(DEVICE))
    """,
    "a cuda() of its own": """
          class Batch:
              def cuda(self):
        -         return torch.ones(2).cuda()
        +         return torch.ones(2).to(DEVICE)
          show(Batch().cuda())
    """,
    "a probe": """
          try:
              torch.ones(1).cuda()
          except (AssertionError, RuntimeError):
              pass
        - show(torch.ones(2, device="cuda"))
        + show(torch.ones(2, device=DEVICE))
    """,
    "tensor types": """
        - cuda = True if torch.cuda.is_available() else False
        + cuda = True if DEVICE != "cpu" else False
        - Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
        + Tensor = float_tensor if cuda else torch.FloatTensor
        - x = Tensor(np.ones(2)) + Tensor(2).fill_(1) + torch.arange(2).type(Tensor)
        + x = Tensor(np.ones(2)) + Tensor(2).fill_(1) + torch.arange(2).to(Tensor())
        - y = torch.cuda.LongTensor([1, 2]) + x.type(torch.cuda.LongTensor)
        + y = torch.LongTensor([1, 2]).to(DEVICE) + x.to(DEVICE, torch.int64)
        - show(nn.Linear(2, 1).type(Tensor)(x + y))
        + show(nn.Linear(2, 1).to(Tensor())(x + y))
    """,
    "a tensor type that is asked about": """
          Tensor = torch.cuda.FloatTensor
          x = Tensor([1.0])  # left
          show(x, isinstance(x, Tensor))
    """,
    "a default tensor type": """
          torch.set_default_tensor_type(torch.cuda.FloatTensor)  # left
          show(torch.Tensor([1.0]))
    """,
    "a tensor type that is handed on": """
        - FloatTensor = torch.cuda.FloatTensor
        + FloatTensor = float_tensor
          Tensor = FloatTensor
          def noise(kind):
        -     return torch.ones(2).type(kind)
        +     return torch.ones(2).to(kind())
          show(noise(Tensor) + Tensor([1, 2]))
    """,
    "a tensor type that other files may use": """
          own = argparse.Namespace()
        - own.Tensor = torch.cuda.FloatTensor
        + own.Tensor = torch.cuda.FloatTensor if torch.cuda.is_available() else float_tensor
          show(own.Tensor([1]))
    """,
    "variables that only look like the GPU": """
          parser = argparse.ArgumentParser()
          parser.add_argument("--device", default="cpu")
          args = parser.parse_args([])
          device, dev = args.device, "dumps/dev.txt"
        - DEVICE = torch.cuda.get_device_name(0)
        + DEVICE = torch.cuda.get_device_name(0) if torch.cuda.is_available() else BEST_DEVICE
        - show(torch.ones(2).cuda())
        + show(torch.ones(2).to(BEST_DEVICE))
    """,
    "a flag that is checked": """
          parser = argparse.ArgumentParser()
        - parser.add_argument("--device", default="cuda")
        + parser.add_argument("--device", default=DEVICE)
          args = parser.parse_args([])
        - assert args.device in ("cuda", "cpu")
        + assert args.device in ("cuda", "mps", "cpu")
        - place = args.device if torch.cuda.is_available() else "cpu"
        + place = args.device if DEVICE != "cpu" else "cpu"
          show(torch.ones(2).to(place))
    """,
    "a module that may be scripted": """
          class Net(nn.Module):
              def forward(self):
                  return torch.ones(2, device="cuda")  # left
          export = lambda: torch.jit.script(Net())
          show(Net()())
    """,
    "a card that is chosen late": """
        - def ones(device="cuda"):
        + def ones(device="cuda" if torch.cuda.device_count() else "mps" if torch.backends.mps.is_available() else "cpu"):
              return torch.ones(2, device=device)
          os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        - show(ones() + torch.ones(2).cuda())
        + show(ones() + torch.ones(2).to(best_device()))
    """,
}

GUARDS = {
    "a flag": """
          no_cuda = False
        - use_gpu = not no_cuda and torch.cuda.is_available()
        + use_gpu = not no_cuda and DEVICE != "cpu"
          use_amp = torch.cuda.is_available()
        - device = torch.device("cuda" if use_gpu else "cpu")
        + device = torch.device(DEVICE if use_gpu else "cpu")
          x = torch.ones(2)
          if use_gpu:
              torch.cuda.manual_seed(0)
        -     x = x.cuda()
        +     x = x.to(device)
          show(x + torch.ones(2).to(device))
    """,
    "a choice with a flag": """
          no_cuda = False
        - device = "cuda" if torch.cuda.is_available() and not no_cuda else "cpu"
        + device = DEVICE if not no_cuda else "cpu"
          show(torch.ones(2).to(device))
    """,
    "a flag and a card's number": """
        - use_cuda = torch.cuda.is_available()
        + use_cuda = DEVICE != "cpu"
        - place = f"cuda:{0}" if use_cuda else "cpu"
        + place = (f"cuda:{0}" if torch.cuda.is_available() else DEVICE) if use_cuda else "cpu"
          x = torch.ones(2).to(place)
        - show(x + torch.ones(2))
        + show(x + torch.ones(2, device=x.device))
    """,
    "what else a flag guards": """
        - use_cuda = torch.cuda.is_available()
        + use_cuda = DEVICE != "cpu"
          HAS_CUDA = torch.cuda.is_available()
          x = torch.ones(2)
          if use_cuda:
        -     x = x.cuda()
        +     x = x.to(DEVICE)
        - if use_cuda:
        + if use_cuda and torch.cuda.is_available():
              start = torch.cuda.Event()
          def resume():
              if HAS_CUDA:
                  import cupy
        -     if use_cuda:
        +     if use_cuda and torch.cuda.is_available():
                  return torch.load("a.pt")
              else:
                  return torch.load("a.pt", map_location="cpu")
          show(x)
    """,
    "a choice that says so": """
        - if torch.cuda.is_available():
        + if DEVICE != "cpu":
        -     place = "cuda"
        +     place = DEVICE
          else:
              print("Using the CPU")
              place = "cpu"
          show(torch.ones(2).to(place))
    """,
    "a choice with more in it": """
          if torch.cuda.is_available():
              place = "cuda"
              card = torch.cuda.get_device_properties(0)
          else:
              card = None
        -     place = "cpu"
        +     place = "mps" if torch.backends.mps.is_available() else "cpu"
          show(torch.ones(2).to(place))
    """,
    "the program's own device in a test": f"""
        - device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        + device = torch.device({CHOICE})
          x = torch.ones(2)
        - if torch.cuda.is_available():
        + if device.type != "cpu":
        -     x = x.cuda()
        +     x = x.to(device)
          show(x)
    """,
    "refusals": """
        - assert torch.cuda.device_count() >= 1
        - assert torch.cuda.is_available(), "no # GPU"  # we need one
        + # we need one
        - if not torch.cuda.is_available():
        -     raise SystemExit("no GPU")
        - x = torch.ones(2).cuda()
        + x = torch.ones(2).to(DEVICE)
        - assert x.is_cuda
        + assert x.device.type == DEVICE
          show(x)
    """,
    "a tensor that follows another": """
          def step(x):
              h = torch.ones(2)
        -     if x.is_cuda:
        +     if x.device.type != "cpu":
        -         h = h.cuda()
        +         h = h.to(x.device)
              return x + h
        - show(step(torch.ones(2).cuda()), step(torch.ones(2)))
        + show(step(torch.ones(2).to(DEVICE)), step(torch.ones(2)))
    """,
    "a tensor's own device": """
        - x = torch.ones(2).cuda()
        + x = torch.ones(2).to(DEVICE)
        - name = "cuda" if x.is_cuda else "cpu"
        + name = x.device.type
        - place = torch.device("cuda") if x.is_cuda else torch.device("cpu")
        + place = x.device
          show(x + torch.ones(2, device=name) + torch.ones(2).to(place))
    """,
    "a distributed branch": """
          if "RANK" in os.environ:
              torch.distributed.init_process_group("nccl")
              torch.cuda.set_device(int(os.environ["RANK"]))
        - show(torch.ones(2).cuda())
        + show(torch.ones(2).to(DEVICE))
    """,
    "a kernel of NVIDIA's": """
          def double(x):
              if x.device.type == "cuda":
                  out = torch.empty(2).cuda()
                  return fused_kernel(x, out)
              return x * 2
        - show(double(torch.ones(2).cuda()))
        + show(double(torch.ones(2).to(DEVICE)))
    """,
    "a choice that has mps already": """
          use_cuda = torch.cuda.is_available()
          if use_cuda:
              device = "cuda"
          elif torch.backends.mps.is_available():
              device = "mps"
          else:
              device = "cpu"
        - show(torch.ones(2).to(device).numpy())
        + show(torch.ones(2).to(device).cpu().numpy())
    """,
    "a count": """
        - gpus = torch.cuda.device_count()
        + gpus = max(torch.cuda.device_count(), 1)
          if torch.cuda.device_count() > 1:
              torch.cuda.set_device(1)
        - show(torch.ones(8 // gpus).cuda())
        + show(torch.ones(8 // gpus).to(DEVICE))
    """,
}

_MAC = '  device = "mps" if torch.backends.mps.is_available() else "cpu"'

MOVES = {
    "a first state": f"""
        {_MAC}
          lstm = nn.LSTM(2, 3).to(device)
          def run(x, state):
        -     h0 = torch.zeros(1, 3)
        +     h0 = torch.zeros(1, 3, device=x.device)
              noise = torch.randn(1, 3)
        -     first, _ = lstm(x, (h0, noise))
        +     first, _ = lstm(x, (h0, noise.to(x.device)))
        -     return first + lstm(x, state)[0]
        +     return first + lstm(x, tuple(t.to(x.device) for t in state))[0]
          show(run(torch.ones(4, 2).to(device), (torch.ones(1, 3), torch.ones(1, 3))))
    """,
    "a tensor that other lines see": f"""
        {_MAC}
          x, mask = torch.ones(2).to(device), torch.ones(2)
        - y = x * (1 - mask) + torch.cat([x[:1], mask[:1]])
        + y = x * (1 - mask).to(x.device) + torch.cat([x[:1], mask[:1].to(x.device)])
          show(y, mask.numpy())
    """,
    "writes and parameters": f"""
        {_MAC}
          x, scale, totals = torch.ones(2).to(device), nn.Parameter(torch.ones(2)), torch.zeros(2)
          history, optimizer = [totals], torch.optim.SGD([scale], lr=0.1)
        - out = x * scale
        + out = x * scale.to(x.device)
        - totals += out.detach()
        + totals += out.detach().cpu()
        - totals.add_(x)
        + totals.add_(x.cpu())
        - totals[x.long()] = 5
        + totals[x.long().cpu()] = 5
          out.sum().backward()
          optimizer.step()
          show(scale, history[0])
    """,
    "statistics that are written to": f"""
        {_MAC}
          x, mean, variance = torch.rand(4, 2).to(device), torch.zeros(2), torch.ones(2)
          nn.functional.batch_norm(x, mean, variance, training=True)  # left
          show(mean)
    """,
    "what may not be a tensor": f"""
        {_MAC}
          def loss(x, weight=None):
        -     return nn.functional.cross_entropy(x, x, weight)
        +     return nn.functional.cross_entropy(x, x, weight.to(x.device) if weight is not None else weight)
          def array(value):
        -     return np.array(value)
        +     return np.array(value.cpu() if torch.is_tensor(value) else value)
          show(array(loss(torch.ones(1, 2).to(device), torch.ones(2))))
    """,
    "a flag that keeps it on the CPU": """
          parser = argparse.ArgumentParser()
          parser.add_argument("--no-cuda", action="store_true")
          model = nn.Linear(2, 1)
          if not parser.parse_args([]).no_cuda:
        -     model.cuda()
        +     model.to(DEVICE)
        - show(model(torch.ones(2)))
        + show(model(torch.ones(2, device=next(model.parameters()).device)))
    """,
    "a table": f"""
        {_MAC}
          table, t = torch.rand(9), torch.tensor([1, 4], device=device)
        - show(table[t] * t)
        + show(table[t.cpu()].to(t.device) * t)
    """,
    "lengths": f"""
        {_MAC}
          x, lengths = torch.ones(3, 2, 1).to(device), torch.tensor([3, 2]).to(device)
        - show(nn.utils.rnn.pack_padded_sequence(x, lengths).data)
        + show(nn.utils.rnn.pack_padded_sequence(x, lengths.cpu()).data)
    """,
    "a module that was left behind": f"""
        {_MAC}
          show(nn.Linear(2, 1)(torch.ones(2).to(device)))  # left
    """,
    "DataParallel": """
        - model = nn.DataParallel(nn.Linear(2, 1))
        + model = nn.DataParallel(nn.Linear(2, 1)).to(DEVICE)
        - show(model(torch.ones(2).cuda()))
        + show(model(torch.ones(2).to(DEVICE)))
        - show(model(torch.ones(2)))
        + show(model(torch.ones(2, device=DEVICE)))
    """,
    "numpy": f"""
        {_MAC}
          x = torch.ones(2).to(device)
          log = {{"losses": [x.sum(), x.mean()]}}
        - show((x + 1).numpy(), np.array(x), np.asarray(x * 2), np.mean(log["losses"]))
        + show((x + 1).cpu().numpy(), np.array(x.cpu()), np.asarray((x * 2).cpu()), np.mean([t.cpu() for t in log["losses"]]))
    """,
    "an array that shares its memory": f"""
        {_MAC}
          def clear(array):
              array[0] = 0
          x = torch.ones(2).to(device)
          clear(x.numpy())  # left
          view = x.numpy()  # left
          x += 1
          show(x, view)
    """,
    "generators": f"""
        {_MAC}
        - own = torch.Generator().manual_seed(1)
        + own = torch.Generator(device=device).manual_seed(1)
          shared = torch.Generator().manual_seed(1)
          show(torch.rand(2, generator=own, device=device), torch.rand(2, generator=shared))
          show(torch.rand(2, generator=shared, device=device))  # left
    """,
    "a type's name": f"""
        {_MAC}
          x = torch.ones(2).to(device)
        - show(torch.arange(2).type(x.type()) + x)
        + show(torch.arange(2).type_as(x) + x)
    """,
}

PRECISION = {
    "casts": f"""
        {_MAC}
          data = np.ones(2) / 3
        - a = torch.from_numpy(data).to(device).float()
        + a = torch.from_numpy(data).float().to(device)
        - b = torch.tensor(data, device=device) + torch.zeros(2, dtype=torch.float64, device=device)
        + b = torch.tensor(data, device=device, dtype=torch.float32) + torch.zeros(2, dtype=torch.float32, device=device)
        - show(a.double().sum(), b.double().cpu(), b.to("cpu", torch.float64))
        + show(a.float().sum(), b.cpu().double(), b.cpu().to("cpu", torch.float64))
    """,
    "a line that moves labels too": f"""
        {_MAC}
          for each in (torch.ones(2).double(), torch.tensor([2**40 + 1])):
        -     show(each.to(device) % 7)
        +     show(no_float64(each).to(device) % 7)
    """,
    "lines that another run may give labels": f"""
        {_MAC}
          batch = dict(x=torch.ones(2).double())
          for key in batch:
        -     batch[key] = batch[key].to(device)
        +     batch[key] = no_float64(batch[key]).to(device)
          def put(data):
        -     return torch.tensor(data, device=device)
        +     return no_float64(torch.tensor(data)).to(device)
          show(batch["x"] + put(np.ones(2)))
    """,
    "times": f"""
        {_MAC}
          show(torch.tensor([1_700_000_001.0], dtype=torch.float64).to(device))  # left
    """,
    "a module": """
          model = nn.Linear(2, 1)
          model.register_buffer("betas", torch.from_numpy(np.ones(2)))
        - show(model.cuda()(model.betas.float()))
        + show(model.float().to(DEVICE)(model.betas.float()))
    """,
    "files": """
          save({"w": torch.ones(2)}, "a.pt", "cuda:0")
          save({"w": nn.Parameter(torch.ones(2)), "best": [torch.ones(2).double()]}, "b.pt", "cuda:0")
        - a, b = torch.load("a.pt"), torch.load("b.pt", map_location="cuda")
        + a, b = torch.load("a.pt", map_location=DEVICE), move_loaded(torch.load("b.pt", map_location="cpu"), DEVICE)
        - c = torch.load("a.pt", map_location=lambda storage, _: storage.cuda())
        + c = torch.load("a.pt", map_location=DEVICE)
          show(a["w"] + b["w"] + b["best"][0] + c["w"], b["w"].is_leaf)
    """,
}

PATCHES = DEVICES | GUARDS | MOVES | PRECISION
