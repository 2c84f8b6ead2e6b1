"""Which operators MPS lacks, by torch's own table, and where those that it has stop short."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import yaml

from ..._tables.releases import ALWAYS, Releases
from ..calls import Args
from ..internals import KERNEL_TABLE

# torch takes these routes only because the data is really on the CPU.
_CPU_ROUTES = re.compile(
    r"mkldnn|_for_cpu|slow_conv|thnn_|nnpack|^_fused_sdp_choice|^_native_multi_head|^_transformer_encoder"
)
# By operator, the calls from which it falls back to the CPU unasked. None stands for any.
_ALWAYS_FALL_BACK = {"embedding_renorm_": None, "_linalg_svd": ("svd", "linalg_svd")}
_KEYS = {torch.strided: ("CPU", "MPS"), torch.sparse_coo: ("SparseCPU", "SparseMPS")}
_COMPRESSED = "SparseCsrCPU", "SparseCsrMPS"
_COMPOSITE = {
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
}
_HALVES = (torch.float16, torch.bfloat16)
_FLOAT8_FROM = {"float8_e4m3fn": (2, 15), "float8_e8m0fnu": (2, 16)}
MOST_DIMENSIONS = 16


@functools.cache
def table() -> dict[str, set[str]]:
    """By operator, the keys that have a kernel."""
    rows = yaml.load(KERNEL_TABLE.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    named = {row["func"].partition("(")[0]: row for row in rows}

    def keys(row: dict[str, Any]) -> set[str]:
        return {key.strip() for both in row.get("dispatch", ()) for key in both.split(",")}

    return {
        name: keys(row) | keys(named.get(row.get("structured_delegate"), {}))
        for name, row in named.items()
    }


@functools.cache
def is_missing(name: str, layout: torch.layout) -> bool:
    """An explicit composite runs out of sight, so its `out=` form answers for it."""
    keys, (cpu, mps) = table().get(name, set()), _KEYS.get(layout, _COMPRESSED)
    if _CPU_ROUTES.search(name) or mps in keys:
        return False
    if cpu in keys:
        return keys.isdisjoint(_COMPOSITE)
    stem, _, overload = name.partition(".")
    out = f"{stem}.{overload}_out" if overload else f"{stem}.out"
    return not name.endswith("out") and not keys.isdisjoint(_COMPOSITE) and is_missing(out, layout)


def falls_back_by_itself(name: str, called: str) -> bool:
    callers = _ALWAYS_FALL_BACK.get(name, ())
    return callers is None or called in callers


def refuses_dtype(dtype: torch.dtype) -> str | None:
    name = str(dtype).removeprefix("torch.")
    if (
        not name.startswith("float8")
        or Releases(since=_FLOAT8_FROM.get(name, (999, 1))).include_installed
    ):
        return None
    return (
        f"Trying to convert {name.capitalize()} to the MPS backend but it does not have support "
        "for that dtype."
    )


class Limit(NamedTuple):
    applies: Callable[[Args], bool]
    message: str
    releases: Releases = ALWAYS


def _is_uneven(args: Args) -> bool:
    sizes = list(zip(args[0].shape[-2:], args[1], strict=True))
    if not all(a and b for a, b in sizes):
        return False
    return any(a % b for a, b in sizes) and any(b % a for a, b in sizes)


def _has_projections(args: Args) -> bool:
    state = next(arg for arg in args if isinstance(arg, list | tuple))
    return bool(state[0].shape[-1] != state[1].shape[-1])


_NO_BYTES = Limit(lambda args: args[0].dtype is torch.uint8, "Only the CPU antialiases uint8.")
LIMITS: dict[str, Sequence[Limit]] = {  # by operator
    "_adaptive_avg_pool2d": [
        Limit(
            _is_uneven,
            "Adaptive pool MPS: input sizes must be divisible by output sizes.",
            Releases(before=(2, 16)),
        )
    ],
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), (_NO_BYTES,)),
    "convolution": [
        Limit(
            lambda args: args[6] and args[0].dim() == 5 and args[0].dtype in _HALVES,
            "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS",
        ),
        Limit(
            lambda args: not args[0].is_floating_point(),
            "Convolution is supported only for Floating types",
        ),
    ],
}
CALL_LIMITS = {  # for calls that the CPU takes apart
    torch.lstm: Limit(
        _has_projections, "LSTM with projections is not currently supported with MPS."
    ),
    torch.Tensor.share_memory_: Limit(lambda _: True, "_share_filename_: only available on CPU"),
}
