"""What a cast or the choice of weights loses is said."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_bits, codes, found_in, load, refused, save
from torch import nn

import ckptconv

STEPS = torch.arange(64).double()


def warned(report):
    return [(f.code, f.path) for f in report.findings if f.severity != "note"]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (1.7e18 + STEPS * 1e9, None),
        (torch.cat([STEPS * 0, 1.7e9 + STEPS / 7]), None),
        (2_460_000.5 + STEPS / 99, None),
        (30_000 + STEPS.float(), "float16"),
        (torch.arange(500_000.0), "bfloat16"),
    ],
)
def test_ids_and_times(values, dtype):
    ordinary = {"w": torch.randn(64).double() * 999, "mask": torch.ones(9, 9).triu() * -10_000}
    source = save({"a": torch.ones(3).double(), "t": values, **ordinary}, "in.pt")
    if dtype is None:
        assert found_in(refused(source), "blocker") == [("large-integers", "t")]
    asked = ckptconv.convert(source, dtype=dtype or "float32")
    assert warned(asked) == [("large-integers", "t")]


@pytest.mark.parametrize(
    ("name", "values", "code"),
    [
        ("timestamps", [0.001, 86_400.123, 31_536_000.456], "large-integers"),
        ("user_ids", [3, 2**40 + 1], "large-integers"),
        ("time_steps", [1.7e9 + 1], "large-integers"),
        ("total_time", [3e6 + 0.1], None),
        ("floor", [1e-100], "underflow"),
        ("jitter", [[1e-60, 0], [0, 1e-60]], "underflow"),
        ("eps", [1e-60, 1.0, 1.0], "underflow"),
        ("weight", [1e-60, 0.5, 0.25], None),
        ("bound", [1e15], None),
        ("count", [123_456_789], None),
        ("running_var", [3e7 + 0.1], None),
        ("exp_avg_sq", [1e-90], None),
    ],
)
def test_what_a_cast_may_not_destroy_unasked(name, values, code):
    source = save({name: torch.tensor(values, dtype=torch.float64)}, "in.pt")
    report = ckptconv.convert(source, best_effort=True)
    assert codes(report, "blocker") == [code] * bool(code)
    assert ckptconv.convert(source, dtype="float32").ready


def test_rounding_the_smallest_weights_to_16_bits_is_quiet():
    source = save({"weight": torch.randn(2000, 2000) * 0.002}, "in.pt")
    report = ckptconv.convert(source, dtype="float16")
    assert report.changes[0].underflow > 0 and report.findings == []


def test_tables_keep_32_bits():
    tables = {name: torch.rand(8) for name in ("rope.inv_freq", "alphas_cumprod", "betas")}
    report = ckptconv.convert(save({**tables, "w": torch.rand(8)}, "in.pt"), dtype="bf16")
    assert [(f.code, f.path) for f in report.findings][:3] == [("dtype-spared", k) for k in tables]
    result = load(report.output)
    assert result.pop("w").dtype == torch.bfloat16
    for name, table in tables.items():
        assert_bits(result[name], table)


@pytest.mark.parametrize(("old", "new"), [(torch.float64, None), (torch.float16, "float32")])
def test_nan_in_a_weight(old, new):
    nan = float("nan")
    value = {
        "fc.bias": [1, nan, nan],
        "w": [[nan]],
        "best": nan,
        "losses": [[nan]],
        "m": [[-1e999]],
    }
    source = save({k: torch.tensor(v, dtype=old) for k, v in value.items()}, "in.pt")
    report = ckptconv.convert(source, dtype=new)
    assert warned(report) == [("not-a-number", "fc.bias"), ("not-a-number", "w")]
    assert report.findings[0].message.startswith("2 values ")


def weights():
    return nn.Sequential(nn.Linear(3, 3)).state_dict()


def flattened(value, **options):
    report = ckptconv.convert(save(value, "in.pt"), "out.safetensors", force=True, **options)
    return sorted(load_file("out.safetensors")), report


def test_a_small_entry_with_a_wrappers_name_is_not_the_weights():
    names, report = flattened({"model": {**weights(), "params": {"mean": torch.ones(2)}}})
    assert names == ["0.bias", "0.weight", "params.mean"] and report.selected == "model"


def test_a_large_tensor_beside_the_model_is_not_the_weights():
    names, report = flattened({"model": weights(), "features": torch.ones(999)})
    assert names == ["0.bias", "0.weight"] and codes(report) == []
    assert report.omitted == ["model._metadata", "features"]


def test_other_networks_are_named():
    _, report = flattened({"nets": {"G": weights(), "D": nn.Linear(1, 1)}, "step": torch.ones(1)})
    assert warned(report) == [("other-weights", "nets.G"), ("other-weights", "nets.D")]
    assert "--select nets.D" in report.findings[1].help
    _, report = flattened({"net": weights(), "head": weights(), "loss": nn.NLLLoss(torch.ones(2))})
    assert warned(report) == [("other-weights", "head")]


@pytest.mark.parametrize("whole", [False, True])
def test_optimizer_state_is_taken_only_if_asked_for(whole):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    value = {"encoder": model, "solver": optimizer if whole else optimizer.state_dict()}
    names, report = flattened(value)
    assert names == ["encoder.bias", "encoder.weight"] and len(report.omitted) == 6
    assert any("exp_avg" in name for name in flattened(value, select=".")[0])


def test_a_whole_models_table_is_cast_with_a_warning():
    model = nn.Linear(2, 2)
    model.register_buffer("inv_freq", torch.rand(2))
    report = ckptconv.convert(save(model, "in.pt"), dtype="float16")
    assert warned(report) == [("coarse-table", "inv_freq")]
    assert load(report.output).inv_freq.dtype == torch.float16


def test_a_network_is_not_taken_for_an_optimizer_by_its_name():
    names, report = flattened({"optim_net": weights(), "x": torch.ones(1)})
    assert names == ["optim_net.0.bias", "optim_net.0.weight", "x"]
    assert "--select optim_net" in report.findings[0].help
