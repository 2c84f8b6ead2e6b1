"""Files that are sound, but are not a model that runs."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import codes, load, save
from torch import nn

import ckptconv


def serious(source, **options):
    findings = ckptconv.check(source, **options).findings
    return [(f.code, f.severity, f.path) for f in findings if f.severity != "note"]


def test_placeholders_and_meta_tensors():
    empty, meta = torch.empty(0), torch.empty(2, 2, device="meta")
    value = {"a.weight": empty, "b.weight": empty.clone(), "c.weight": meta, "mask": meta.clone()}
    value |= {"dummy": torch.empty(0), "d.bias": torch.empty(0), "pos_weight": torch.empty(0)}
    assert sorted(serious(save(value, "in.pt"), target="cpu")) == [
        *(("no-data", "blocker", f"{name}.weight") for name in "abc"),
        ("no-data", "warning", "mask"),
    ]
    assert ckptconv.convert("in.pt", drop="*.weight").ready


def test_one_ranks_dtensors():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, ways = init_device_mesh("cpu", (2,)), {"half": Shard(0), "all": Replicate()}
        ways["summand"] = Partial()
        save(
            {k: DTensor.from_local(torch.ones(2), mesh, [way]) for k, way in ways.items()}, "in.pt"
        )
    finally:
        torch.distributed.destroy_process_group()
    assert serious("in.pt") == [("one-rank", "blocker", "half"), ("one-rank", "blocker", "summand")]
    for options in ({}, {"state_dict": True}):
        report = ckptconv.convert("in.pt", drop=["half", "summand"], verify=True, **options)
        [whole] = torch.load(report.output).values()
        assert type(whole) is torch.Tensor and whole.tolist() == [1, 1]


def test_layers_that_are_given_their_weights_are_no_placeholders():
    layer = {"linear.weight": [8], "product.weight": [0], "product.bias": [0]}
    layer |= {"product.output_mask": [4]}
    weights = {f"{n}.{name}": torch.rand(shape) for n in "01" for name, shape in layer.items()}
    assert serious(save(weights, "in.pt")) == []
    emptied = {k: torch.empty(0) if k.endswith("weight") else v for k, v in weights.items()}
    assert len(serious(save(emptied, "in.pt"))) == 4


def test_one_ranks_safetensors():
    save_file({"w": torch.ones(2)}, "in.safetensors", {"DCP_SHARDING_INFO": "{}"})
    assert serious("in.safetensors") == [("one-rank", "blocker", ".")]


@pytest.mark.parametrize(
    "value",
    [
        {"mp_world_size": 2},
        {"args": Namespace(tensor_model_parallel_size=4)},
        {"optimizer_state_dict": {"partition_count": 8}},
        {"tok_embeddings.weight": torch.ones(9, 4), "norm.weight": torch.ones(8)},
        {"layer._flat_param": torch.ones(9)},
    ],
)
def test_a_part_that_says_so(value):
    assert codes(ckptconv.check(save({"w": torch.ones(1), **value}, "in.pt"))) == ["one-rank"]


@pytest.mark.parametrize(
    ("names", "is_part"),
    [
        (["consolidated.00.pth"], False),
        (["consolidated.01.pth"], True),
        (["consolidated.00.pth", "consolidated.01.pth"], True),
        (["mp_rank_00/model_optim_rng.pt"], False),
        (["mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"], True),
        (["rank0.pt", "rank1.pt"], True),
        (["temp_rank_8.pt", "temp_rank_16.pt"], False),
    ],
)
def test_a_part_that_is_named_so(names, is_part):
    for name in names:
        Path("model", name).parent.mkdir(parents=True, exist_ok=True)
        save({"w": torch.ones(2)}, Path("model", name))
    severity = "warning" if names[0] == "rank0.pt" else "blocker"
    assert serious(f"model/{names[0]}") == [("one-rank", severity, ".")] * is_part


def test_what_mps_cannot_hold():
    rows = [torch.ones(2), torch.ones(3)]
    value = {"fits": torch.ones([1] * 16), "deep": torch.ones([1] * 17)}
    value["jagged"] = torch.nested.nested_tensor(rows, layout=torch.jagged)
    assert serious(save(value, "in.pt")) == [
        ("too-many-dimensions", "blocker", "deep"),
        ("nested-tensor", "blocker", "jagged"),
    ]
    assert serious("in.pt", target="cpu") == []


@pytest.mark.parametrize("whole", [False, True])
def test_an_optimizer_for_cuda_graphs_steps_again(whole):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    source = save({"opt": optimizer if whole else optimizer.state_dict()}, "in.pt")
    result = load(ckptconv.convert(source).output)["opt"]
    if not whole:
        optimizer.load_state_dict(result)
    resumed = result if whole else optimizer
    weight = resumed.param_groups[0]["params"][0]
    before, weight.grad = weight.detach().clone(), torch.ones(2, 2)
    resumed.step()
    assert (weight < before).all()


def test_numpy_scalars_become_numbers_only_if_that_makes_the_file_load():
    numbers = [np.float64(0.1), np.float16(0.1), np.uint64(2**64 - 1), np.int8(-3), np.True_]
    source = save({"scores": numbers, "by_class": {np.int64(3): np.float32(0.5)}}, "in.pt")
    checked = ckptconv.check(source)
    assert checked.ready and set(codes(checked)) == {"numpy-scalar"}
    assert ckptconv.convert(source, "out.pt").weights_only
    expected = {"scores": [number.item() for number in numbers], "by_class": {3: 0.5}}
    assert repr(torch.load("out.pt", weights_only=True)) == repr(expected)
    assert repr(ckptconv.load(source, "cpu")) == repr(expected)
    assert type(ckptconv.load(source, "cpu", weights_only=False)["scores"][0]) is np.float64
    assert not ckptconv.convert(save([numbers, Namespace()], "other.pt")).changes


def test_a_flattened_optimizer_stops_capturing():
    state = {"state.fc.weight.step": torch.tensor(1.0), "param_groups.fc.weight.capturable": True}
    assert load(ckptconv.convert(save(state, "in.pt")).output) == {**state, list(state)[1]: False}
