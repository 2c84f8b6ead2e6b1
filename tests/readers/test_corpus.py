"""Checkpoints that other people saved. Runs when CKPTCONV_CORPUS names a folder of them.

torch reads both sides, through an unpickler that turns all but a few names into inert stubs.
"""

import csv
import functools
import io
import os
import pickle
import re
import types
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import MPS_CASTS, assert_converted, codes, files_in

import ckptconv

CORPUS = Path(os.environ.get("CKPTCONV_CORPUS", "")).absolute()
if not os.environ.get("CKPTCONV_CORPUS"):
    pytest.skip("set CKPTCONV_CORPUS to a folder with MANIFEST.tsv", allow_module_level=True)

with (CORPUS / "MANIFEST.tsv").open(encoding="utf-8", newline="") as _file:
    ROWS = list(csv.DictReader(_file, delimiter="\t"))


class Stub:
    """Stands for any class or function, and records what the pickle does with it."""

    dump_patches = False  # torch asks this of a module class whose source was saved

    def __new__(cls, *args, **kwargs):
        self = super().__new__(cls)
        self.args, self.kwargs, self.states, self.added = args, kwargs, [], []
        return self

    def __call__(self, *args):
        return Stub(self, *args)

    def __setstate__(self, state):
        self.states.append(state)

    def __setitem__(self, key, value):
        self.added.append((key, value))

    def append(self, item):
        self.added.append(item)

    def extend(self, items):
        self.added.extend(items)


def stub(module, name):
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
    return _stub(module, name)


@functools.cache
def _stub(module, name):
    return type(name, (Stub,), {"__module__": f"stub.{module}"})


def encoded(text, _encoding):
    data = text.encode("latin1")
    return read_archive(io.BytesIO(data)) if data.startswith(b"PK\x03\x04") else data


ALLOWED = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": encoded,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch.storage._load_from_bytes": lambda data: read_torch(io.BytesIO(data)),
    "torch._tensor._rebuild_from_type_v2": lambda make, cls, args, state: (make(*args), cls, state),
    **{
        f"torch._utils._rebuild_{name}": getattr(torch._utils, f"_rebuild_{name}")
        for name in ("tensor", "tensor_v2", "tensor_v3", "parameter", "qtensor", "sparse_tensor")
    },
    **{
        f"torch.{name}": value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype | torch.qscheme)
    },
    **{
        f"{module}.{kind}{holder}": getattr(torch, kind + holder)
        for module in ("torch", "torch.cuda")
        for kind in ("Double", "Float", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
        for holder in ("Tensor", "Storage")
    },
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return ALLOWED.get(f"{module}.{name}") or stub(module, name)


INERT = types.ModuleType("inert")
INERT.Unpickler = Unpickler
INERT.load = lambda file, **options: Unpickler(file, **options).load()


def read_torch(file):
    return torch.load(file, "cpu", INERT, weights_only=False, encoding="latin1")


def read_archive(file):
    """Every pickle of a zip. `torch.load` would hand TorchScript to `torch.jit.load`."""
    reader = torch._C.PyTorchFileReader(file)

    def read_pickle(name):
        @functools.cache
        def storage(_tag, dtype, key, _location, count):
            size = count * torch._utils._element_size(dtype)
            record = reader.get_storage_from_record(f"{name}/{key}", size, torch.UntypedStorage)
            return torch.storage.TypedStorage(
                wrap_storage=record.untyped_storage(), dtype=dtype, _internal=True
            )

        def persistent_load(identifier):
            tag, cls, *rest = identifier
            return storage(tag, torch.serialization.StorageType(cls.__name__).dtype, *rest)

        unpickler = Unpickler(io.BytesIO(reader.get_record(f"{name}.pkl")))
        unpickler.persistent_load = persistent_load
        return unpickler.load()

    names = ("data", "constants", "traced_inputs")
    return {name: read_pickle(name) for name in names if reader.has_record(f"{name}.pkl")}


def read(path, container):
    if container == "safetensors":
        return dict(sorted(load_file(path).items()))
    with path.open("rb") as file:
        if container == "pickle":
            return INERT.load(file, encoding="latin1")
        return read_archive(file) if container == "torchscript" else read_torch(file)


def tensors_in(root):
    """Every tensor, in an order that the structure fixes."""
    found, seen, todo = [], set(), deque([root])
    while todo:
        value = todo.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, dict):
            todo.extend((*value.keys(), *value.values()))
        elif isinstance(value, list | tuple | set | frozenset):
            todo.extend(value)
        elif isinstance(value, Stub):
            todo.append(vars(value))
    return found


def contents(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


@pytest.fixture(params=ROWS, ids=lambda row: row["file"])
def row(request):
    path = CORPUS / request.param["file"]
    if not path.exists():
        pytest.skip("the manifest lists this file, but the folder lacks it")
    return request.param | {"path": path}


def target_of(row):
    return "cpu" if "converts for cpu" in row["expected"] else "mps"


def casts_of(row):
    return MPS_CASTS if target_of(row) == "mps" else {}


def test_gives_what_the_manifest_expects(row, tmp_path):
    path, expected = row["path"], row["expected"]
    if expected.startswith("exit 2"):
        cause = re.search(r"\((\S+)", expected)[1]
        for call in (ckptconv.check, ckptconv.inspect, lambda p: ckptconv.convert(p, "out")):
            with pytest.raises(ckptconv.ReadError, match=cause):
                call(path)
        assert files_in(tmp_path) == []
        return
    if expected.startswith("exit 1"):
        with pytest.raises(ckptconv.NotReady) as caught:
            ckptconv.convert(path, "out")
        assert set(codes(caught.value.report, "blocker")) == {re.search(r"\((\w+)", expected)[1]}
        assert not ckptconv.check(path).convertible
        assert files_in(tmp_path) == []

    target, container = target_of(row), row["container"]
    assert ckptconv.inspect(path).format == container
    before = ckptconv.check(path, target=target)
    assert before.convertible
    if row["float64 storages"] != "0" or row["device tags"] not in ("cpu", "mps", "mps:0", "-"):
        assert not before.ready

    output = tmp_path / "out"
    report = ckptconv.convert(path, output, target=target)
    assert report.ready
    assert ckptconv.check(output, target=target).ready
    assert set(ckptconv.inspect(output).devices) <= {"cpu"}
    source, actual = read(path, container), read(output, container)
    for key in (change.path for change in report.changes if change.kind == "number"):
        dtype, data = source[key].args
        data = data.encode("latin1") if isinstance(data, str) else data
        source[key] = np.frombuffer(data, dtype.args[0]).item()
    assert len(tensors_in(source)) >= int(row["float64 storages"])
    assert tensors_in(source) or row["device tags"] == "-"
    assert_converted(tensors_in(actual), tensors_in(source), casts_of(row))
    assert_converted(actual, source, casts_of(row))


def test_weights_go_to_safetensors(row, tmp_path):
    path, output = row["path"], tmp_path / "out.safetensors"
    if row["expected"].startswith("exit 2"):
        with pytest.raises(ckptconv.ReadError):
            ckptconv.convert(path, output)
        return
    source = tensors_in(read(path, row["container"]))
    if not source:
        with pytest.raises(ckptconv.OptionError, match="no weights"):
            ckptconv.convert(path, output)
        return
    dense = [t for t in source if t.layout == torch.strided and not t.is_quantized]
    try:
        ckptconv.convert(path, output, target=target_of(row))
    except ckptconv.NotReady as error:
        assert len(dense) < len(source)
        assert "safetensors cannot hold" in error.message
        return

    casts, actual = casts_of(row), load_file(output)
    cast = [t.detach().to(casts.get(t.dtype, t.dtype)) for t in dense]
    assert actual
    known = set(map(contents, cast))
    assert [name for name, tensor in actual.items() if contents(tensor) not in known] == []
