"""A conversion from start to finish, and a check."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

from . import _limits as limits
from . import _provenance as provenance
from ._checkpoint.imports import beyond_safe
from ._destination import Destination, Sources
from ._errors import NotReady, WriteError
from ._formats import safetensors
from ._formats.torch_writer import Planned
from ._options import Options
from ._passes.cast import judge
from ._passes.config import check_config_beside, update_config
from ._passes.run import run_passes
from ._prepare import Output, collector_paused, loads_weights_only, make_report, opened, plan_output
from ._report import Report
from ._streaming.atomic import Staged, check_writable, turn_in, write_errors
from ._streaming.engine import write_parts

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Job:
    source: Path
    destination: Destination
    options: Options
    force: bool = False
    dry_run: bool = False
    verify: bool = False
    update: bool = False


@collector_paused()
def check(source: Path, options: Options) -> Report:
    with opened(source, options) as (plan, files):
        checkpoint = plan.checkpoint
        imports, weights_only = beyond_safe(checkpoint.names), loads_weights_only(checkpoint)
        run_passes(plan, flat=False, safetensors=False)
        update_config(plan)
        check_config_beside(plan, source)
        files.confirm_unchanged()
        return make_report(plan, source, None, imports=imports, weights_only=weights_only)


@collector_paused()
def convert(job: Job, progress: Progress | None = None, sources: Sources | None = None) -> Report:
    """`sources` are those of the whole batch."""
    source, destination, options = job.source, job.destination, job.options
    sources = sources or Sources([source])
    sources.protect(destination)
    with write_errors(destination.path):
        run = provenance.describe_run(source, destination, options)
        earlier = provenance.up_to_date(destination, run, job.verify) if job.update else None
    if earlier is not None:
        earlier.source, earlier.output = str(source), str(destination.path)
        earlier.written, earlier.up_to_date = False, True
        return earlier

    with opened(source, options) as (plan, files), ExitStack() as stack:
        if len(files.opened) > 1:  # a shard may be a link to a file elsewhere
            for file in files.opened:
                sources.add_file(file.path)
            sources.protect(destination)
        with write_errors(destination.path), turn_in(destination.path.parent):
            provenance.check_replaceable(destination, run, job.force)
        output = plan_output(plan, files, destination.format, destination.is_folder)
        check_config_beside(plan, source)

        def stop_if_blocked() -> None:
            if plan.blocked and not options.best_effort:
                raise NotReady(make_report(plan, source, output))

        stop_if_blocked()
        if job.verify:
            size = sum(map(_bytes_to_verify, output.files.values()))
            limits.check_growth("through overlapping views, the data to verify", size, files.size)
        if job.dry_run:
            for path in filter(None, (destination.path, destination.report)):
                check_writable(path)
        staged = None if job.dry_run else stack.enter_context(Staged(destination.path))
        _stream(output, staged, options, progress)
        files.confirm_unchanged()
        judge(plan)
        stop_if_blocked()
        report = make_report(plan, source, output)
        report.output = str(destination.path)
        if staged is None:
            return report

        _check_written(output, staged.path, job, report.ready)
        staged.sync()  # the slow part of the commit, which need not keep others waiting
        files.confirm_unchanged()
        report.written, report.verified = True, job.verify
        with write_errors(destination.path), turn_in(destination.path.parent):
            _commit(job, staged, report, run)
        return report


def _stream(
    output: Output, staged: Staged | None, options: Options, progress: Progress | None
) -> None:
    done, total = 0, output.size

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress is not None:
            progress(done, total)

    for name, planned in output.files.items():
        with staged.create(name) if staged else nullcontext() as file:
            write_parts(planned.parts, file, options.on_overflow == "clamp", advance)


def _bytes_to_verify(planned: Planned) -> int:
    """A dimension with a stride of zero is compared once."""
    own = sum(
        tensor.dtype.size
        * math.prod(n for n, step in zip(tensor.shape, tensor.stride, strict=True) if step or not n)
        for tensors in planned.tensors.values()
        for tensor in tensors
    )
    return own + sum(_bytes_to_verify(inner) for _, inner in planned.embedded)


def _check_written(output: Output, path: Path, job: Job, ready: bool) -> None:
    for name, planned in output.files.items():
        if not planned.tensors:
            continue
        is_safetensors = job.destination.format == "safetensors"
        if is_safetensors and (problem := safetensors.complaint(path / name)) is not None:
            raise WriteError(
                "verify-failed",
                f"safetensors rejects the output ({problem}). Write a .pt file instead.",
            )
        if job.verify:
            from ._runtime.verify import verify

            kind = "safetensors" if is_safetensors else output.format
            verify(path / name, kind, planned, job.options, ready)


def _commit(job: Job, staged: Staged, report: Report, run: dict[str, object]) -> None:
    """The report goes first and vouches for both outputs, so a kill in between harms no rerun."""
    destination = job.destination
    provenance.check_replaceable(destination, run, job.force)  # something may be there by now
    if destination.report is not None:
        stamps = {"output_files": provenance.stamps(staged.path)}
        if provenance.made_output(provenance.read_report(destination.record), destination.path):
            stamps["replaced_files"] = provenance.stamps(destination.path)
        with Staged(destination.report) as staged_report:
            with staged_report.create() as file:
                file.write(provenance.report_file(report, run | stamps))
            staged_report.commit()
    staged.commit()
