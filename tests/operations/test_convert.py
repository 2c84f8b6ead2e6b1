"""The main job, through the Python functions."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import SAMPLES, assert_bits, assert_converted, load, save

import ckptconv

sys.path.append(str(SAMPLES))
from make_samples import Model, model_code

RELEASED = Path(__file__).parents[1] / "released"


def test_the_yolo_style_sample_converts_without_its_code_and_computes_the_same():
    report = ckptconv.convert(SAMPLES / "yolo_style.pt", "out.pt")
    assert "models.yolo" not in sys.modules
    assert [c.path for c in report.changes if c.kind == "dtype"] == ["model.class_weights"]
    assert "models.yolo.Model" in report.imports and not report.weights_only
    with mock.patch.dict(sys.modules, model_code()):
        with pytest.raises(RuntimeError, match="CUDA device"):
            load(SAMPLES / "yolo_style.pt")
        result, source = load("out.pt"), load(SAMPLES / "yolo_style.pt", map_location="cpu")
    assert_converted(result, source)
    images = torch.rand(1, 3, 8, 8)
    assert_bits(*(each["model"].float().eval()(images) for each in (result, source)))


def test_safetensors_output_loads_strictly():
    ckptconv.convert(SAMPLES / "yolo_style.pt", "out.safetensors")
    assert not any(Model().load_state_dict(load_file("out.safetensors"), strict=True))


@pytest.mark.parametrize("name", ["tied_float64.pt", "training.ckpt", "legacy.pth"])
def test_samples_load_with_weights_only_and_mmap(name):
    report = ckptconv.convert(SAMPLES / name, out_dir="out")
    result = torch.load(report.output, weights_only=True, mmap=True)
    assert_converted(result, load(SAMPLES / name, map_location="cpu"))
    assert report.weights_only and report.imports == []
    assert zipfile.ZipFile(report.output).testzip() is None


def test_a_tied_tensor_is_one_change_or_shares_its_storage():
    shared = torch.randn(4, dtype=torch.float64)
    report = ckptconv.convert(save({"a": shared, "b": [shared]}, "in.pt"))
    assert [(c.path, c.aliases) for c in report.changes] == [("a", ("b.0",))]


def test_every_kind_of_tensor_is_reached():
    dense = torch.randn(4, 4, dtype=torch.float64)
    tagged = dense.clone()
    tagged.note = {"inner": dense + 1}
    value = {
        "sparse": dense.to_sparse(),
        "compressed": dense.to_sparse_csr(),
        "meta": torch.empty(2, 3, dtype=torch.complex128, device="meta"),
        "attributes": tagged,
        "buffer": torch.nn.Buffer(dense.clone()),
        "negated": dense.clone()._neg_view(),
        "scalar": dense[0, 0].clone(),
        "empty": dense[:0].clone(),
    }
    report = ckptconv.convert(source := save(value, "in.pt"), best_effort=True)
    assert_converted(load(report.output), load(source))


def test_nested_tensors_and_bare_storages():
    dense = torch.randn(4, dtype=torch.float64)
    nested = torch.nested.nested_tensor([dense, dense[:2]])
    value = {"nested": nested, "tensor": dense, "storage": dense.storage()}
    result = load(ckptconv.convert(save(value, "in.pt"), best_effort=True).output)
    assert_bits(result["nested"].unbind()[1], dense[:2].float())
    assert result["storage"].dtype is torch.float32
    assert result["storage"].data_ptr() == result["tensor"].data_ptr()


def test_wrapper_subclasses():
    from torch.testing._internal.two_tensor import TwoTensor

    inner = torch.randn(3, dtype=torch.float64)
    result = load(ckptconv.convert(save(TwoTensor(inner, inner + 1), "in.pt")).output)
    assert (type(result), result.dtype) == (TwoTensor, torch.float32)
    assert_bits(result.b, (inner + 1).float())


def test_many_storages_load_where_torch_computes_offsets():
    value = {f"t{n}": torch.randn(n + 1, dtype=torch.float64) for n in range(300)}
    report = ckptconv.convert(save(value, "in.pt"))
    with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
        result = load(report.output, mmap=True)
    assert_converted(result, value)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in result.values())


@pytest.mark.parametrize("kind", ["pt", "safetensors"])
def test_output_bytes_depend_only_on_the_source_bytes(kind):
    value = {f"t{n}": torch.randn(n * 200_000 + 1, dtype=torch.float64) for n in range(5)}
    before = save(value, "in.pt").read_bytes()
    shutil.copy("in.pt", "other name.pt")
    first, second = (ckptconv.convert(name, format=kind) for name in ("in.pt", "other name.pt"))
    assert Path(first.output).read_bytes() == Path(second.output).read_bytes()
    assert Path("in.pt").read_bytes() == before


def test_check_reads_no_tensor_data():
    source = save({"w": torch.full((9,), 1e300, dtype=torch.float64)}, "in.pt")
    report = ckptconv.check(source)
    assert (report.ready, report.convertible) == (False, True)
    assert report.changes[0].max_abs_error is report.changes[0].overflow is None
    assert ckptconv.check(source, target="cpu").ready


def test_inspect_lists_tensors_and_a_tree():
    result = ckptconv.inspect(SAMPLES / "yolo_style.pt", depth=1)
    assert result.dtypes == {"float16": 7, "int64": 1, "float64": 1}
    assert result.devices == {"cuda:0": 9}
    assert [row.path for row in result.tree] == [".", "epoch", "model", "ema", "optimizer"]
    assert (result.tensors[-1].path, result.tensors[-1].shape) == ("model.class_weights", (80,))


def test_paths_are_quoted_only_where_two_would_read_alike():
    t = torch.ones(1)
    value = {"a": {"b": t + 1}, "a.b": t + 2, "c.d": t + 3, "n": {0: t + 4, "0": t + 5}}
    paths = [info.path for info in ckptconv.inspect(save(value, "in.pt")).tensors]
    assert paths == ["a.b", '["a.b"]', "c.d", "n.0", 'n["0"]']


def test_the_report_file_is_the_report():
    report = ckptconv.convert(SAMPLES / "yolo_style.pt", "out.pt")
    stored = json.loads(Path("out.pt.report.json").read_text())
    assert stored.pop("provenance")["version"] == ckptconv.__version__
    assert stored == report.to_dict() == json.loads(report.to_json())


def test_progress_reaches_its_total():
    calls = []
    source = save({"w": torch.zeros(2 * 10**6, dtype=torch.float64)}, "in.pt")
    report = ckptconv.convert(source, progress=lambda *both: calls.append(both))
    assert len(calls) > 4 and calls == sorted(calls)
    assert calls[-1] == (Path(report.output).stat().st_size,) * 2


def test_functions_results_and_errors_can_be_pickled():
    source = save({"w": torch.tensor(1e300, dtype=torch.float64)}, "in.pt")
    results = [ckptconv.convert, ckptconv.check(source), ckptconv.inspect(source)]
    assert pickle.loads(pickle.dumps(results)) == results
    for path in (source, "missing.pt"):
        with pytest.raises(ckptconv.CheckpointError) as caught:
            ckptconv.convert(path)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), vars(copy)) == (type(caught.value), vars(caught.value))


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], ["numpy", "torch"]),
        (["convert", "--help"], ["numpy", "torch"]),
        (["convert", str(SAMPLES / "training.ckpt"), "-o", "a.pt"], ["torch"]),
        (["convert", str(SAMPLES / "training.ckpt"), "-o", "a.safetensors"], ["torch"]),
    ],
)
def test_heavy_libraries_are_not_imported(arguments, absent):
    command = [sys.executable, "-X", "importtime", "-m", "ckptconv", *arguments]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "typer" in imported and imported.isdisjoint(absent)


def test_a_report_of_schema_1_still_vouches_for_its_output():
    """tests/released holds what each format version wrote. Never regenerate it."""
    for path in (RELEASED / "1").iterdir():
        shutil.copy(path, path.name)
    stored = json.loads(Path("model.mps.pt.report.json").read_text())
    os.utime("model.mps.pt", ns=(stored["provenance"]["output_files"][""][1],) * 2)
    assert_converted(load("model.mps.pt"), load("model.pt", map_location="cpu"))
    assert ckptconv.check("model.mps.pt").ready
    fresh = ckptconv.convert("model.pt").to_dict()  # without force
    assert all(fresh[key] == stored[key] for key in stored if key != "provenance")
