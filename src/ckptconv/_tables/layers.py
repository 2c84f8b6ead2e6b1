"""What whole models saved by an older torch lack, and what stands in for it."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import NamedTuple

PACKAGE = "torch.nn.modules."
RENAMED = {"linear._LinearWithBias": "linear.NonDynamicallyQuantizableLinear"}
GONE = ("torch.legacy.", "torch.nn._functions.", "torch._thnn.", "torch._six.", "torch.nn.legacy.")


class Default(NamedTuple):
    """The value with which today's layer does what the layer did before it had the attribute."""

    value: object
    layers: tuple[str, ...] = ("",)  # how their names start
    when: tuple[str, str] | None = None  # another attribute, and the value that it must have


DEFAULTS = {
    "activation_relu_or_gelu": Default(0),
    "align_corners": Default(None, when=("mode", "nearest")),
    "approximate": Default("none"),
    "batch_first": Default(False),
    "beta": Default(1.0, ("loss.SmoothL1Loss",)),
    "ceil_mode": Default(False),
    "count_include_pad": Default(True),
    "divisor_override": Default(None),
    "ignore_index": Default(-100),
    "include_last_offset": Default(False),
    "inplace": Default(False),
    "label_smoothing": Default(0.0),
    "log_target": Default(False),
    "norm_first": Default(False),
    "num_batches_tracked": Default(None),
    "padding_idx": Default(None, ("sparse.EmbeddingBag",)),
    "pos_weight": Default(None),
    "sparse": Default(False),
    "track_running_stats": Default(True, ("batchnorm.",)),
    "zero_infinity": Default(False),
}
ALSO_READ = {"batchnorm.BatchNorm": "num_batches_tracked"}  # by how their names start
PADDING_TABLE = "_reversed_padding_repeated_twice"  # read unless a convolution pads with zeros


@functools.cache
def attributes_read() -> dict[str, list[str]]:
    """By each class in PACKAGE, what its forward reads. scripts/make_layers.py writes the file."""
    table = json.loads(Path(__file__).with_name("layers.json").read_bytes())
    read = {layer: names.split() for layer, names in table.items()}
    for layer, names in read.items():
        names.extend(name for start, name in ALSO_READ.items() if layer.startswith(start))
    return read
