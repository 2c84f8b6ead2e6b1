"""The public functions. Each imports its machinery when called, so that start-up stays quick."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from . import _options
from ._options import AnyPath, as_path
from ._report import Report
from ._results import Diff, Inspection, Rehearsal

if TYPE_CHECKING:
    import torch

    from ._trees.source import Source


def convert(
    source: AnyPath,
    output: AnyPath | None = None,
    *,
    target: str = "mps",
    format: str | None = None,
    out_dir: AnyPath | None = None,
    force: bool = False,
    report: AnyPath | bool = True,
    dry_run: bool = False,
    on_overflow: str = "error",
    best_effort: bool = False,
    select: str | None = None,
    state_dict: bool = False,
    drop: str | Iterable[str] | None = None,
    strip_prefix: bool = False,
    dtype: str | torch.dtype | None = None,
    keep: str | Iterable[str] | None = None,
    register_buffers: bool = False,
    max_shard_size: int | str | None = None,
    variant: str | None = None,
    tied: str = "all",
    rename: str | Iterable[str] | Mapping[str, str] | None = None,
    dequantize: bool = False,
    verify: bool = False,
    update: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Write a copy of `source` that is ready for `target`, and return what was done.

    The keywords are the flags of `ckptconv convert`; `report=False` is `--no-report`. `progress`
    is called with the bytes written and the total, from any thread.

    Raises NotReady if blockers remain, and another CheckpointError for any other failure.
    """
    from ._operations import convert as operation
    from ._operations.destination import Asked, choose_destination

    options = _options.Options(
        target=target,
        format=format,
        on_overflow=on_overflow,
        best_effort=best_effort,
        select=select,
        state_dict=state_dict,
        drop=_options.patterns(drop),
        strip_prefix=strip_prefix,
        dtype=_options.dtype_name(dtype),
        keep=_options.patterns(keep),
        register_buffers=register_buffers,
        max_shard_size=_options.byte_size(max_shard_size),
        variant=variant,
        tied=tied,
        rename=_options.rename_rules(rename),
        dequantize=dequantize,
    )
    given = _source(source)
    asked = Asked(
        output,
        None if out_dir is None else as_path(out_dir),
        report if isinstance(report, bool) else as_path(report),
        force,
    )
    destination = choose_destination(given, options, asked)
    job = operation.Job(given, destination, options, dry_run, verify, update)
    return operation.convert(job, progress)


def check(source: AnyPath, *, target: str = "mps") -> Report:
    """Say whether `source` is ready for `target` as it is. Reads no tensor data."""
    from ._operations import check as operation

    return operation.check(_source(source), _options.Options(target))


def inspect(source: AnyPath, *, depth: int = 2) -> Inspection:
    """List what `source` holds: every tensor, and a tree of its contents down to `depth`."""
    from ._operations import inspect as operation

    return operation.inspect(_source(source), depth)


def diff(a: AnyPath, b: AnyPath, *, atol: float = 0.0, rtol: float = 0.0) -> Diff:
    """Compare two checkpoints tensor by tensor. Values match within `atol + rtol * abs(a)`."""
    from ._operations import diff as operation

    return operation.diff(_source(a), _source(b), atol, rtol)


def load(
    source: AnyPath,
    device: str | torch.device = "auto",
    *,
    target: str | None = None,
    weights_only: bool = True,
    state_dict: bool = False,
    on_overflow: str = "error",
    dequantize: bool = False,
) -> Any:
    """Load `source` with every tensor on `device`, casting what that device cannot hold.

    "auto" picks MPS, CUDA or the CPU. The casts are those of `target`, which by default is "mps"
    for an MPS device and "cpu" for any other. Random generator states stay on the CPU.

    As with `torch.load`, `weights_only=False` lets the file run any code.
    """
    from ._operations import load as operation
    from ._runtime.loading import choose_device

    chosen = choose_device(device)
    target = target or ("mps" if chosen.type == "mps" else "cpu")
    options = _options.Options(
        target, on_overflow=on_overflow, state_dict=state_dict, dequantize=dequantize
    )
    return operation.load(_source(source), chosen, options, weights_only)


def rehearse() -> AbstractContextManager[Rehearsal]:
    """Run a block on the CPU as if on a Mac, and collect the lines that would fail there.

    `with ckptconv.rehearse() as rehearsal:` gives `rehearsal.findings`. The block really runs.
    """
    from ._programs.session import rehearsing

    return rehearsing()


def repair(device: str = "auto") -> Rehearsal:
    """Turn the repairs of `ckptconv run` on for the rest of this process, as in a live notebook.

    Call it before importing torch. The result has the `device`, and the `repairs` as they are made.
    """
    from ._programs.session import repair_from_now_on

    return repair_from_now_on(device)


def _source(given: AnyPath) -> Source:
    from ._trees.naming import source_named

    return source_named(given)
