"""What each target needs, as data.

The MPS rules come from torch's source (EmptyTensor.cpp, native_functions.yaml) and its macOS
wheels, not from runs on an Apple GPU.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from . import _dtypes as dtypes
from ._dtypes import DType


@dataclass(frozen=True)
class Rule:
    code: str
    severity: str
    message: str
    help: str


@dataclass(frozen=True)
class Target:
    name: str
    casts: dict[DType, DType] = field(default_factory=dict)
    rules: dict[str, Rule] = field(default_factory=dict)  # by dtype name or by layout
    is_accelerator: bool = False  # whether the user will move the model off the CPU


def _needs(what: str, versions: str, otherwise: str) -> Rule:
    return Rule("minimum-version", "note", f"{what} on MPS needs {versions}.", otherwise)


_ON_CPU = "Or run it on the CPU: convert with --target cpu."
_QUANTIZED = Rule(
    "quantized",
    "blocker",
    "MPS has no quantized tensors.",
    f"Get the model's unquantized weights. {_ON_CPU}",
)
_COMPRESSED = Rule(
    "compressed-sparse",
    "blocker",
    "MPS has no compressed sparse layouts (CSR, CSC, BSR, BSC).",
    f"Load it on the CPU and call .to_dense() or .to_sparse_coo() on it. {_ON_CPU}",
)
_OPAQUE = Rule(
    "unsupported-dtype",
    "blocker",
    "MPS cannot compute with this packed dtype, and only the model's code can unpack it.",
    f"Get the model's float16 or bfloat16 weights. {_ON_CPU}",
)
_RECENT = "torch 2.3 and macOS 14, or later"
_COMPLEX = _needs("A complex tensor", _RECENT, "With older ones, keep it on the CPU.")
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
        "nested": Rule(
            "nested-tensor",
            "warning",
            "This is a nested tensor, which MPS may not support.",
            "If moving it fails, pad it on the CPU with .to_padded_tensor(0).",
        ),
    },
    is_accelerator=True,
)
CPU = Target("cpu")
TARGETS = {target.name: target for target in (MPS, CPU)}
