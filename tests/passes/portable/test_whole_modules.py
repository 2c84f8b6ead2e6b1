"""Whole models that today's torch would not load or run as they were saved."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_bits, codes, load, members, save, write_zip
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ckptconv

IMAGE, SEQUENCE = (2, 2, 4, 4), (3, 2, 4)
OLD_LAYERS = {
    "approximate": (nn.GELU, IMAGE),
    "inplace": (nn.Hardsigmoid, IMAGE),
    "divisor_override": (lambda: nn.AvgPool2d(2), IMAGE),
    "align_corners": (lambda: nn.Upsample(scale_factor=2), IMAGE),
    "track_running_stats num_batches_tracked": (lambda: nn.BatchNorm2d(2), IMAGE),
    "norm_first activation_relu_or_gelu": (
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0),
        SEQUENCE,
    ),
    "_flat_weights _flat_weights_names": (lambda: nn.GRU(4, 4, 2), SEQUENCE),
}


@pytest.mark.parametrize("lacks", OLD_LAYERS)
def test_a_layer_gets_the_attribute_that_it_lacks(lacks):
    make, shape = OLD_LAYERS[lacks]
    model, x = nn.Sequential(make()), torch.randn(shape)
    expected = model(x)[0]
    for name in lacks.split():
        delattr(model[0], name)
    with pytest.MonkeyPatch.context() as patch:  # an RNN would make its lists again
        patch.setattr(nn.RNNBase, "_update_flat_weights", lambda _: None)
        source = save(model, "in.pt")
    with pytest.raises(AttributeError):
        load(source)(x)
    assert not ckptconv.check(source).ready
    report = ckptconv.convert(source)
    assert {change.path for change in report.changes} == {f"0.{name}" for name in lacks.split()}
    assert_bits(load(report.output)(x)[0], expected)


@pytest.mark.parametrize(
    ("layer", "lacks"),
    [
        (nn.Upsample(2, mode="bilinear"), "align_corners"),
        (nn.L1Loss(), "reduction"),
        (nn.Conv1d(1, 1, 3, padding_mode="circular"), "_reversed_padding_repeated_twice"),
    ],
)
def test_no_value_is_guessed(layer, lacks):
    delattr(layer, lacks)
    source = save({"model": layer, "w": torch.ones(1)}, "in.pt")
    assert codes(ckptconv.check(source), "blocker") == ["old-layer"]
    assert ckptconv.convert(source, state_dict=True).ready


def renamed(model, old, new):
    named = members(save(model, "today.pt"))
    assert old in named["data.pkl"]
    return write_zip("in.pt", named | {"data.pkl": named["data.pkl"].replace(old, new)})


def test_classes_that_torch_has_lost():
    model, x = nn.MultiheadAttention(4, 2), torch.randn(SEQUENCE)
    source = renamed(model, b"NonDynamicallyQuantizableLinear", b"_LinearWithBias")
    assert_bits(load(ckptconv.convert(source).output)(x, x, x)[0], model(x, x, x)[0])
    gone = ckptconv.check(renamed(nn.Tanh(), b"torch.nn.modules.activation", b"torch.legacy.nn"))
    assert codes(gone, "blocker") == ["old-layer"]
    assert codes(ckptconv.check(renamed(nn.Tanh(), b"Tanh", b"Unheard")), "blocker") == [
        "old-layer"
    ]


class OwnWrapper(nn.parallel.DistributedDataParallel):
    pass


def test_models_in_a_parallel_wrapper_load_and_run():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    parallel = nn.DataParallel(model)
    parallel.device_ids, parallel.src_device_obj = [0, 1], torch.device("cuda", 0)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        source = save([parallel, nn.parallel.DistributedDataParallel(model)], "in.pt")
        save(OwnWrapper(model), "own.pt")
    finally:
        torch.distributed.destroy_process_group()
    assert codes(ckptconv.check("own.pt"), "blocker") == ["needs-cluster"]
    assert_bits(load(ckptconv.convert("own.pt", strip_prefix=True).output)(x), model(x))
    assert not ckptconv.check(source).ready
    for wrapper in load(ckptconv.convert(source).output):
        assert_bits(wrapper(x), model(x))
        assert list(wrapper.state_dict()) == ["module.weight", "module.bias"]


def test_unwrapping_lists_what_was_set_on_the_wrapper():
    wrapper = nn.DataParallel(nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2))))
    wrapper.names = ["cat"]
    report = ckptconv.convert(save({"model": wrapper}, "in.pt"), strip_prefix=True)
    assert report.omitted == ["model.names"]
    assert type(load(report.output)["model"][0]) is nn.Linear


@pytest.mark.parametrize(
    "wrapped",
    [
        "{}.{}",
        "module.{}.{}",
        "_forward_module.{}.{}",
        "_fsdp_wrapped_module.{}._checkpoint_wrapped_module.{}",
        "module._orig_mod.{}._fsdp_wrapped_module._fpw_module.{}",
    ],
)
def test_strip_prefix_spares_a_child_named_module(wrapped):
    weights = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 2)}).state_dict()
    source = save({wrapped.format(*k.split(".")): v for k, v in weights.items()}, "in.pt")
    assert codes(ckptconv.check(source)) == ["wrapper-prefix"] * (wrapped != "{}.{}")
    report = ckptconv.convert(source, strip_prefix=True)
    assert list(load(report.output)) == list(weights) and codes(report) == ["prefix-kept"]


def test_a_wrapper_object_shows_exactly_what_to_strip():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    for value in (model, nn.DataParallel(model)):
        ckptconv.convert(save(value, "in.pt"), "out.safetensors", strip_prefix=True)
        assert set(load_file("out.safetensors")) == set(model.state_dict())


def test_dropping_from_an_rnn_removes_the_bytes_and_spares_its_lists():
    model = nn.ModuleDict({"rnn": nn.LSTM(4, 4)})
    report = ckptconv.convert(save(model, "in.pt"), "out.pt", drop="*weight*")
    assert codes(report) == ["missing-part"] * 2
    stored = b"".join(members("out.pt").values())
    assert model.rnn.weight_hh_l0.detach().numpy().tobytes() not in stored
    rnn = load("out.pt").rnn
    assert rnn._flat_weights[:2] == [None, None] and rnn._flat_weights[2] is rnn.bias_ih_l0


class Traced(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.double_cuda, self.step = nn.Linear(2, 2), step

    def forward(self, x):
        return self.step(self.double_cuda(x))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.double().cuda(1),
        lambda x: x.to("cuda:0", torch.float64),
        lambda x: x.to(torch.device("cuda", 0)),
        lambda x: x * torch.ones_like(x, dtype=torch.double, device="cuda"),
        lambda x: x.type("torch.cuda.DoubleTensor"),
    ],
)
def test_fx_code_is_rewritten(step):
    model, x = Traced(step), torch.randn(3, 2)
    source = save({"model": torch.fx.symbolic_trace(model)}, "in.pt")
    assert not ckptconv.check(source).ready
    assert_bits(load(ckptconv.convert(source).output)["model"](x), model.double_cuda(x))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.view(torch.float64),
        lambda x: x.double().view(torch.int64),
        lambda x: x.dtype == torch.double,
        lambda x: x.device.type == "cuda",
    ],
)
def test_fx_code_that_may_mean_something_else_is_a_blocker(step):
    report = ckptconv.check(save(torch.fx.symbolic_trace(Traced(step)), "in.pt"))
    assert codes(report) == ["script-literal"] and not report.changes


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRUCell])
def test_float16_dynamic_quantization(layer):
    model = nn.Sequential(layer(4, 4))
    model = torch.ao.quantization.quantize_dynamic(model, dtype=torch.float16)
    for value in (model, model.state_dict()):
        assert set(codes(ckptconv.check(save(value, "in.pt")), "blocker")) == {"quantized"}
        assert ckptconv.check("in.pt", target="cpu").ready
