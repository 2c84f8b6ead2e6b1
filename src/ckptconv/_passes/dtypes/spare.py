"""The tensors that --dtype leaves alone."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..._checkpoint.choice import is_whole_module
from ..._checkpoint.inventory import take_inventory
from ..._checkpoint.patterns import covers
from ..._checkpoint.structure import entries, members, values_of
from ..._checkpoint.tensors import AnyTensor
from ..._quantization.names import OTHER_SCALES, Quantized
from ..._tables.dtypes import FLOAT32, FLOAT64
from ..conversion import Conversion

# Optimizer state that has been flattened is known only by its names.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"}
_FINE_TABLE = re.compile(
    r"(\w+_)?(inv_freqs?|alphas?_(cumprod|bars?))(_prev)?|freqs(_cis)?|(log_)?sigmas"
)
# These names are vague, so they count only in a diffusion model.
_SCHEDULE = re.compile(r"betas|alphas|timesteps|posterior_\w+|lvlb_weights")
_NEVER_QUANTIZED = ("float32", "float16", "bfloat16", "bool")
_SPARED = {  # the reason, and any advice besides the usual
    "optimizer": (
        "This is optimizer state, whose small values would vanish in 16 bits.",
        "optimizer.load_state_dict casts it. A whole pickled optimizer cannot step until you do.",
    ),
    "scale": (
        "This is a scale or packed data of a quantized layer, which must stay as it was saved.",
        None,
    ),
    "table": (
        "This is a table of frequencies or noise levels, which is too coarse in 16 bits.",
        "If the model's code needs it in 16 bits, cast it after loading.",
    ),
}


def choose_spared(conversion: Conversion) -> None:
    """Runs before anything is cut away. A tensor keeps the first reason that is found for it."""
    if not conversion.options.dtype:
        return
    _spare_kept(conversion)
    conversion.spared = dict.fromkeys(optimizer_state(conversion), "optimizer") | conversion.spared
    if not conversion.options.dequantize:
        _spare_scales(conversion)
    if (wanted := conversion.options.wanted_dtype) and wanted.size == 2:
        _spare_tables(conversion)


def _spare_kept(conversion: Conversion) -> None:
    tensors = conversion.inventory.tensors
    for pattern in conversion.options.keep:
        named = ((t, map(conversion.address, paths)) for t, paths in tensors.items())
        kept = [tensor for tensor, paths in named if any(covers(pattern, p) for p in paths)]
        firsts = (conversion.address(paths[0]) for paths in tensors.values())
        conversion.matches.note("--keep", [pattern] if kept else [], firsts)
        conversion.spared |= dict.fromkeys(kept, "kept")


def _spare_scales(conversion: Conversion) -> None:
    tensors = conversion.inventory.tensors
    dtypes = {tensor.dtype for tensor in tensors}
    if not any(dtype.size <= 4 and dtype.name not in _NEVER_QUANTIZED for dtype in dtypes):
        return
    quantized = Quantized(p for t, paths in tensors.items() if t.dtype.size == 1 for p in paths)
    for tensor, paths in tensors.items():
        for path in paths:
            if path.rpartition(".")[2] in OTHER_SCALES or quantized.has_scale(path):
                conversion.spared.setdefault(tensor, "scale")


def _spare_tables(conversion: Conversion) -> None:
    """A whole model might not run with two dtypes, so there they are cast, with a warning."""
    inventory = conversion.inventory
    tables = [t for t in _fine_tables(inventory.tensors) if t not in conversion.spared]
    if conversion.flat or not any(is_whole_module(site.node) for site in inventory.calls):
        conversion.spared |= dict.fromkeys(tables, "table")
        return
    for tensor in tables:
        conversion.find("coarse-table", inventory.tensors[tensor][0], _SPARED["table"][0])


def require_matches(conversion: Conversion) -> None:
    conversion.matches.require("--keep", conversion.options.keep)


def _fine_tables(tensors: dict[AnyTensor, tuple[str, ...]]) -> list[AnyTensor]:
    def named() -> Iterator[tuple[AnyTensor, str]]:
        wide = FLOAT32, FLOAT64
        return ((t, paths[0].rpartition(".")[2]) for t, paths in tensors.items() if t.dtype in wide)

    names = {name for _, name in named()}
    is_diffusion = "alphas_cumprod" in names
    fine = {
        name
        for name in names
        if _FINE_TABLE.fullmatch(name) or (is_diffusion and _SCHEDULE.fullmatch(name))
    }
    return [t for t, name in named() if name in fine] if fine else []


def optimizer_state(conversion: Conversion) -> set[AnyTensor]:
    """An optimizer's own tensors. Its `params` and the keys of its `state` are the model's."""
    found = []
    for site in conversion.inventory.param_groups:
        found += (entries(members(site.parent).get("state")) or [])[1::2]
        for group in site.node:
            found += [v for k, v in values_of(entries(group)).items() if k != "params"]
    named = conversion.inventory.tensors.items()
    moments = {t for t, paths in named for path in paths if path.rpartition(".")[2] in _MOMENTS}
    return moments.union(take_inventory({"": found}, conversion.budget).tensors)


def note_spared(conversion: Conversion) -> None:
    if not (conversion.options.dtype and conversion.spared):
        return
    for tensor, paths in conversion.inventory.tensors.items():
        is_uncast = tensor.dtype.kind == "float" and tensor.target.name != conversion.options.dtype
        if is_uncast and (why := conversion.spared.get(tensor)) in _SPARED:
            reason, advice = _SPARED[why]
            message = f"--dtype was not applied. {reason}"
            conversion.find("dtype-spared", paths[0], message, advice=advice)
