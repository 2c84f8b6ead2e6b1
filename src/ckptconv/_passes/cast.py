"""Chooses each tensor's new dtype, and judges the casts once they have been measured."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from .._checkpoint.index import Index, build_index
from .._checkpoint.structure import attributes, entries, tensor_in, values_of
from .._checkpoint.tensors import AnyTensor, Shell, Tensor
from .._checkpoint.walk import Walk
from .._dtypes import FLOAT16, FLOAT32
from .._formats.records import by_storage, overlapping
from .._report import Change
from .patterns import covers, no_match
from .plan import Plan

_SCALE = re.compile(
    r"(^|[._])(scale_(weight|input)|(weight|input|activation)_scale(_inv|_2|_ub)?|scaled_fp8)$"
)
_BARE_SCALES = ("scale", "scales", "_scale", "scale_inv")
_SCALE_SUFFIXES = [dot + name for dot in "._" for name in _BARE_SCALES]
_OTHER_SCALES = {"scales", "_scale", "scale_inv", "SCB"}
_OTHER_SCALES |= {"absmax", "nested_absmax", "quant_map", "nested_quant_map"}
# Optimizer state that has been flattened is known only by its names.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"}
_NEVER_QUANTIZED = ("float32", "float16", "bfloat16", "bool")
_SPARED = {
    "optimizer": (
        "This is optimizer state, whose small values would vanish in 16 bits.",
        "optimizer.load_state_dict casts it. A whole pickled optimizer cannot step until you do.",
    ),
    "scale": (
        "This has the name of a quantization scale, which loaders expect as it was saved.",
        "If it is an ordinary weight, cast it after loading.",
    ),
}


def choose_spared(plan: Plan) -> None:
    """Find what --dtype leaves alone. This needs the whole source, before any is cut away."""
    tensors = plan.index.tensors
    for pattern in plan.options.keep:
        kept = [t for t, paths in tensors.items() if any(covers(pattern, p) for p in paths)]
        if not kept:
            raise no_match(
                "--keep", pattern, (path for paths in tensors.values() for path in paths)
            )
        plan.spared |= dict.fromkeys(kept, "kept")
    plan.spared = dict.fromkeys(_optimizer_state(plan), "optimizer") | plan.spared
    is_quantized = any(t.dtype.size <= 4 and t.dtype.name not in _NEVER_QUANTIZED for t in tensors)
    quantized = _Quantized(p for t, paths in tensors.items() if t.dtype.size == 1 for p in paths)
    for tensor, paths in tensors.items():
        for path in paths:
            name = path.rpartition(".")[2]
            if name in _MOMENTS:
                plan.spared.setdefault(tensor, "optimizer")
            elif is_quantized and (name in _OTHER_SCALES or quantized.has_scale(path)):
                plan.spared.setdefault(tensor, "scale")


def _optimizer_state(plan: Plan) -> Iterable[AnyTensor]:
    """Without a live optimizer's `params` and the keys of its `state`, which are the model's."""
    found = []
    for site in Walk({"": plan.checkpoint.root}, plan.budget):
        if site.first and site.path.endswith("param_groups") and site.parent is not None:
            owner = values_of(entries(site.parent)) or values_of(attributes(site.parent))
            found += (entries(owner.get("state")) or [])[1::2]
            for group in site.node if type(site.node) is list else ():
                found += [v for k, v in values_of(entries(group)).items() if k != "params"]
    return build_index({"": found}, plan.budget).tensors


class _Quantized:
    """The paths of some eight-bit tensors."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._parents = {path.rpartition(".")[0] for path in self._paths}

    def has_scale(self, path: str) -> bool:
        """A bare `scale` is often a norm's weight, so it counts only beside one of these."""
        if "scale" not in path:
            return False
        parent, _, name = path.rpartition(".")
        if _SCALE.search(name) or (name in _BARE_SCALES and parent in self._parents):
            return True
        return any(path.endswith(e) and path[: -len(e)] in self._paths for e in _SCALE_SUFFIXES)


def _scaled_float8(index: Index) -> dict[AnyTensor, bool]:
    """The float8 tensors that belong to a scaled format, and whether each is itself a scale."""
    float8 = {t: paths for t, paths in index.tensors.items() if t.dtype.is_float8}
    if not float8:
        return {}
    quantized = _Quantized(path for paths in float8.values() for path in paths)
    scales = {p for paths in index.tensors.values() for p in paths if quantized.has_scale(p)}
    everywhere = any(_SCALE.search(path) for path in scales)
    near = {path.rpartition(".")[0] for path in scales}
    return {
        tensor: not scales.isdisjoint(paths)
        for tensor, paths in float8.items()
        if everywhere or any(path in near or path.rpartition(".")[0] in near for path in paths)
    }


def cast(plan: Plan) -> None:
    tensors, casts, wanted = plan.index.tensors, plan.target.casts, plan.options.wanted_dtype
    for tensor in tensors:
        tensor.target = casts.get(tensor.dtype, tensor.dtype)
        if wanted and tensor.dtype.kind == "float" and tensor not in plan.spared:
            tensor.target = wanted
    if wanted:
        _agree_on_overlaps(plan)
        _note_spared(plan)
    scaled = {t: s for t, s in _scaled_float8(plan.index).items() if t.target is not t.dtype}
    only_scales = all(scaled.values())  # as when the weights are packed into integers
    for tensor, is_scale in scaled.items():
        if only_scales or not is_scale:
            plan.find(
                "scaled-float8",
                "blocker",
                tensors[tensor][0],
                "These float8 values must be multiplied by scales kept in the file. A loader "
                "does that only for float8, so widening them would ruin the model.",
                "Get the model's float16 or bfloat16 weights.",
            )
        tensor.target = tensor.dtype
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.quantizer:  # torch keeps these scales in float64
            for part in filter(None, map(tensor_in, tensor.quantizer)):
                part.target = part.dtype
    _record(plan)


def _agree_on_overlaps(plan: Plan) -> None:
    for views in by_storage(plan.index.tensors).values():
        for _, _, cluster in overlapping(views) if len(views) > 1 else ():
            spared = {view.dtype: view.target for view in cluster if view in plan.spared}
            for view in cluster:
                view.target = spared.get(view.dtype, view.target)


def _note_spared(plan: Plan) -> None:
    for tensor, paths in plan.index.tensors.items():
        reason = _SPARED.get(plan.spared.get(tensor, ""))
        if reason and tensor.dtype.kind == "float" and tensor.target.name != plan.options.dtype:
            message = f"--dtype was not applied. {reason[0]}"
            plan.find("dtype-spared", "note", paths[0], message, reason[1])


def _record(plan: Plan) -> None:
    widened = []
    for tensor, paths in plan.index.tensors.items():
        if type(tensor) is Shell and tensor.parts:
            tensor.target = (tensor_in(tensor.parts["values"]) or tensor).target
        elif tensor.target is not tensor.dtype:
            old, new = tensor.dtype.name, tensor.target.name
            change = Change("dtype", paths[0], old, new, tuple(paths[1:]), tensor.shape)
            plan.changes.append(change)
            if type(tensor) is Tensor:
                plan.casts.append((tensor, change))
            if tensor.dtype.size == 1:
                widened.append(change)
    for change in widened:
        plan.find(
            "float8-widened",
            "warning",
            change.path,
            f"float8 is widened to {change.to}. No value changes, but it takes "
            f"{'four times' if change.to == FLOAT32.name else 'twice'} the space.",
            "Check that the model still fits in your memory.",
        )


def judge(plan: Plan) -> None:
    """Fill in the statistics after the data has been streamed."""
    policy = plan.options.on_overflow
    for tensor, change in plan.casts:
        stats = tensor.stats
        change.max_abs_error, change.max_rel_error, change.overflow, change.underflow = stats[:4]
        if not (stats.overflow or stats.underflow or stats.integers):
            continue
        wider = (
            "Use --dtype bfloat16, or spare it with --keep. " if tensor.target is FLOAT16 else ""
        )
        if stats.overflow:
            outcome = {"clamp": " They became the largest that does.", "inf": " They became inf."}
            unused = ""
            if math.prod(tensor.shape) < tensor.end - tensor.offset:
                unused = " This view skips some of its storage, and they may lie there."
            plan.find(
                "overflow",
                "blocker" if policy == "error" else "warning",
                change.path,
                f"{_values(stats.overflow)} will not fit {change.to}.{outcome.get(policy, '')}"
                + unused,
                f"{wider}To accept the loss, use --on-overflow clamp or --on-overflow inf."
                if policy == "error"
                else f"{wider}Check that the model does not depend on them.",
            )
        if stats.underflow:
            plan.find(
                "underflow",
                "warning",
                change.path,
                f"{_values(stats.underflow)} became zero in {change.to}.",
                f"{wider}It matters only if the model divides by them or takes their logarithm.",
            )
        if stats.integers:
            plan.find(
                "large-integers",
                "warning",
                change.path,
                f"{_values(stats.integers)} changed that were whole numbers above 2^24.",
                "If they are ids, counts or times, save that tensor as int64 instead.",
            )


def _values(count: int) -> str:
    return "1 value" if count == 1 else f"{count:,} values"
