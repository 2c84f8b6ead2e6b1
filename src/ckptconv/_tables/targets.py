"""What each target needs, as data.

The MPS rules come from torch's source (EmptyTensor.cpp, native_functions.yaml) and its macOS
wheels, not from runs on an Apple GPU.
"""

from __future__ import annotations

from typing import NamedTuple

from . import dtypes
from .dtypes import DType
from .findings import BEFORE_UPDATING


class Rule(NamedTuple):
    code: str
    message: str
    advice: str | None = None  # in place of the code's usual one


class Target(NamedTuple):
    name: str
    casts: dict[DType, DType]
    rules: dict[str, Rule]  # by dtype name, by layout, or "packed"
    is_accelerator: bool = False  # whether the user will move the model off the CPU
    dimensions: int | None = None  # the most that a tensor may have


def _needs(what: str, versions: str, advice: str | None = None) -> Rule:
    advice = advice and f"{advice} {BEFORE_UPDATING}"
    return Rule("minimum-version", f"{what} on MPS needs {versions}.", advice)


_QUANTIZED = Rule("quantized", "MPS has no quantized tensors.")
_COMPRESSED = Rule(
    "compressed-sparse", "MPS has no compressed sparse layouts (CSR, CSC, BSR, BSC)."
)
_OPAQUE = Rule(
    "unsupported-dtype",
    "MPS cannot compute with this dtype, and only the model's code knows how to apply it.",
)
_RECENT = "torch 2.3 and macOS 14, or later"
_COMPLEX = _needs("A complex tensor", _RECENT)
_UNSIGNED = _needs(
    "A uint16, uint32 or uint64 tensor",
    "about torch 2.9 and macOS 14, or later",
    "Even then arithmetic on it may fail: call .long() on the CPU first.",
)

MPS = Target(
    "mps",
    casts={
        dtypes.FLOAT64: dtypes.FLOAT32,
        dtypes.COMPLEX128: dtypes.COMPLEX64,
        **{d: dtypes.FLOAT16 for d in dtypes.ALL if d.is_float8 and d.kind == "float"},
    },
    rules={
        **{d.name: _QUANTIZED for d in dtypes.ALL if d.kind == "quantized"},
        **{d.name: _OPAQUE for d in dtypes.ALL if d.kind == "opaque"},
        **dict.fromkeys(("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"), _COMPRESSED),
        **dict.fromkeys(("uint16", "uint32", "uint64"), _UNSIGNED),
        **dict.fromkeys(("complex64", "complex32"), _COMPLEX),
        "bfloat16": _needs("bfloat16", _RECENT, "With older ones, convert with --dtype float32."),
        "sparse_coo": _needs(
            "A sparse COO tensor",
            "torch 2.9 and macOS 14, or later",
            "With older ones, call .to_dense() on the CPU first.",
        ),
        "bcomplex32": Rule("unsupported-dtype", "MPS has no complex numbers of bfloat16."),
        "nested": Rule("nested-tensor", "MPS has no operators for nested tensors."),
        "packed": Rule("quantized", "These weights are packed for kernels that only the CPU has."),
    },
    is_accelerator=True,
    dimensions=16,
)
QUANTIZED_RULES = {key: rule for key, rule in MPS.rules.items() if rule.code == "quantized"}
CPU = Target("cpu", casts={}, rules={})
TARGETS = {target.name: target for target in (MPS, CPU)}
