"""ckptconv.diff, against torch's own arithmetic."""

import json
import math
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file
from support import plain_pickle, run, save
from torch import nn

import ckptconv


def diff(a, b, **options):
    return ckptconv.diff(save(a, "a.pt"), save(b, "b.pt"), **options)


def test_added_removed_and_changed():
    a, b = torch.randn(5, 7), torch.randn(5, 7)
    b[0] = a[0]
    result = diff({"same": a, "old": a, "w": a}, {"same": a, "new": a, "w": b})
    assert (result.added, result.removed, result.identical) == (["new"], ["old"], 1)
    (row,) = result.changed
    error = (a.double() - b.double()).abs()
    assert (row.path, row.mismatched, result.equal) == ("w", 28, False)
    assert row.max_abs_error == error.max().item()
    assert row.max_rel_error == (error / a.abs()).max().item()


def test_across_formats_and_strides():
    value = {"w": torch.rand(700, 300).t(), "n": torch.tensor(3), "none": torch.ones(0)}
    save_file({k: v.contiguous() for k, v in value.items()}, "a.safetensors")
    others = save(value, "b.pt", "cuda:0"), save(value, "c.pt", legacy=True)
    for other in (*others, plain_pickle(value, "d.pkl")):
        result = ckptconv.diff("a.safetensors", other)
        assert (result.equal, result.identical) == (True, 3)
    value["w"][-1, -1] += 1
    assert ckptconv.diff("a.safetensors", save(value, "b.pt")).changed[0].mismatched == 1


def test_a_conversion_differs_by_what_its_report_says():
    source = save({"w": torch.randn(99, dtype=torch.float64)}, "in.pt")
    report = ckptconv.convert(source)
    (row,), (change,) = ckptconv.diff(source, report.output).changed, report.changes
    assert (row.dtype_a, row.dtype_b) == ("float64", "float32")
    assert (row.max_abs_error, row.max_rel_error) == (change.max_abs_error, change.max_rel_error)
    result = ckptconv.diff(source, report.output, rtol=1e-7)
    assert (result.equal, len(result.within_tolerance)) == (True, 1)


def test_a_checkpoint_against_its_state_dict():
    model = nn.Linear(2, 2)
    result = diff({"model": model, "optimizer": {"m": torch.ones(1)}}, model.state_dict())
    assert (result.equal, result.compared, result.identical) == (True, "state-dict", 2)


@pytest.mark.parametrize(("atol", "rtol"), [(0.5, 0), (0, 0.5), (0.2, 0.3)])
def test_tolerances(atol, rtol):
    a, b = torch.randn(2, 200, dtype=torch.float64)
    expected = int((~torch.isclose(b, a, atol=atol, rtol=rtol)).sum())
    assert diff(a, b, atol=atol, rtol=rtol).changed[0].mismatched == expected


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_bad_tolerances(bad):
    with pytest.raises(ckptconv.OptionError):
        diff({}, {}, atol=bad)


def test_nan_and_infinity():
    a = torch.tensor([math.nan, math.inf, math.nan, math.inf, 1.0, 0.0])
    b = torch.tensor([math.nan, math.inf, 1.0, -math.inf, math.inf, 9.0])
    assert diff(a, a).equal
    result = diff(a, b, atol=1, rtol=1)
    assert json.loads(result.to_json())["changed"][0]["mismatched"] == 4


def test_a_complex_nan_does_not_hide_its_other_half():
    a, b = (torch.tensor([complex(math.nan, imag)]) for imag in (1, 2))
    assert diff(a, a).equal
    assert not diff(a, b).equal


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.float16, torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.complex128),
        *(torch.bool, torch.int8, torch.uint8, torch.uint16, torch.int64),
    ],
)
def test_each_kind_of_number(dtype):
    a, b = torch.tensor([1, 0, 1]).to(dtype), torch.tensor([1, 1, 0]).to(dtype)
    (row,) = diff(a, b).changed
    assert (row.mismatched, row.max_abs_error) == (2, 1)


def test_integers_beyond_float64():
    (row,) = diff(torch.tensor([2**62, -5]), torch.tensor([2**62 + 1, -5])).changed
    assert (row.mismatched, row.max_abs_error) == (1, 1)


def test_shapes_and_dtypes():
    assert diff(torch.ones(2, 3), torch.ones(3, 2), atol=9).changed[0].mismatched is None
    assert diff(torch.ones(2), torch.ones(2).half()).changed[0].mismatched == 0


def test_flags_that_change_values():
    z = torch.randn(3, dtype=torch.complex64)
    assert not diff(z, z.conj()).equal
    assert diff(z.conj().resolve_conj(), z.conj()).equal


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized():
    eye = torch.eye(2)
    assert diff(eye.to_sparse(), eye.to_sparse()).equal
    assert not diff(eye.to_sparse(), eye.flip(0).to_sparse()).equal
    a, b = (torch.quantize_per_tensor(eye * s, s, 0, torch.qint8) for s in (0.5, 0.25))
    assert torch.equal(a.int_repr(), b.int_repr())
    assert diff(a, a).equal
    assert not diff(a, b).equal


def test_every_name_of_a_tie_is_compared():
    tied = dict.fromkeys(map(str, range(100)), torch.ones(1))
    assert diff(tied, {key: torch.ones(1) for key in tied}).identical == 100
    assert diff(tied, dict(list(tied.items())[:99])).removed == ["99"]


def test_it_streams():
    size = 48 << 20
    a, b = (save(torch.full((size // 4,), n / 2), f"{n}.pt") for n in (1, 2))
    tracemalloc.start()
    try:
        assert ckptconv.diff(a, b).changed[0].mismatched == size // 4
        assert tracemalloc.get_traced_memory()[1] < size // 2
    finally:
        tracemalloc.stop()


def test_exit_codes():
    a, b = save(torch.ones(1), "a.pt"), save(torch.zeros(1), "b.pt")
    assert [run("diff", a, other).returncode for other in (a, b)] == [0, 1]
    result = run("diff", a, "missing.pt")
    assert result.returncode == 2
    assert "missing.pt" in result.stderr
