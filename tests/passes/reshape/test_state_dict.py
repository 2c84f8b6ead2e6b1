"""--state-dict: which weights are taken, and what they are called."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_bits, codes, save
from torch import nn

import ckptconv


class Marked(torch.Tensor):
    pass


def odd():
    model = nn.Module()
    model.first = nn.Linear(2, 2, bias=False)
    model.register_buffer("saved", torch.rand(2, 3).t())
    model.register_buffer("unsaved", torch.rand(1), persistent=False)
    model.register_buffer("absent", None)
    model.register_module("nothing", None)
    model.late = nn.Parameter(torch.rand(1))
    model.plain = torch.rand(1)
    model.hidden = [nn.Linear(1, 1)]
    model.model = nn.Linear(1, 1)
    return model


def tied():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    return model


MODELS = {
    "odd": odd,
    "tied": tied,
    "shared": lambda: nn.Sequential(*[nn.Sequential(nn.Linear(1, 1))] * 70),
    "conv": lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)),
    "lstm": lambda: nn.LSTM(2, 2, 2, bidirectional=True),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 4),
    "parameters": lambda: nn.ParameterDict({"a": nn.ParameterList([torch.rand(1)])}),
    "parallel": lambda: nn.DataParallel(nn.Linear(1, 1)),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))),
    "fx inside": lambda: nn.Sequential(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
}


def extracted(value, **options):
    report = ckptconv.convert(save(value, "in.pt"), state_dict=True, verify=True, **options)
    is_pt = report.output.endswith(".pt")
    return torch.load(report.output, weights_only=True) if is_pt else load_file(
        report.output
    ), report


def weights(value):
    return {"w": torch.tensor([float(value)])}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["pt", "safetensors"])
@pytest.mark.parametrize("name", MODELS)
def test_a_module_gives_its_own_state_dict(name, kind):
    model = MODELS[name]().double()
    result, report = extracted(model, format=kind)
    expected = model.float().state_dict()
    assert (list(result) == list(expected)) if kind == "pt" else (set(result) == set(expected))
    assert type(result) is dict
    assert all(type(t) is torch.Tensor and not t.requires_grad for t in result.values())
    assert codes(report) == (["wrapper-prefix"] if name == "parallel" else [])
    fresh = MODELS[name]()
    fresh.load_state_dict(result, strict=True)
    for key, tensor in fresh.state_dict().items():
        assert_bits(tensor, expected[key])


def test_what_is_left_out_is_listed():
    value = {"model": odd(), "epoch": 3, "names": ["a"], "optimizer": {"state": weights(1)}}
    _, report = extracted(value)
    assert sorted(report.omitted) == [
        *("epoch", "model.hidden.0.bias", "model.hidden.0.weight", "model.plain", "model.unsaved"),
        *("names", "optimizer.state.w"),
    ]


def test_other_values_in_a_state_dict_are_listed():
    result, report = extracted({**weights(1), "a._extra_state": {"n": 1}, "names": ["a"], "n": 1})
    assert (list(result), report.omitted) == (["w"], ["a._extra_state", "names", "n"])


ORDER = ["state_dict", "model_state_dict", "model", "module", "net", "network"]
ORDER += ["params_ema", "params", "weights"]


@pytest.mark.parametrize("first", range(len(ORDER)))
def test_the_order_of_choice(first):
    empty = {key: {"n": 1} for key in ORDER[:first]}
    value = {key: weights(ORDER.index(key)) for key in reversed(ORDER[first:])}
    result, report = extracted(empty | value)
    assert (result["w"].item(), report.selected) == (first, ORDER[first])
    assert [(f.code, f.path) for f in report.findings] == [
        ("other-weights", key) for key in ORDER[first + 1 :]
    ]
    assert all(f"--select {f.path}" in f.help for f in report.findings)


def test_ema_wins_only_as_a_whole_module():
    model, ema = nn.Linear(1, 1), nn.Linear(1, 1)
    for held, chosen, rivals in [(ema, ema, 1), (ema.state_dict(), model, 1), (None, model, 0)]:
        result, report = extracted({"model": model, "ema": held})
        assert_bits(result["weight"], chosen.weight)
        assert codes(report) == ["other-weights"] * rivals
    result, report = extracted({"model": model, "ema": ema}, select="model")
    assert_bits(result["weight"], model.weight)
    assert report.findings == []


@pytest.mark.parametrize("name", ["model_ema", "ema_state_dict"])
def test_averaged_weights_are_pointed_out(name):
    result, report = extracted({name: weights(1), "model": weights(2), "schema": weights(3)})
    assert result["w"].item() == 2
    assert [(f.code, f.path) for f in report.findings] == [("other-weights", name)]


def test_wrappers_are_descended():
    result, report = extracted({"model": {"state_dict": weights(1), "step": 1}})
    assert (list(result), report.selected) == (["w"], "model.state_dict")


@pytest.mark.parametrize("extra", [{}, {"step": 1}])
@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter, lambda t: t.as_subclass(Marked)])
def test_a_flat_mapping_keeps_its_keys(wrap, extra):
    names = ["model", "weights", "", ".dot", 'a["b"]', "é\n"]
    value = {name: wrap(torch.rand(1)) for name in names}
    result, report = extracted(value | extra)
    assert (list(result), report.selected) == (names, ".")
    assert {type(tensor) for tensor in result.values()} == {torch.Tensor}


def test_otherwise_every_tensor_under_its_path():
    value = {"G": weights(1), "all": [torch.ones(1), (torch.ones(1),)], "by": {7: torch.ones(1)}}
    assert list(extracted(value)[0]) == ["G.w", "all.0", "all.1.0", "by.7"]


def test_select_dot_takes_everything():
    value = {"model": weights(1), "optimizer": weights(2)}
    assert list(extracted(value, select=".")[0]) == ["model.w", "optimizer.w"]


def test_a_lone_tensor():
    assert list(extracted(torch.ones(1))[0]) == ["tensor"]
    assert list(extracted({"a": weights(1)}, select="a.w")[0]) == ["w"]


@pytest.mark.parametrize(
    ("value", "code"),
    [
        ({"a.w": torch.ones(1), "a": weights(1)}, "name-collision"),
        ({1: torch.ones(1), "1": torch.ones(1)}, "name-collision"),
        ({"epoch": 1}, "no-tensors"),
    ],
)
def test_refusals(value, code):
    with pytest.raises(ckptconv.OptionError) as caught:
        extracted(value)
    assert caught.value.code == code


def test_ties_stay_in_a_pt_file():
    result, _ = extracted(tied().double())
    assert result["0.weight"].data_ptr() == result["1.weight"].data_ptr()


def test_modules_whose_code_shapes_their_keys_get_a_warning():
    hooked = nn.Linear(1, 1)
    hooked.register_state_dict_pre_hook(print)
    lazy = nn.Linear(1, 1)
    lazy.bias = nn.UninitializedParameter()
    _, report = extracted(nn.Sequential(hooked, nn.Linear(1, 1), lazy))
    assert [(f.code, f.path) for f in report.findings] == [
        ("state-dict-uncertain", "0"),
        ("state-dict-uncertain", "2"),
    ]


class TupleState(nn.Linear):
    def __getstate__(self):
        return 1, vars(self)


def quantized_weights():
    weight = torch.quantize_per_tensor(torch.ones(1, 1), 1.0, 0, torch.qint8)
    return {"fc._packed_params._packed_params": (weight, torch.ones(1))}


@pytest.mark.parametrize(
    "make",
    [
        lambda: TupleState(1, 1),
        quantized_weights,
        lambda: {"a._extra_state": {"mean": torch.ones(1)}},
        lambda: {"n": torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)},
    ],
)
def test_taking_an_entry_apart_gets_a_warning(make):
    assert "state-dict-uncertain" in codes(extracted(make(), target="cpu")[1], "warning")


def test_safetensors_cannot_hold_a_sparse_tensor():
    value = {"sparse": torch.eye(2).to_sparse(), **weights(1)}
    assert extracted(value)[0]["sparse"].is_sparse
    result, report = extracted(value, format="safetensors", best_effort=True)
    assert (list(result), codes(report, "blocker")) == (["w"], ["unwritable-tensor"])
    assert not report.ready


def test_safetensors_metadata_is_kept():
    save_file({"w": torch.ones(1).double()}, "in.safetensors", {"format": "pt", "by": "me"})
    with safe_open(ckptconv.convert("in.safetensors").output, "pt") as reader:
        assert reader.metadata() == {"format": "pt", "by": "me"}
