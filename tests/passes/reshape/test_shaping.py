"""--select, --drop, --strip-prefix, --dtype, --keep, --dry-run and --best-effort."""

import argparse
import io
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from support import assert_bits, assert_converted, codes, files_in, load, run, save
from torch import nn

import ckptconv


def converted(value, **options):
    report = ckptconv.convert(save(value, "in.pt"), verify=True, **options)
    return load(report.output), report


def refusal(value, **options):
    with pytest.raises(ckptconv.OptionError) as caught:
        converted(value, **options)
    assert files_in(".") == ["in.pt"]
    return caught.value


def net():
    return nn.Sequential(OrderedDict(encoder=nn.Linear(2, 3), norm=nn.BatchNorm1d(3)))


def trained():
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(1e-9))
    model(torch.rand(4, 2)).pow(3).sum().mul(1e-4).backward()
    optimizer.step()
    return model, optimizer


def one(value=1.0):
    return torch.tensor([value])


def test_select_a_subtree():
    model = net()
    result, report = converted({"model": model, "other": one()}, select="model.norm")
    assert_converted(result, model.norm)
    assert report.selected == "model.norm"
    assert report.omitted == ["model.encoder.weight", "model.encoder.bias", "other"]


@pytest.mark.parametrize("path", ["state_dict.norm", "state_dict.norm."])
def test_select_a_prefix(path):
    model = net()
    state = model.state_dict()
    state["norm2.weight"] = one()
    result, _ = converted({"state_dict": state}, select=path)
    assert_converted(result, model.norm.state_dict())


def test_select_everything():
    value = {"model": {"w": one()}, "epoch": 3}
    assert_converted(converted(value, select=".")[0], value)


def test_select_by_index_number_and_quoted_key():
    value = {"a.b": one(1.0), "a": {"b": one(2.0)}, "list": [one(3.0)], "state": {0: one(4.0)}}
    for path, expected in {'["a.b"]': 1, "a.b": 2, "list.0": 3, "state.0": 4}.items():
        assert converted(value, select=path)[0].item() == expected


def test_changes_keep_the_sources_paths():
    value = {"sd": {"module.a.w": one().double(), "module.b.w": one().double()}}
    options = {"strip_prefix": True, "dtype": "float16", "keep": "sd.module.a"}
    result, report = converted(value, select="sd", **options)
    assert {k: v.dtype for k, v in result.items()} == {"a.w": torch.float32, "b.w": torch.float16}
    assert {c.path for c in report.changes} == {"sd.module.a.w", "sd.module.b.w"}


def test_drop_entries_and_attributes():
    value = {"model": net(), "args": argparse.Namespace(a=1, b=2), "optimizer": {"x": one()}}
    patterns = ["optimizer", "optimizer.x", "args.a", "*.encoder.bias"]
    result, report = converted(value, drop=patterns)
    assert list(result) == ["model", "args"]
    assert vars(result["args"]) == {"a": None, "b": 2}
    assert result["model"].encoder.bias is None
    assert report.omitted == ["model.encoder.bias", "args.a", "optimizer"]


@pytest.mark.parametrize("pattern", ["norm.*", "norm._*", "*o*"])
def test_drop_leaves_what_every_module_needs(pattern):
    model = net()
    model.norm._cache = one()
    result, report = converted(model, drop=pattern)
    assert not any(name.endswith(("training", "hooks")) for name in report.omitted)
    assert set(result.eval().state_dict()) == {
        key for key in model.state_dict() if not any(map(key.startswith, report.omitted))
    }
    for module in result.modules():
        assert all(getattr(module, n) is not None for n, v in vars(nn.Module()).items() if v == {})


def test_drop_a_prefix_of_a_flat_state_dict():
    value = {"head.w": one(), "head.b": one(), "header.w": one()}
    assert list(converted(value, drop="head")[0]) == ["header.w"]


def test_drop_inside_a_sibling_with_a_longer_name():
    value = {"ema": one(), "ema2": {"x": one(), "y": 1}}
    assert converted(value, drop=["ema", "ema2.x"])[0] == {"ema2": {"y": 1}}


def test_drop_from_a_shared_object_names_every_path():
    shared = {"x": one(), "y": 1}
    result, report = converted({"a": shared, "b": shared}, drop="a.x")
    assert result == {"a": {"y": 1}, "b": {"y": 1}}
    assert report.omitted == ["a.x", "b.x"]


def test_drop_one_name_of_a_tie():
    tied = one()
    assert_converted(converted({"a": tied, "b": tied}, drop="a")[0], {"b": tied})


def test_drop_refuses_list_items():
    assert "renumber" in refusal({"all": [one(), one()]}, drop="all.0").message


def test_drop_inside_a_checkpoint_held_as_bytes():
    inner = save({"w": one(), "secret": one()}, "inner.pt").read_bytes()
    result, _ = converted({"blob": inner}, drop="blob.secret")
    assert list(load(io.BytesIO(result["blob"]))) == ["w"]


@pytest.mark.parametrize(
    "options",
    [{"drop": "secret"}, {"select": "state_dict"}, {"state_dict": True}],
    ids=str,
)
@pytest.mark.parametrize("legacy", [False, True])
def test_dropped_data_is_really_gone(options, legacy):
    base = torch.rand(96)
    kept = {"a": base[:32], "b": base[64:], "c": base[70:90:2]}
    source = save({"state_dict": kept, "secret": base[32:64]}, "in.pt", legacy=legacy)
    output = Path(ckptconv.convert(source, verify=True, **options).output)
    for value in base[32:64]:
        assert value.numpy().tobytes() in source.read_bytes()
        assert value.numpy().tobytes() not in output.read_bytes()
    result = load(output)
    result = result.get("state_dict", result)
    for name, tensor in kept.items():
        assert_bits(result[name], tensor)
    assert result["c"].data_ptr() == result["b"][6:].data_ptr()


@pytest.mark.parametrize(
    "options",
    [{"select": "encodr"}, {"drop": "encodr"}, {"keep": "encodr.*", "dtype": "float16"}],
    ids=str,
)
@pytest.mark.parametrize("flat", [False, True])
def test_no_match_suggests_near_paths(options, flat):
    error = refusal(net().state_dict() if flat else net(), **options)
    assert error.code == "no-match"
    assert "Did you mean encoder " in error.message


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.module."])
def test_strip_prefix(prefix):
    model = wrapped = net()
    for name in reversed(prefix.split(".")[:-1]):
        wrapped = nn.ModuleDict({name: wrapped})
    result, report = converted({"state_dict": wrapped.state_dict()}, strip_prefix=True)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        net().load_state_dict(load("in.pt")["state_dict"])
    assert_converted(result["state_dict"], model.state_dict())  # _metadata too
    assert [c.to for c in report.changes] == list(model.state_dict())


def test_strip_prefix_inside_names():
    value = {"a._orig_mod._orig_mod.w": one(), "b.module.w": one(), "c_orig_mod.w": one()}
    assert list(converted(value, strip_prefix=True)[0]) == ["a.w", "b.module.w", "c_orig_mod.w"]


def test_strip_prefix_refuses_collisions():
    error = refusal({"module.w": one(), "w": one()}, strip_prefix=True)
    assert error.code == "name-collision"


def test_strip_prefix_unwraps_objects():
    model = net()
    wrapped = nn.DataParallel(nn.DataParallel(model))
    assert_converted(converted(wrapped, strip_prefix=True)[0], model)
    assert_converted(converted({"model": wrapped}, strip_prefix=True)[0], {"model": model})


def test_strip_prefix_gives_the_state_dict_of_the_unwrapped_model():
    part, own = net(), nn.ModuleDict({"module": nn.Linear(1, 1)})
    value = {"model": nn.DataParallel(nn.Sequential(nn.DataParallel(part), own))}
    result, _ = converted(value, strip_prefix=True, state_dict=True)
    assert list(result) == list(nn.Sequential(part, own).state_dict())


def test_a_compiled_model():
    model = net()
    model.plain = one()
    compiled = torch.compile(nn.DataParallel(model), backend="eager")
    result, report = converted({"model": compiled}, state_dict=True)
    assert list(result) == list(compiled.state_dict())
    assert report.omitted == ["model._orig_mod.module.plain"]
    result, _ = converted({"model": compiled}, state_dict=True, strip_prefix=True)
    assert list(result) == list(model.state_dict())
    result, report = converted(compiled, strip_prefix=True)
    assert_converted(result, model)
    assert codes(report) == ["unregistered-tensor"]


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


@pytest.mark.parametrize("target", ["mps", "cpu"])
@pytest.mark.parametrize("wanted", FLOATS[1:4])
def test_dtype_casts_as_torch_does_through_float32(wanted, target):
    values = torch.cat([torch.randn(99).double(), torch.tensor([1 + 2**-11 + 2**-40]).double()])
    floats = {str(dtype): values.to(dtype) for dtype in FLOATS}
    others = {"int": torch.arange(3), "bool": torch.ones(1).bool(), "complex": one().cfloat()}
    result, _ = converted(floats | others, dtype=wanted, target=target)
    assert_converted(result, {k: v.float().to(wanted) for k, v in floats.items()} | others)


def test_keep_still_gets_the_targets_casts():
    result, _ = converted(net().double(), dtype="float16", keep="norm")
    assert result.encoder.weight.dtype == torch.float16
    assert (result.norm.weight.dtype, result.norm.running_var.dtype) == (torch.float32,) * 2


@pytest.mark.parametrize("live", [False, True])
def test_dtype_spares_optimizer_state(live):
    model, optimizer = trained()
    state = optimizer.state_dict()
    assert not state["state"][0]["exp_avg_sq"].half().any()
    value = {"model": model, "opt": optimizer if live else state}
    result, report = converted(value, dtype="float16")
    assert any(f.code == "dtype-spared" and "exp_avg" in f.path for f in report.findings)
    assert {p.dtype for p in result["model"].parameters()} == {torch.float16}
    assert_converted(result["opt"].state_dict() if live else result["opt"], state)


def test_dtype_spares_flattened_optimizer_state():
    value = {"w": one(), "optimizer.state.w.exp_avg_sq": one(1e-12)}
    assert [t.dtype for t in converted(value, dtype="float16")[0].values()] == FLOATS[2:0:-1]


def test_dtype_spares_quantization_scales():
    scales = {"q.scale": one(), "q.weight_scale": one(), "q.weight.absmax": one()}
    value = {"q.weight": one().char(), **scales, "q.bias": one(), "norm.scale": one()}
    _, report = converted(value, dtype="float16")
    assert [c.path for c in report.changes] == ["q.bias", "norm.scale"]
    assert [(f.code, f.path) for f in report.findings] == [("dtype-spared", k) for k in scales]


def test_dtype_casts_scales_where_nothing_is_quantized():
    value = {"scales": one(), "a.weight_scale": one(), "steps": one().long(), "mask": one().bool()}
    _, report = converted(value, dtype="float16")
    assert ([c.path for c in report.changes], report.findings) == (["scales", "a.weight_scale"], [])


def test_overlapping_views_share_a_dtype_and_keep_wins():
    base = torch.rand(12)
    value = {"kept": base[:4], "touching": base[3:6], "chained": base[5:8], "apart": base[8:]}
    result, _ = converted(value, dtype="float16", keep="kept")
    for name, tensor in value.items():
        assert_bits(result[name], tensor.half() if name == "apart" else tensor)
    result["kept"][3] = 7
    assert result["touching"][0] == 7


def test_keep_one_name_of_a_tie():
    tied = torch.rand(2)
    value = {"a": tied, "b": tied, "c": tied.detach()}
    assert_converted(converted(value, dtype="float16", keep="b")[0], value)


def test_dtype_overflow_and_underflow():
    value = {"big": one(1e6), "small": one(1e-12)}
    with pytest.raises(ckptconv.NotReady) as caught:
        converted(value, dtype="float16")
    assert codes(caught.value.report) == ["overflow", "underflow"]
    assert converted(value, dtype="float16", on_overflow="clamp")[0]["big"] == 65504
    assert converted(value, dtype="float16", keep=["big", "small"])[1].findings == []


def test_dry_run_gives_the_same_report():
    source = save({"w": torch.rand(9, dtype=torch.float64), "x": one()}, "in.pt", device="cuda:0")
    dry = ckptconv.convert(source, "new/out.pt", drop="x", dry_run=True)
    assert list(Path().iterdir()) == [source]
    real = ckptconv.convert(source, "new/out.pt", drop="x")
    assert real.changes[0].max_abs_error > 0
    assert dry.to_dict() == real.to_dict() | {"written": False}


def test_dry_run_and_best_effort_exit_codes():
    huge = torch.tensor([1e300], dtype=torch.float64)
    source = save({"w": huge}, "in.pt")
    result = run("convert", source, "--dry-run")
    assert (result.returncode, "overflow" in result.stdout) == (1, True)
    assert files_in(".") == ["in.pt"]
    assert run("convert", source, "--best-effort").returncode == 0
    assert_bits(load("in.mps.pt")["w"], huge.float())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_best_effort_converts_the_rest():
    value = {"w": one().double(), "csr": torch.eye(2).double().to_sparse_csr()}
    result, report = converted(value, best_effort=True)
    assert (report.ready, codes(report, "blocker")) == (False, ["compressed-sparse"])
    assert_converted(result, value)
