"""Chooses each tensor's new dtype, and judges the casts once they have been measured."""

from __future__ import annotations

import re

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
_OTHER_SCALE = re.compile(r"(^|\.)(scales|_scale|scale_inv|SCB|(nested_)?(absmax|quant_map))$")


def choose_spared(plan: Plan) -> None:
    """Find what --dtype leaves alone. This needs the whole source, before any is cut away."""
    tensors = plan.index.tensors
    for pattern in plan.options.keep:
        kept = [t for t, paths in tensors.items() if any(covers(pattern, p) for p in paths)]
        if not kept:
            raise no_match(
                "--keep", pattern, (path for paths in tensors.values() for path in paths)
            )
        plan.spared.update(kept)
    states = []
    for site in Walk({"": plan.checkpoint.root}, plan.budget):
        if site.first and site.path.endswith("param_groups") and site.parent is not None:
            owner = values_of(entries(site.parent)) or values_of(attributes(site.parent))
            if (state := entries(owner.get("state"))) is not None:
                states += state[1::2]  # a live optimizer's keys are the model's own parameters
    plan.spared.update(build_index({"": states}, plan.budget).tensors)

    quantized = {p.rpartition(".")[0] for t, ps in tensors.items() if t.dtype.size == 1 for p in ps}
    for tensor, paths in tensors.items():
        if any(_SCALE.search(p) or _OTHER_SCALE.search(p) or _beside(p, quantized) for p in paths):
            plan.spared.add(tensor)


def _beside(path: str, parents: set[str]) -> bool:
    """A bare `scale` is often a norm's weight. Beside eight-bit data it is a quantization scale."""
    parent, _, name = path.rpartition(".")
    return name in ("scale", "_scale", "scale_inv") and parent in parents


def _scaled_float8(index: Index) -> dict[AnyTensor, str]:
    """The float8 tensors that mean nothing without a scale, each with a scale's path."""
    float8 = {t: paths for t, paths in index.tensors.items() if t.dtype.is_float8}
    if not float8:
        return {}
    parents = {path.rpartition(".")[0] for paths in float8.values() for path in paths}
    local, anywhere = {}, None
    for tensor, paths in index.tensors.items():
        for path in paths:
            if _SCALE.search(path):
                anywhere = local[path.rpartition(".")[0]] = path
            elif tensor not in float8 and _beside(path, parents):
                local[path.rpartition(".")[0]] = path
    scales = {t: local.get(paths[0].rpartition(".")[0], anywhere) for t, paths in float8.items()}
    return {tensor: scale for tensor, scale in scales.items() if scale is not None}


def cast(plan: Plan) -> None:
    tensors, casts, wanted = plan.index.tensors, plan.target.casts, plan.options.wanted_dtype
    for tensor in tensors:
        tensor.target = casts.get(tensor.dtype, tensor.dtype)
        if wanted and tensor.dtype.kind == "float" and tensor not in plan.spared:
            tensor.target = wanted
    if wanted:
        _agree_on_overlaps(plan)
    for tensor, scale in _scaled_float8(plan.index).items():
        if tensor.target is not tensor.dtype and scale not in tensors[tensor]:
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
            plan.find(
                "overflow",
                "blocker" if policy == "error" else "warning",
                change.path,
                f"{_values(stats.overflow)} will not fit {change.to}.{outcome.get(policy, '')}",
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
