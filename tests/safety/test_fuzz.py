"""Mutated files: only CheckpointError escapes, and what converts loads if its source did.

A mutated file is loaded only with `weights_only=True`, or by an unpickler with a list of names.
"""

import argparse
import collections
import functools
import io
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, assert_converted

import ckptconv

sys.path.append(str(ROOT / "fuzz"))
import mutate
import seeds
import targets

from ckptconv._tables.releases import LEGACY_BY_DEFAULT

pytestmark = pytest.mark.filterwarnings("ignore")

CONTAINERS = seeds.containers()
COMMANDS = st.integers(0, len(targets.COMMANDS) - 1)
RANDOMS = st.randoms(use_true_random=True)  # seeded by hypothesis, and even over a whole file
CLASSES = [torch.nn.Linear, torch.nn.Sequential, torch.nn.DataParallel, argparse.Namespace]
pickles = functools.cache(seeds.pickles)


class ListedNames(pickle._Unpickler):
    """For the containers that torch does not read with `weights_only=True`."""

    def find_class(self, module, name):
        return {
            ("collections", "OrderedDict"): collections.OrderedDict,
            ("torch._utils", "_rebuild_tensor_v2"): lambda *a: torch._utils._rebuild_tensor_v2(*a),
            ("torch.storage", "_load_from_bytes"): lambda data: LOADERS["legacy"](io.BytesIO(data)),
            ("torch", "DoubleStorage"): torch.DoubleStorage,
            ("torch", "FloatStorage"): torch.FloatStorage,
            ("torch", "DoubleTensor"): torch.DoubleTensor,
            ("torch", "FloatTensor"): torch.FloatTensor,
        }[module, name]


def load_weights(file, **options):
    with torch.serialization.safe_globals(CLASSES):
        return torch.load(file, weights_only=True, **options)


def load_embedded(data):
    """TorchScript is a program, so its bytes may differ, and it is not loaded."""
    if b"/constants.pkl" in data:
        return "TorchScript"
    return load_weights(io.BytesIO(data), map_location="cpu")


def load_listed(path):
    module = SimpleNamespace(__name__="listed", Unpickler=ListedNames)
    module.load = lambda file, **options: ListedNames(file, **options).load()
    return torch.load(path, pickle_module=module, weights_only=False)


def load_pickle(path):
    return ListedNames(io.BytesIO(path.read_bytes())).load()


def load_safetensors(path):
    return dict(sorted(safetensors.torch.load_file(path).items()))


LOADERS = {
    "zip": load_weights,
    "legacy": load_weights if LEGACY_BY_DEFAULT.include_installed else load_listed,
    "tar": load_listed,
    "pickle": load_pickle,
    "safetensors": load_safetensors,
}


def converted(source):
    """The report, or None after a refusal, which must say something and write nothing."""
    before = os.listdir(source.parent)
    try:
        return ckptconv.convert(source, on_overflow="inf", report=False)
    except ckptconv.CheckpointError as error:
        assert error.code and error.message
        assert os.listdir(source.parent) == before
        return None


def load_output(report):
    return LOADERS[report.output_format](Path(report.output))


def loaded(loader, source, **options):
    """A list of the one value, or an empty list if the loader refuses."""
    try:
        return [loader(source, **options)]
    except Exception:
        return []


def assert_contained(command, source):
    before = os.listdir(source.parent)
    result = targets.run_command(command, source, source.parent)
    assert result is None or json.dumps(result.to_dict())
    assert os.listdir(source.parent) == before


@pytest.mark.parametrize("container", LOADERS)
def test_each_seed_loads_and_converts(container):
    """Otherwise the tests of its mutations would compare nothing."""
    source = targets.container_source(CONTAINERS[container], Path.cwd())
    value = LOADERS[container](source)
    assert value.keys() == seeds.weights().keys()
    assert_converted(load_output(converted(source)), value)


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=80)
@given(random=RANDOMS, command=COMMANDS)
def test_mutated_container(container, random, command):
    data = mutate.mutate_bytes(seeds.without_crcs(CONTAINERS[container]), random)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        source = targets.container_source(data, Path(folder))
        assert_contained(command, source)
        if report := converted(source):
            for value in loaded(LOADERS[report.source_format], source):
                assert_converted(load_output(report), value)


@settings(max_examples=500)
@given(random=RANDOMS, command=COMMANDS)
def test_mutated_pickle(random, command):
    data = mutate.mutate_pickle(random.choice(pickles()), random, pickles())
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        source = targets.pickle_source(data, Path(folder))
        assert_contained(command, source)
        if report := converted(source):
            for value in loaded(load_weights, source, map_location="cpu"):
                assert_converted(load_output(report), value, unpack=load_embedded)


@pytest.mark.parametrize("seed", seeds.scripts(), ids=["torchscript", "shard-index"])
@given(random=RANDOMS, command=COMMANDS)
def test_mutated_text(seed, random, command):
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        source = targets.script_source(mutate.mutate_text(seed, random), Path(folder))
        assert_contained(command, source)


MUTATORS = {
    "distributed": mutate.mutate_pickle,
    "quantized": mutate.mutate_text,
    "nested": mutate.mutate_bytes,
    "archive": mutate.mutate_bytes,
}
seeds_of = functools.cache(lambda target: seeds.SEEDS[target]())


@pytest.mark.parametrize("target", MUTATORS)
def test_each_model_seed_is_understood(target):
    """Otherwise its mutations would stop at the door."""
    for seed in seeds_of(target):
        source = targets.SOURCES[target](seed, Path.cwd())
        report = ckptconv.convert(
            source,
            dry_run=True,
            dequantize=target == "quantized",
            best_effort=target == "distributed",
        )
        assert {"dtype", "dequantize"} & {change.kind for change in report.changes}


@pytest.mark.parametrize("target", MUTATORS)
@settings(max_examples=100)
@given(random=RANDOMS, command=COMMANDS)
def test_mutated_model(target, random, command):
    data = MUTATORS[target](random.choice(seeds_of(target)), random)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        assert_contained(command, targets.SOURCES[target](data, Path(folder)))
