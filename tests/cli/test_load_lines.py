"""Each line that is printed for loading an output is run, with cpu for mps."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    assert_bits,
    codes,
    jit,
    load,
    pasted,
    pickle_zip,
    plain_pickle,
    printed_code,
    save,
)

import ckptconv
from ckptconv._tables import releases

WEIGHTS = {"a": torch.arange(100).double() / 3, "b": torch.ones(100)}


@pytest.mark.parametrize(
    "flags",
    [
        ["-o", 'it\'s "odd" \\ é.pt'],
        ["-o", "out.safetensors"],
        ["-o", "out [1]", "--max-shard-size", "500"],
        ["-o", "out.pkl"],
    ],
)
def test_state_dicts(flags):
    source = (plain_pickle if "out.pkl" in flags else save)(WEIGHTS, "in.pt")
    result = pasted(source, *flags)
    assert result.keys() == WEIGHTS.keys()
    assert_bits(result["a"], WEIGHTS["a"].float())


def test_whole_models_and_torchscript():
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    jit.script(model).save("script.pt")
    for source in (save(model, "whole.pt"), "script.pt"):
        assert_bits(pasted(source)(x), model(x))
    assert_bits(ckptconv.load("script.pt", "cpu", weights_only=False)(x), model(x))


def test_strings_from_python_2():
    data = b"\x80\x02U\x02\xff\xfe."
    Path("in.pkl").write_bytes(data)
    assert pasted("in.pkl") == pasted(pickle_zip("in.pt", data)) == "\xff\xfe"


def test_an_output_that_is_not_ready_stays_off_the_gpu():
    source = save({"w": torch.ones([1] * 17)}, "in.pt")
    for name in ("out.pt", "out.safetensors"):
        assert "mps" not in printed_code(source, "-o", name, "--best-effort")


@pytest.mark.parametrize(
    ("config", "start"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "transformers.BertForMaskedLM.from_pretrained"),
        ({"_class_name": "UNet2DModel"}, "diffusers.UNet2DModel.from_pretrained"),
        (
            {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "code.Own"}},
            'transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)',
        ),
        ({"architectures": ["X; import os"]}, "{k: v for"),
    ],
)
def test_a_folders_line_follows_its_config(config, start):
    ckptconv.convert(save(WEIGHTS, "in.pt"), "model", max_shard_size=500)
    Path("model/config.json").write_text(json.dumps(config))
    Path("model/code.py").touch()
    assert printed_code("model", "-o", "out").partition(" = ")[2].startswith(start)


def loads_by_default(path):
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


def test_weights_only_is_that_of_the_installed_torch():
    assert releases.installed() == tuple(map(int, torch.__version__.split(".")[:2]))
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    new_dtypes = [b"\x80\x02ctorch\n%s\n." % name for name in (b"bcomplex32", b"float8_e5m3fnu")]
    sources = [save(WEIGHTS, "old.pt", legacy=True), save(nested, "nested.pt")]
    sources += [pickle_zip(f"{n}.pt", data) for n, data in enumerate(new_dtypes)]
    for source in [*sources, save(np.float32(1), "scalar.pt")]:
        assert ckptconv.check(source).weights_only == loads_by_default(source)
        report = ckptconv.convert(source, target="cpu")
        assert report.weights_only == loads_by_default(report.output)


@pytest.mark.parametrize("name", ["bcomplex32", "float8_e5m3fnu"])
def test_new_dtypes_are_kept_and_are_not_ready(name):
    if not hasattr(torch, name):
        pytest.skip("this torch lacks it")
    data = torch.arange(8, dtype=torch.uint8)
    source = save(data.view(getattr(torch, name)), "in.pt")
    assert codes(ckptconv.check(source), "blocker") == ["unsupported-dtype"]
    assert_bits(load_back(ckptconv.convert(source, target="cpu", verify=True)), data)


def load_back(report):
    return torch.load(report.output, weights_only=True).view(torch.uint8)


@pytest.mark.parametrize(
    ("output", "options"),
    [("out.GGUF", {}), ("out.onnx", {}), ("out.pt.gz", {}), ("out.pt", {"format": "safetensors"})],
)
def test_a_name_that_promises_another_format_is_refused(output, options):
    with pytest.raises(ckptconv.OptionError):
        ckptconv.convert(save(WEIGHTS, "in.pt"), output, **options)
    assert not Path(output).exists()


@pytest.mark.parametrize(
    ("source", "output", "stays_a_pickle"),
    [("in.pkl", "out.pt", False), ("in.bin", "out.pth", False), ("in.pt", None, True)],
)
def test_a_plain_pickle_becomes_what_its_new_name_says(source, output, stays_a_pickle):
    written = Path(ckptconv.convert(plain_pickle(WEIGHTS, source), output).output)
    result = pickle.loads(written.read_bytes()) if stays_a_pickle else load(written)
    assert_bits(result["a"], WEIGHTS["a"].float())


def test_torchscript_that_is_named_zip():
    jit.script(torch.nn.Linear(2, 2)).save("encoder.fp16.zip")
    assert ckptconv.convert("encoder.fp16.zip").output == "encoder.fp16.mps.pt"
