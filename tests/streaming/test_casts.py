"""Casts match torch bit for bit, and their statistics are true."""

import math

import pytest
import torch
from safetensors.torch import load_file
from support import MPS_CASTS, assert_bits, codes, files_in, load, save

import ckptconv
from ckptconv._streaming.files import DiskFile

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, *list(MPS_CASTS)[2:]]
TARGETS = FLOATS[1:4]


def every_value(dtype):
    """All 8- and 16-bit codes; for wider types, random bits and each rounding boundary."""
    if dtype.itemsize <= 2:
        codes_ = torch.arange(1 << 8 * dtype.itemsize, dtype=torch.int32)
        return codes_.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    parts = [torch.randint(0, 256, (1 << 19,), dtype=torch.uint8).view(dtype)]
    for narrow in (torch.float16, torch.bfloat16):
        steps = every_value(narrow).double()
        middle = ((steps[:-1] + steps[1:]) / 2).to(dtype)
        parts += [middle, middle.nextafter(middle * 2), middle.nextafter(middle * 0)]
    return torch.cat([*parts, torch.tensor([-0.0, 65519.9, 65520, 3.4028235e38], dtype=dtype)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_bits_match_torch_through_float32(dtype, target):
    values = every_value(dtype)
    tame = values.float().abs() < 65520  # chunks of only these take the quick path
    bits = values.view(torch.uint8).reshape(len(values), -1)
    source = {"all": values, "tame": bits[tame].reshape(-1).view(dtype)}
    report = ckptconv.convert(save(source, "in.pt"), dtype=target, on_overflow="inf")
    for name, tensor in load(report.output).items():
        assert_bits(tensor, source[name].float().to(target))


@pytest.mark.parametrize("size", [50, 700_000])
@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("target", TARGETS)
def test_statistics(dtype, target, size):
    source = {name: torch.randn(size, dtype=dtype) * scale for name, scale in [("a", 1), ("b", 90)]}
    source["b"][:4] = torch.tensor([0, math.nan, math.inf, -math.inf])
    report = ckptconv.convert(save(source, "in.pt"), dtype=target)
    assert len(report.changes) == (0 if dtype is target else 2)
    for change in report.changes:
        exact = source[change.path].double()
        exact = exact[exact.isfinite() & (exact != 0)]
        cast = exact.float().to(target).double()
        error = (cast - exact).abs()
        assert change.max_abs_error == pytest.approx(error.max().item(), rel=1e-6, abs=0)
        assert change.max_rel_error == pytest.approx((error / exact.abs()).max().item(), rel=1e-6)
        assert (change.overflow, change.underflow) == (0, (cast == 0).sum().item())


def too_large():
    values = torch.tensor([1.0, 1e300, -1e300, math.inf], dtype=torch.float64)
    return save({"a": values, "fine": values[:1].clone(), "b": values * 1j}, "in.pt")


def test_overflow_is_refused_naming_every_tensor():
    with pytest.raises(ckptconv.NotReady) as caught:
        ckptconv.convert(too_large())
    assert [(f.code, f.path) for f in caught.value.report.findings if f.severity == "blocker"] == [
        ("overflow", "a"),
        ("overflow", "b"),
    ]
    assert files_in(".") == ["in.pt"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("policy", ["clamp", "inf"])
def test_overflow_policies(policy, target):
    report = ckptconv.convert(too_large(), on_overflow=policy, dtype=target)
    edge = torch.finfo(target).max if policy == "clamp" else math.inf
    assert load(report.output)["a"].tolist() == [1.0, edge, -edge, math.inf]
    assert report.ready and report.changes[0].overflow == 2
    assert "overflow" in codes(report, "warning")
    assert "Infinity" not in report.to_json()


@pytest.mark.parametrize("size", [3, 300_000])
def test_underflow_is_counted_and_blocks_when_nothing_is_left(size):
    values = torch.ones(size, dtype=torch.float64)
    values[:3] = torch.tensor([1e-300, 0, -1e-60], dtype=torch.float64)
    report = ckptconv.convert(save({"a": values}, "in.pt"), best_effort=True)
    assert (codes(report), report.changes[0].underflow) == (["underflow"] * (size == 3), 2)
    assert report.ready == (size > 3)


def test_statistics_cover_only_what_each_tensor_spans():
    base = torch.tensor([1e300, 0.5, 0.25, 0.1, 1e300], dtype=torch.float64)
    report = ckptconv.convert(save({"exact": base[1:3], "rounded": base[2:4]}, "in.pt"))
    errors = {change.path: change.max_abs_error for change in report.changes}
    assert errors == {"exact": 0, "rounded": pytest.approx(1.49e-9, rel=1e-3)}


def test_overflow_between_a_views_elements_is_explained():
    table = torch.tensor([[1, 1e300], [2, 1e300]], dtype=torch.float64)
    report = ckptconv.convert(save({"a": table[:, 0]}, "in.pt"), on_overflow="clamp")
    assert "skips some of its storage" in report.findings[0].message
    assert load(report.output)["a"].tolist() == [1, 2]


@pytest.mark.parametrize("shape", [(37, 330, 301), (2, 1024, 2048)])
@pytest.mark.parametrize("order", [(2, 0, 1), (1, 2, 0), (2, 1, 0)])
def test_a_large_permuted_tensor_reaches_safetensors(order, shape):
    whole = torch.randn(shape, dtype=torch.float64).permute(order)
    source = {"whole": whole, "part": whole[1:, ::2]}
    report = ckptconv.convert(save(source, "in.pt"), format="safetensors")
    for name, tensor in source.items():
        assert_bits(load_file(report.output)[name], tensor.float())


def test_columns_are_not_read_a_value_at_a_time(monkeypatch):
    table = torch.randn(200_000, 16, dtype=torch.float64)
    source = {"one": table[:, 5], "two": table[:, :2]}
    reads, read_into = [], DiskFile.read_into
    monkeypatch.setattr(DiskFile, "read_into", lambda *args: reads.append(read_into(*args)))
    report = ckptconv.convert(save(source, "in.pt"), format="safetensors")
    assert ckptconv.diff("in.pt", report.output, rtol=1e-7).equal
    assert 0 < len(reads) < 100
    for name, tensor in source.items():
        assert_bits(load_file(report.output)[name], tensor.float())
