"""Many small tensors are each converted and reported, and our outputs can be read."""

import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import files_in, load, members, run, save, write_zip

import ckptconv
from ckptconv._streaming import files, kernels, small_casts
from ckptconv._tables import limits
from ckptconv._tables.dtypes import FLOAT32, FLOAT64

SHAPES = [(), (0,), (3,), (2, 3), (300,), (1, 2, 3), (2, 1, 2, 2), (70_000,)]
DTYPES = [torch.float64, torch.float64, torch.float32, torch.int64, torch.bfloat16]


def assorted(count=700):
    chance = random.Random(0)
    torch.manual_seed(0)
    kinds = (
        (chance.choices(SHAPES, [9] * 7 + [1])[0], chance.choice(DTYPES)) for _ in range(count)
    )
    return {
        f"l\N{LATIN SMALL LETTER E WITH ACUTE}.{n}.w": (torch.randn(shape).double() / 3).to(dtype)
        for n, (shape, dtype) in enumerate(kinds)
    }


def save_shards(tensors, size=200):
    Path("model").mkdir()
    names, index = list(tensors), {}
    for start in range(0, len(names), size):
        own = names[start : start + size]
        save_file({name: tensors[name] for name in own}, f"model/{start:04}.safetensors")
        index |= dict.fromkeys(own, f"{start:04}.safetensors")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": index, "z": 1}))


@pytest.mark.parametrize("held_bytes", [0, limits.MIB])
def test_each_of_many_tensors_gets_its_own_values_and_errors(monkeypatch, held_bytes):
    monkeypatch.setattr(files, "_HELD_BYTES", held_bytes)
    tensors = assorted()
    save_shards(tensors)
    report = ckptconv.convert("model", "out", dtype="float16", verify=True)
    found = {k: v for path in Path("out").glob("*.safetensors") for k, v in load_file(path).items()}
    floats = {name: t for name, t in tensors.items() if t.is_floating_point()}
    expected = tensors | {name: t.float().half() for name, t in floats.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    errors = {k: (found[k].double() - t.double()).abs().flatten() for k, t in floats.items()}
    largest = {name: max(error.tolist(), default=0) for name, error in errors.items()}
    assert {change.path: change.max_abs_error for change in report.changes} == largest
    text = Path("out/model.safetensors.index.json").read_text()
    assert text == json.dumps(json.loads(text), indent=2) + "\n"
    assert json.loads(text)["weight_map"].keys() == tensors.keys()


def test_the_report_is_the_same_json_in_every_form():
    tensors = assorted(2500)
    source = save(tensors | {"tied": next(iter(tensors.values()))}, "in.pt", device="cuda:0")
    for report in (ckptconv.check(source), ckptconv.convert(source, "out.pt")):
        assert report.to_json() == json.dumps(report.to_dict())
    stored = json.loads(Path("out.pt.report.json").read_text())
    assert stored.pop("provenance") and stored == report.to_dict()


def test_a_report_that_is_laid_out_again_still_vouches_for_its_output():
    source, path = save(assorted(50), "in.pt"), Path("out.pt.report.json")
    first = ckptconv.convert(source, "out.pt")
    assert ckptconv.convert(source, "out.pt", update=True).changes == first.changes
    assert ckptconv.convert(source, "out.pt").written
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    assert ckptconv.convert(source, "out.pt").written


def converted(source):
    return load(ckptconv.convert(source).output)


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_every_kind_of_tensor_survives_two_conversions(device):
    tensors = assorted()
    tensors |= {f"{name}.t": t.t() for name, t in tensors.items() if t.dim() == 2}
    tensors |= {f"{name}.end": t[1:] for name, t in tensors.items() if t.dim() == 1}
    tensors |= {"parameter": torch.nn.Parameter(torch.ones(3)), "grad": torch.ones(3)}
    tensors["grad"].requires_grad_()
    expected = {k: t.float() if t.dtype is torch.float64 else t for k, t in tensors.items()}
    found = converted(save(tensors, "in.pt", device=device))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found["grad"].requires_grad
    torch.testing.assert_close(converted("in.mps.pt"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_pickle_may_ask_for_any_part_of_a_tensor_again(is_reused):
    held = members(save([torch.ones(n + 1, 2) for n in range(60)], "in.pt"))
    data = held["data.pkl"]
    at = data.rindex(b"K<K\x02\x86r") + 6  # the memo slot of the last shape
    slot = data[at : at + 4]
    earlier = b"Nr" + slot + pickle.POP if is_reused else b""
    write_zip("in.pt", held | {"data.pkl": data[:2] + earlier + data[2:-1] + b"j" + slot + b"a."})
    assert converted("in.pt")[-1] == (60, 2)


EDGES = [0.0, -0.0, 1e-40, 1e-60, 2.0**24 + 1, 3.5e38, 1e300, float("inf"), float("nan")]


@pytest.mark.parametrize("edge", EDGES)
def test_a_small_cast_gives_what_the_kernels_give_or_leaves_it_to_them(edge):
    torch.manual_seed(0)
    values = torch.randn(1000, dtype=torch.float64)
    values[500] = edge
    raw, starts = values.numpy().tobytes(), [0, 500, 501]
    out, columns = kernels.Caster().cast(raw, FLOAT64, FLOAT32, starts)
    result = small_casts.cast(raw, starts)
    assert (result is not None) == (edge in (0, 1e-40))
    assert result is None or (bytes(result[0]), repr(result[1])) == (bytes(out), repr(columns))


def test_a_small_file_is_converted_without_numpy():
    tensors = {"a": torch.randn(100_000, dtype=torch.float64), "b": torch.randn(3).double() / 3}
    code = "import ckptconv, sys; ckptconv.convert('in.pt'); print('numpy' in sys.modules)"
    save(tensors, "in.pt")
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    expected = {name: tensor.float() for name, tensor in tensors.items()}
    torch.testing.assert_close(load("in.mps.pt"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("limit", "value", "output"),
    [
        ("ZIP_MEMBERS", 500, "out.pt"),
        ("PICKLE_STEPS", 5_000, "out.pt"),
        ("HEADER_TENSORS", 500, "out.safetensors"),
        ("HEADER_BYTES", 30_000, "out.safetensors"),
    ],
)
def test_an_output_that_could_not_be_read_is_not_written(monkeypatch, limit, value, output):
    save_shards(assorted())
    before = files_in(".")
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(ckptconv.ReadError, match="--max-shard-size") as raised:
        ckptconv.convert("model", output)
    assert raised.value.code == "limit" and files_in(".") == before


@pytest.mark.scale
def test_a_model_of_304_000_tensors_converts_and_its_output_can_be_read():
    Path("model").mkdir()
    index = {}
    for layer in range(4):
        file = f"model-{layer + 1:05}-of-00004.safetensors"
        names = [
            f"model.language_model.layers.{layer}.mlp.experts.{n}.down_proj.weight"
            for n in range(76_000)
        ]
        entries = {
            name: {"dtype": "F32", "shape": [1, 1], "data_offsets": [4 * n, 4 * n + 4]}
            for n, name in enumerate(names)
        }
        header = json.dumps(entries).encode()
        data = len(header).to_bytes(8, "little") + header + bytes(4 * len(names))
        Path("model", file).write_bytes(data)
        index |= dict.fromkeys(names, file)
    text = json.dumps({"weight_map": index}, indent=4)
    Path("model/model.safetensors.index.json").write_text(text)
    assert len(text) > limits.DIRECTORY_BYTES
    for output in ("out.pt", "out.safetensors"):
        assert run("convert", "model", "-o", output, "--no-report").returncode == 0
        assert json.loads(run("check", output, "--json").stdout)["tensors"] == 304_000
