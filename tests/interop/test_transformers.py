"""A sharded float64 copy of a pretrained model gives the original's logits after conversion."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_bits, save
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ckptconv

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"  # 23 million parameters, with a trained head
QUESTION = "How many legs does a spider have?"
PASSAGES = ["A spider has eight legs.", "The harbour freezes in January."]


def logits(model, tokenizer):
    with torch.no_grad():
        return model(
            **tokenizer([QUESTION] * 2, PASSAGES, padding=True, return_tensors="pt")
        ).logits


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The weights, the logits, and a folder with the sharded float64 copy."""
    folder = tmp_path_factory.mktemp("hub") / "models--test--float64/blobs"
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    expected = logits(model, tokenizer)
    assert expected[0] > 0 > expected[1]
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    model.double().save_pretrained(folder, max_shard_size="40MB")
    tokenizer.save_pretrained(folder)
    assert len(list(folder.glob("*.safetensors"))) > 2
    return weights, expected, folder


def as_bin_shards(source, folder):
    """Transformers still reads this layout, but no longer writes it."""

    def renamed(text):
        return text.replace(".safetensors", ".bin").replace("model-", "pytorch_model-")

    folder.mkdir()
    for path in source.iterdir():
        if path.suffix == ".safetensors":
            save(load_file(path), folder / renamed(path.name), device="cuda:0")
        elif path.name.endswith(".index.json"):
            (folder / "pytorch_model.bin.index.json").write_text(renamed(path.read_text()))
        else:
            (folder / path.name).symlink_to(path)  # as in the Hub's cache
    return folder


@pytest.mark.parametrize(
    ("layout", "options", "index_name"),
    [
        ("safetensors", {}, "model.safetensors.index.json"),
        ("safetensors", {"max_shard_size": "50MB"}, "model.safetensors.index.json"),
        ("bin", {}, "pytorch_model.bin.index.json"),
        ("bin", {"format": "safetensors"}, "model.safetensors.index.json"),
    ],
)
def test_from_pretrained_gives_the_same_logits(original, layout, options, index_name):
    weights, expected, source = original
    source = as_bin_shards(source, Path("bin")) if layout == "bin" else source
    ckptconv.convert(source, "out", **options)

    model, loading = AutoModelForSequenceClassification.from_pretrained(
        "out", dtype="auto", output_loading_info=True
    )
    assert not any(loading.values()), loading
    for name, value in model.state_dict().items():
        assert_bits(value, weights[name])
    # Equal weights can differ in alignment, and so in the order in which BLAS adds them up.
    torch.testing.assert_close(logits(model, AutoTokenizer.from_pretrained("out")), expected)
    index = json.loads(Path("out", index_name).read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in model.state_dict().values())
