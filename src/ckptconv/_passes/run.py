"""The passes, in order. Content is cut away first, so that it cannot block what is kept."""

from __future__ import annotations

import bisect

from .._checkpoint.index import build_index
from .._errors import bad_option
from . import findings
from .buffers import unregistered_tensors
from .cast import cast, choose_spared
from .devices import move_tensors
from .drop import drop
from .plan import Plan
from .script import rewrite_script
from .select import select
from .state_dict import extract_state_dict
from .strip_prefix import strip_prefix, wrapped_paths
from .values import rewrite_values


def run_passes(plan: Plan, flat: bool, safetensors: bool) -> None:
    """`flat` asks for a state dict."""
    checkpoint, options = plan.checkpoint, plan.options
    findings.about_source(plan)
    if options.dtype:
        choose_spared(plan)
    wrapped = wrapped_paths(plan) if flat and options.strip_prefix else set()
    if options.drop or options.select is not None or flat:
        _reshape(plan, flat, safetensors)
    if options.strip_prefix and (flat or checkpoint.format != "torchscript"):
        strip_prefix(plan, wrapped)
    cast(plan)
    move_tensors(plan)
    rewrite_values(plan)
    unregistered_tensors(plan)
    if checkpoint.format == "torchscript" and not flat:
        rewrite_script(plan, checkpoint, "")
    _rewrite_archives(plan)
    findings.about_output(plan)


def _reshape(plan: Plan, flat: bool, safetensors: bool) -> None:
    checkpoint, options, before = plan.checkpoint, plan.options, plan.index
    if checkpoint.format == "torchscript" and not flat:
        raise bad_option(
            "A TorchScript file's code needs every part of it. To use --select or --drop, take "
            "only its weights: add --state-dict."
        )
    if options.drop:
        drop(plan, flat)
    if options.select is not None:
        select(plan, options.select)
    if flat:
        extract_state_dict(plan, safetensors)
    plan.index = build_index({plan.path: checkpoint.root}, plan.budget)
    plan.reshaped = True
    named = set(plan.omitted)
    for tensor, paths in before.tensors.items():
        if tensor not in plan.index.tensors and not _is_under(paths[0], named):
            plan.omitted.append(paths[0])


def _is_under(path: str, named: set[str]) -> bool:
    while named and path and path not in named:
        path = path.rpartition(".")[0]
    return path in named


def _rewrite_archives(plan: Plan) -> None:
    """An embedded archive keeps its bytes unless something inside it changes."""
    sites = {id(site.node): site for site in reversed(plan.index.archives)}
    for site in reversed(sites.values()):
        if site.node.checkpoint.format == "torchscript":
            rewrite_script(plan, site.node.checkpoint, site.path)
    edits = (path for change in plan.changes for path in (change.path, *change.aliases))
    changed = sorted((*edits, *plan.omitted)) if sites else []
    for site in plan.index.archives:
        site.node.changed |= plan.device != "cpu" or _any_inside(changed, site.path)


def _any_inside(paths: list[str], path: str) -> bool:
    """Whether one of the sorted `paths` is `path` or lies under it."""

    def first_from(start: str) -> str:
        at = bisect.bisect_left(paths, start)
        return paths[at] if at < len(paths) else ""

    starts = [path + mark for mark in ".:["] if path else [""]
    return bool(paths) and (
        first_from(path) == path or any(first_from(start).startswith(start) for start in starts)
    )
