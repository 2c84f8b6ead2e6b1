"""Generated object graphs, with cycles, sharing, views and every dtype, against real torch."""

import collections
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import MPS_CASTS, assert_bits, assert_converted, load, save

import ckptconv
from ckptconv._streaming import engine, tiles

TYPED = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.complex128, torch.complex64, torch.bool, torch.uint8),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
]
DTYPES = [*TYPED, torch.uint16, torch.uint32, torch.uint64, *list(MPS_CASTS)[2:]]


class Holder:
    pass


@st.composite
def views(draw, dtypes=DTYPES):
    """A few views of one storage."""
    dtype = draw(st.sampled_from(dtypes) | st.just(torch.float64))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    base = torch.rand(400, dtype=torch.complex128, generator=generator) * 100
    base = (base if dtype.is_complex else base.real.contiguous()).to(dtype)
    found = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.integers(0, 5), max_size=3))
        stride = [draw(st.sampled_from([0, 1, 2, 5, 25])) for _ in shape]
        view = base.as_strided(shape, stride, draw(st.integers(0, 50)))
        view = draw(st.sampled_from([view, base, view.clone(), view.conj()])).detach()
        if dtype in (torch.float64, torch.float32) and draw(st.booleans()):
            view = draw(st.sampled_from([torch.nn.Parameter, torch.Tensor.requires_grad_]))(view)
        found.append(view)
    return found


@st.composite
def graphs(draw, dtypes=DTYPES, objects=True):
    """Containers are made first and filled afterwards, so any may hold any other."""
    kinds = [list, dict, collections.OrderedDict, *[Holder] * objects]
    containers = [kind() for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=5))]
    tensors = [t for group in draw(st.lists(views(dtypes), min_size=1, max_size=3)) for t in group]
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
    leaves = st.sampled_from(tensors) | st.sampled_from(containers) | scalars
    values = leaves | st.lists(leaves, max_size=4).map(tuple) if objects else leaves
    for container in containers:
        for key, value in draw(st.dictionaries(st.text("ab.", max_size=3), values)).items():
            if isinstance(container, list):
                container.append(value)
            else:
                (container if isinstance(container, dict) else vars(container))[key] = value
    return [*containers, *tensors]


def converted(value, convert=None, **saving):
    with tempfile.TemporaryDirectory() as folder:
        source = save(value, Path(folder, "in.pt"), **saving)
        report = ckptconv.convert(source, **(convert or {}))
        yield source, report


@given(graphs(), st.sampled_from([2, 4]), st.sampled_from([None, "cuda:1", "mps"]))
def test_zip_graphs(value, protocol, device):
    for source, report in converted(value, pickle_protocol=protocol, device=device):
        expected = load(source, map_location="cpu")
        assert_converted(load(report.output), expected)
        assert_converted(load(report.output, mmap=True), expected)
        assert ckptconv.check(report.output).ready


@given(graphs(TYPED))
def test_legacy_graphs(value):
    for source, report in converted(value, legacy=True):
        assert_converted(load(report.output), load(source))


@given(graphs(objects=False))
def test_weights_only_survives_and_the_cpu_target_casts_nothing(value):
    for source, report in converted(value, {"target": "cpu"}):
        assert report.weights_only
        assert_converted(load(report.output, weights_only=True), load(source), casts={})


@given(st.lists(views(), min_size=1, max_size=3), st.sampled_from(["pt", "safetensors"]))
def test_state_dicts_through_tiny_chunks_and_tiles(groups, kind):
    named = {f"t{n}": t for n, t in enumerate(t for group in groups for t in group)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "CHUNK", 64)
        patch.setattr(engine, "SMALL", 32)
        patch.setattr(tiles, "_TILE_BYTES", 64)
        patch.setattr(tiles, "_GAP_BYTES", 8)
        for _, report in converted(named, {"format": kind, "state_dict": True}):
            result = load_file(report.output) if kind == "safetensors" else load(report.output)
            assert set(result) == set(named)
            for name, tensor in named.items():
                assert_bits(result[name], tensor.to(MPS_CASTS.get(tensor.dtype, tensor.dtype)))
