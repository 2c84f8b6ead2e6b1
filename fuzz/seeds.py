"""Small valid inputs for each target. Run as a program, it writes them into a corpus folder."""

import argparse
import collections
import gzip
import io
import json
import pathlib
import pickle
import re
import struct
import sys
import tarfile
import warnings
import zipfile
from unittest import mock

import model_seeds
import numpy as np
import safetensors.torch
import torch
from targets import COMMANDS, STORAGE_BYTES, STORAGES, archive
from torch.jit import _script, _serialization

CODE = b"""class Net(Module):
  __parameters__ = ["weight", ]
  __buffers__ = []
  training : bool
  kind : int
  limit : Final[int] = 7
  def forward(self: __torch__.Net,
    x: Tensor, dtype: int=7) -> Tuple[Tensor, int]:
    _0 = __torch__.torch.nn.functional.softmax
    kind = self.kind
    y = torch.to(x, torch.device("cuda:0"), 7)
    if torch.eq(ops.prim.dtype(y), 7):
      z, n = torch.cuda(y), unchecked_cast(int, dtype)
    elif torch.gt(torch.select(x, 0, 7), -1):
      z = torch.zeros([2, 3], dtype=kind, device=torch.device("cuda", 1))
    else:
      z = _0(x, 1, 3, 7, )
    for i in range(torch.len(z)):
      w = ops.custom.op({"a": 7}["a"], 9)
    return ((self).other(z, dtype=n), 7)
"""


def filled(dtype=torch.float64):
    return torch.arange(STORAGE_BYTES // dtype.itemsize).to(dtype)


def weights():
    """A state dict that every container can hold."""
    blanks = [torch.empty(STORAGE_BYTES, dtype=torch.uint8) for _ in range(2)]
    # A legacy file lists its storages by address, and the seeds must not vary from run to run.
    first, second = sorted(blanks, key=lambda blank: str(blank.untyped_storage()._cdata))
    return {
        "weight": first.view(torch.float64).copy_(filled()).view(2, 3),
        "bias": second.view(torch.float32).copy_(filled(torch.float32)),
    }


def _without_addresses(data):
    for number, address in enumerate(dict.fromkeys(re.findall(rb"\d{8,}", data))):
        data = data.replace(address, b"%0*d" % (len(address), number))
    return data


def saved(value, legacy=False, device="cpu", **options):
    buffer = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value=device):
        torch.save(value, buffer, _use_new_zipfile_serialization=not legacy, **options)
    return buffer.getvalue()


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        names = [name for name in file.namelist() if not name.endswith("serialization_id")]
        return {name.partition("/")[2]: file.read(name) for name in names}


def without_crcs(data):
    """Torch can leave CRCs zero, and readers then skip them: so a mutation gets further."""
    return re.sub(rb"(PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", data, flags=re.DOTALL)


def tar(named):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as file:
        for name, data in named.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            file.addfile(info, io.BytesIO(data))
        end = file.offset + 2 * tarfile.BLOCKSIZE
    return buffer.getvalue()[:end]


def torch_tar():
    """`weights()` in the format of torch 0.1."""
    storages = tensors = pickle.dumps(2, 2)
    root = b"\x80\x02}("
    for key, (name, tensor) in enumerate(weights().items()):
        kind = b"Double" if tensor.dtype == torch.float64 else b"Float"
        storages += b"\x80\x02K%cX\x03\0\0\0cpuctorch\n%sStorage\n\x87." % (key, kind)
        storages += struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes()
        tensors += b"\x80\x02K%cK%cctorch\n%sTensor\n\x87." % (key + 10, key, kind)
        geometry = (*tensor.shape, *tensor.stride(), 0)
        tensors += struct.pack(f"<i4x{len(geometry)}q", tensor.dim(), *geometry)
        root += b"X%s%sK%cQ" % (struct.pack("<I", len(name)), name.encode(), key + 10)
    storages += pickle.dumps([(5, 0, 1, 2)], 2)
    return tar({"storages": storages, "tensors": tensors, "pickle": root + b"u."})


def containers():
    """`weights()` in each container."""
    named = members(saved(weights()))
    flat = safetensors.torch.save(weights(), {"format": "pt"})
    legacy = _without_addresses(saved(weights(), legacy=True))
    return {
        "zip": saved(weights()),
        "deflated": archive(named, compression=zipfile.ZIP_DEFLATED),
        "legacy": legacy,
        "tar": torch_tar(),
        "pickle": _without_addresses(pickle.dumps(weights(), 4)),
        "safetensors": flat,
        "gzip": gzip.compress(legacy, 0, mtime=0),
        "in-zip": archive({"model.safetensors": flat}, root=""),
        "in-tar": tar({"mod\N{LATIN SMALL LETTER E WITH GRAVE}le.pt": legacy}),
    }


def torchscript():
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _serialization.save(_script.script(torch.nn.Linear(6, 1, bias=False).double()), buffer)
    return archive({k: v for k, v in members(buffer.getvalue()).items() if "debug" not in k})


def plain_values():
    """Checkpoints that `torch.load` takes with `weights_only=True`."""
    base = filled()
    state = collections.OrderedDict({"module.weight": base.view(2, 3).t(), "module.bias": base[2:]})
    state._metadata = {"": {"version": 1}, "module": {"version": 1}}
    return [
        weights(),
        {"model": state, "epoch": 3, "optimizer": {"state": {0: [base, 0.5]}}},
        {"model": {"weight": torch.nn.Parameter(base)}, "on": (torch.device("cuda"), base.dtype)},
        [filled(torch.complex128).conj(), filled(torch.float8_e5m2), torch.Size([2]), b"ab", {1}],
        {f"layer.{n}": (filled() + n).view(2, 3) for n in range(4)} | {"a": base, "b": base[1:]},
    ]


def rich_values():
    layer = torch.nn.Linear(6, 1, bias=False).double()
    layer.grid = filled()
    layer.register_buffer("mean", filled(torch.float16))
    noted = filled()
    noted.note = "cuda:0"
    loop = [filled().untyped_storage(), torch.cuda.DoubleTensor, frozenset({(1, "a")})]
    loop.append(loop)
    indices = filled(torch.int64)
    scales = filled() + 1
    return [
        {"model": torch.nn.DataParallel(torch.nn.Sequential(layer)), "ema": layer},
        {"state_dict": {"weight": noted, "meta": torch.empty(2, device="meta").double()}},
        {"model": loop, "args": argparse.Namespace(to=pathlib.PosixPath("a"), n=np.arange(2.0))},
        {"weight": torch.sparse_coo_tensor(indices[None], filled(), (6,))},
        {"weight": torch.quantize_per_tensor(torch.ones(48), 0.5, 0, torch.qint8)},
        {"weight": torch.quantize_per_channel(torch.ones(6, 8), scales, indices, 0, torch.quint8)},
        {"model": collections.deque([collections.defaultdict(list, a=np.float64(1))])},
    ]


class _Call:
    def __init__(self, func, *args):
        self.reduced = func, args

    def __reduce__(self):
        return self.reduced


def _view(storage, dtype):
    return _Call(torch._utils._rebuild_tensor_v3, storage, 1, (3,), (1,), False, {}, dtype)


def _rare_values():
    """What other devices, old versions and other libraries write."""
    rebuild, f64, base = torch._utils, torch.float64, filled()
    raw = filled().untyped_storage()
    wrapper = torch.Tensor, f64, (2,), (1,), 0, torch.strided, torch.device("cuda"), False
    return [
        _Call(rebuild._rebuild_device_tensor_from_numpy, np.ones((2, 2)), f64, "xla:0", False),
        _Call(rebuild._rebuild_device_tensor_from_cpu_tensor, base, f64, "xla:0", False),
        _Call(rebuild._rebuild_wrapper_subclass, *wrapper),
        _Call(rebuild._rebuild_nested_tensor, base, base, base, base),
        _Call(torch.DoubleTensor, [[1.0, 2.0], [3.0, 4.0]]),
        _Call(collections.OrderedDict, [["weight", base]]),
        _Call(torch.Generator, torch.device("cuda", 1)),
        _Call(rebuild._rebuild_tensor_v3, raw, 1, (2, 2), (1, 2), False, {}, f64, {"neg": True}),
        {"a": _view(raw, f64), "b": _view(raw, torch.uint8), "weight": _view(raw, torch.float16)},
        {"weight": filled(torch.float8_e4m3fn), "scale": base, "rng": filled(torch.uint8)},
        {"state": {0: {"exp_avg": base}}, "param_groups": [{"lr": base[0]}], "bias": base[::2]},
        _Call(pathlib.WindowsPath, "C:\\", "runs"),
        _Call(torch.storage._load_from_bytes, saved(base.untyped_storage(), legacy=True)),
        without_crcs(torchscript()),
    ]


def pickles():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = [*plain_values(), *rich_values(), *({"model": v} for v in _rare_values())]
        files = [saved(value, device="cuda:0") for value in values]
        files += [saved(value, pickle_protocol=5) for value in values[1:8]]
    found = [members(data) for data in files]
    assert all(name in STORAGES for each in found for name in each if name.startswith("data/"))
    return [each["data.pkl"] for each in found] + [pickle.dumps({"a": [1.5, 2**70, "b"]}, 0)]


def scripts():
    index = {"metadata": {"total_size": 32}, "weight_map": {n: f"{n}.safetensors" for n in "ab"}}
    config = {"torch_dtype": "float64", "text_config": {"dtype": "float64"}, "layers": [1]}
    return [CODE, f"{json.dumps(index)}\0{json.dumps(config)}".encode()]


def whole_files():
    big_endian = archive(members(saved(weights())) | {"byteorder": b"big"})
    files = [*containers().values(), torchscript(), big_endian, pickle.dumps(weights(), 0)]
    mixed = members(saved([_view(raw := filled().untyped_storage(), torch.float64), raw]))
    files += [archive(mixed | {"byteorder": b"big"}), saved(plain_values()[1], legacy=True)]
    return [without_crcs(data) for data in files]


def nested():
    inner = without_crcs(saved(weights()))
    twice = pickle.dumps({"inner": inner, "dtype": torch.float64}, 3)
    return [inner, twice, *(containers()[name] for name in ("legacy", "pickle"))]


def archives():
    return [without_crcs(data) for data in model_seeds.archives(containers()["legacy"], tar)]


SEEDS = {
    "pickle": pickles,
    "container": whole_files,
    "script": scripts,
    "distributed": model_seeds.distributed,
    "quantized": model_seeds.quantized,
    "nested": nested,
    "archive": archives,
}


def write_corpus(target, folder):
    seeds = SEEDS[target]()
    for number, seed in enumerate(seeds):
        for command in range(len(COMMANDS)):
            (folder / f"seed-{number}-{command}").write_bytes(bytes([command]) + seed)


if __name__ == "__main__":
    for corpus in map(pathlib.Path, sys.argv[1:]):
        corpus.mkdir(parents=True, exist_ok=True)
        write_corpus(corpus.name, corpus)
