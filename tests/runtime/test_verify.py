"""--verify passes what is right, fails what is wrong, and runs nothing from the file."""

import collections
import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from support import Reduces, files_in, jit, pickle_zip, plain_pickle, save
from torch import nn

import ckptconv
from ckptconv._operations import convert as operation
from ckptconv._runtime import inert
from ckptconv._tables import dtypes

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
DTYPES = [d for d in dtypes.ALL if d.kind in ("float", "complex", "int") and hasattr(torch, d.name)]
MARK = torch.tensor([1.25, 2.5, 3.75, 5.0])


def noise(dtype):
    """Random bits, so NaNs, infinities and subnormals too."""
    raw = torch.randint(2 if dtype.name == "bool" else 256, (6, 64 * dtype.size)).byte()
    return raw.view(getattr(torch, dtype.name))


def script(value):
    model = nn.Linear(4, 1).double()
    model.weight.data = value["w"].reshape(1, 4)
    jit.save(jit.trace(model, torch.ones(4).double()), "in.pt")
    return "in.pt"


def sharded(value):
    os.mkdir("model")
    save_file(value, "model/model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(value, "model-00001-of-00001.safetensors")}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    return "model"


KINDS = {
    "zip": (lambda value: save(value, "in.pt", device="cuda:0"), {}),
    "legacy": (lambda value: save(value, "in.pt", legacy=True), {}),
    "safetensors": (lambda value: save(value, "in.pt"), {"format": "safetensors"}),
    "state dict": (lambda value: save(value, "in.pt"), {"state_dict": True}),
    "shards": (lambda value: save(value, "in.pt"), {"max_shard_size": 8, "output": "out"}),
    "sharded": (sharded, {}),
    "torchscript": (script, {}),
    **{f"pickle {n}": (lambda v, n=n: plain_pickle(v, "in.pkl", n), {}) for n in range(6)},
}


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_every_dtype_and_view(dtype):
    base = noise(dtype)
    value = {"w": base, "t": base.t(), "part": base[1:, ::3], "one": base[2, 5], "none": base[:0]}
    value |= {"broadcast": base[0, :1].expand(3), "column": base[:1, 3], "corner": base[:1, :1]}
    source = save(value, "in.pt")
    options = {"verify": True, "best_effort": True}  # random bits may vanish, or look like ids
    for suffix in ("pt", "safetensors") if dtype.safetensors else ("pt",):
        for policy, wanted in [("inf", None), ("clamp", None), ("clamp", "float16")]:
            options |= {"on_overflow": policy, "dtype": wanted}
            assert ckptconv.convert(source, f"out.{suffix}", **options).verified
    options |= {"on_overflow": "clamp", "dtype": "bfloat16"}
    assert ckptconv.convert(source, **options).verified


@pytest.mark.parametrize("protocol", [2, 5])
def test_unusual_tensors_and_containers(protocol):
    z, marked = torch.randn(3).cdouble() * 1j, torch.rand(2, dtype=torch.float64)
    marked.note = torch.rand(1, dtype=torch.float64)
    scales = torch.tensor([0.1, 0.2]).double()
    value = [
        *(z.conj(), torch.rand(2, dtype=torch.float64)._neg_view(), marked, nn.LSTM(1, 1).double()),
        *(torch.eye(2).double().to_sparse(), torch.eye(2).double().to_sparse_csr()),
        torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint32),
        torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.quint4x2),
        torch.quantize_per_channel(torch.rand(2, 2), scales, torch.zeros(2).long(), 0, torch.qint8),
        torch.nested.nested_tensor(
            [torch.rand(1, dtype=torch.float64), torch.rand(2, dtype=torch.float64)]
        ),
        *(torch.ones(1, device="meta"), torch.ones(2).byte().view(torch.float4_e2m1fn_x2)),
        *(collections.deque([torch.ones(1)]), collections.OrderedDict(a=torch.ones(1))),
        *({torch.ones(1): 1}, {torch.ones(1)}, frozenset({torch.ones(1)}), torch.Generator()),
        save({"w": torch.rand(1, dtype=torch.float64)}, "inner.pt").read_bytes(),
    ]
    source = save(value, "in.pt", pickle_protocol=protocol)
    assert ckptconv.convert(source, verify=True, best_effort=True).verified


def corrupting(old, new):
    """Changes the output on the disk, between writing and verifying."""
    check = operation._check_written

    def corrupt_then_check(output, path, *rest):
        files = [path] if path.is_file() else list(path.iterdir())
        (file,) = [file for file in files if old in file.read_bytes()]
        file.write_bytes(file.read_bytes().replace(old, new))
        check(output, path, *rest)

    return mock.patch.object(operation, "_check_written", corrupt_then_check)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_output_passes_until_it_is_corrupted(kind):
    write, options = KINDS[kind]
    source = write({"w": MARK.double(), "b": torch.ones(2)})
    before, good = files_in("."), MARK.numpy().tobytes()
    with corrupting(good, b"\x01" + good[1:]), pytest.raises(ckptconv.WriteError) as caught:
        ckptconv.convert(source, verify=True, **options)
    assert caught.value.code == "verify-failed"
    assert files_in(".") == before
    assert ckptconv.convert(source, verify=True, **options).verified


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"F32"', b'"I32"'), (b"[2,2]", b"[4,1]"), (b'"w"', b'"x"'), (b"[0,16]", b"[0,12]")],
)
def test_a_wrong_header_fails(old, new):
    source = save({"w": MARK.reshape(2, 2)}, "in.pt")
    with corrupting(old, new), pytest.raises(ckptconv.WriteError) as caught:
        ckptconv.convert(source, "out.safetensors", verify=True)
    assert caught.value.code == "verify-failed"


def test_the_sign_of_zero_counts():
    value = torch.tensor([7.0, -0.0])
    wrong = value.abs().numpy().tobytes()
    with (
        corrupting(value.numpy().tobytes(), wrong),
        pytest.raises(ckptconv.WriteError, match=" w "),
    ):
        ckptconv.convert(save({"w": value}, "in.pt"), "out.safetensors", verify=True)


@pytest.mark.parametrize("kind", ["zip", "pickle 0", "pickle 5"])
def test_the_pickles_code_is_never_run(kind):
    calls = [Reduces(os.mkdir, ("ran",)), Reduces(torch.save, (1, "ran"))]
    source = KINDS[kind][0]({"w": MARK.double(), "calls": calls})
    assert ckptconv.convert(source, verify=True, best_effort=True).verified
    assert not os.path.exists("ran")


@pytest.mark.parametrize("data", [b"(Vran\nios\nmkdir\n.", b"(cos\nmkdir\nVran\no."])
def test_old_ways_to_call_are_not_run(data):
    assert ckptconv.convert(pickle_zip("in.pt", data), verify=True, best_effort=True).verified
    assert not os.path.exists("ran")


def test_on_a_mac_each_tensor_is_placed_on_mps():
    to, placed = torch.Tensor.to, []

    def by_the_mps_rule(tensor, where):
        if where != "mps":
            return to(tensor, where)
        if tensor.dtype == torch.bfloat16:
            raise TypeError("BFloat16 is not supported on MPS")
        return placed.append(tensor.dtype)

    source = save({"a": MARK.double(), "b": MARK.bfloat16()}, "in.pt")
    with (
        mock.patch("torch.backends.mps.is_available", return_value=True),
        mock.patch.object(torch.Tensor, "to", by_the_mps_rule),
    ):
        ckptconv.convert(source, verify=True, target="cpu")
        assert placed == []
        ckptconv.convert(source, verify=True, dtype="float16")
        assert placed == [torch.float16] * 2
        with pytest.raises(ckptconv.WriteError, match="refuses the tensor b"):
            ckptconv.convert(source, verify=True)


def test_a_nested_storage_never_reaches_torchscript_s_loader():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("model/version", "3")
        members.writestr("model/constants.pkl", pickle.dumps(()))
    with pytest.raises(pickle.UnpicklingError, match="is a zip archive"):
        inert._nested_storage(archive.getvalue())
