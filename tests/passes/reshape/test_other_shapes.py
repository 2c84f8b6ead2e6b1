"""numpy arrays as weights, and --rename."""

import numpy as np
import pytest
import torch
from support import assert_bits, load, plain_pickle, save, weights_in
from torch import nn

import ckptconv

CUBE = np.arange(24.0).reshape(2, 3, 4) / 7
ARRAYS = {
    "c": CUBE,
    "f": np.asfortranarray(CUBE),
    "k": CUBE.transpose(1, 0, 2),
    "big": CUBE.astype(">f4"),
}
ARRAYS |= {"one": np.array(0.5), "ids": np.arange(2000), "mask": CUBE > 1}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "held",
    [
        ARRAYS,
        {
            "weights": ARRAYS,
            "_optimizer_variables": [{"exp_avg": CUBE + 1}],
            "names": np.array(["a"]),
        },
        {"blobs": ARRAYS | {"c_momentum": CUBE + 1}},
    ],
)
def test_arrays_are_the_weights_of_a_file_without_tensors(held, protocol):
    source = plain_pickle(held, "in.pkl", protocol)
    for output in ("out.safetensors", "out.pt"):
        ckptconv.convert(source, output, state_dict=True, verify=True)
        result = weights_in(output)
        assert result.keys() == ARRAYS.keys()
        for name, array in ARRAYS.items():
            assert_bits(
                result[name], torch.tensor(array.astype("f4") if array.dtype.kind == "f" else array)
            )
    assert ckptconv.convert(source, "same.pkl").tensors == 0


def test_rename_comes_last_and_the_first_rule_wins():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    state = nn.DataParallel(model).state_dict()
    optimizer = {"state": {0: {"exp_avg": torch.ones(1)}}, "param_groups": []}
    source = save({"model": state, "optimizer": optimizer, "epoch": 1}, "in.pt")
    rules = ["0.*=fc.*", "*.*=norm*.*", "*=other.*"]
    report = ckptconv.convert(source, rename=rules, strip_prefix=True, drop="*.module.0.bias")
    result = load(report.output)
    assert list(result["model"])[:3] == ["fc.weight", "norm1.weight", "norm1.bias"]
    assert result["model"]._metadata["norm1"] == {"version": 2}
    assert (
        list(result) == ["model", "optimizer", "epoch"]
        and "exp_avg" in result["optimizer"]["state"][0]
    )


def test_keys_may_swap_but_not_clash_or_be_absent():
    source = save({"a": torch.zeros(1), "b": torch.ones(1)}, "in.pt")
    ckptconv.convert(source, "out.safetensors", rename={"a": "b", "b": "a"})
    assert weights_in("out.safetensors")["a"] == 1
    for rule, code in {
        "a=b": "name-collision",
        "c*=d*": "no-match",
        "a": "bad-option",
        "a=*": "bad-option",
    }.items():
        with pytest.raises(ckptconv.OptionError) as caught:
            ckptconv.convert(source, rename=rule)
        assert caught.value.code == code
