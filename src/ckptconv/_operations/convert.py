"""A conversion from start to finish."""

from __future__ import annotations

import math
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

from .._checkpoint.model import Packing
from .._errors import NotReady
from .._options import Options
from .._report import Report
from .._streaming import activity
from .._streaming.atomic import Staged, check_writable, folder_lock, write_errors
from .._streaming.sections import size_of
from .._tables import limits
from .._trees.folder import stamps
from .._trees.source import Source
from .._trees.tree import Kind
from .._writers.writer import OutputFile
from . import provenance
from .access import access_of_file, access_of_folder
from .collector import collector_paused
from .destination import Destination
from .protection import ProtectedSources
from .snippet import snippet_for
from .steps import Progress, Work, opened
from .ways_out import Advisor


class Job(NamedTuple):
    source: Source
    destination: Destination
    options: Options
    dry_run: bool = False
    verify: bool = False
    update: bool = False


@collector_paused()
def convert(
    job: Job, progress: Progress | None = None, protected: ProtectedSources | None = None
) -> Report:
    """`protected` has the sources of the whole batch."""
    source, destination = job.source, job.destination
    protected = protected or ProtectedSources([source])
    protected.check(destination)
    with write_errors(destination.path):
        run = provenance.describe_run(source, destination, job.options)
        earlier = provenance.up_to_date(destination, run, job.verify) if job.update else None
    if earlier is not None:
        earlier.source, earlier.output = str(source), str(destination.shown)
        earlier.written, earlier.up_to_date = False, True
        return earlier
    try:
        return _convert(job, run, progress, protected)
    except NotReady as refusal:
        report = refusal.report
    Advisor(source, job.options, destination.asked, reads_data=source.is_local).advise(report)
    raise NotReady(report)


def _convert(
    job: Job, run: dict[str, object], progress: Progress | None, protected: ProtectedSources
) -> Report:
    source, destination = job.source, job.destination
    with (
        opened(source, job.options, destination.flag, destination.whole) as work,
        ExitStack() as stack,
    ):
        _protect_what_was_read(work, protected, destination)
        with write_errors(destination.path), folder_lock(destination.path.parent):
            provenance.check_replaceable(destination, run)
        work.run_passes()
        _protect_what_was_read(work, protected, destination)  # the passes open configs
        work.plan()
        _check_before_writing(work, job)
        access = access_of_folder if destination.is_folder else access_of_file
        staging = Staged(destination.path, access(work, destination.path))
        staged = None if job.dry_run else stack.enter_context(staging)
        if staged is None:
            work.stream(lambda _: nullcontext(), progress)
        else:
            _write(work, staged, job, progress)
        report = work.report()
        report.output = str(destination.shown)
        report._snippet = snippet_for(work, report, destination.shown)
        report._shared_size = sum(size_of(file.kept.streams) for file in work.output if file.kept)
        if staged is None:
            return report

        if work.model.packing is not None:
            report.output_size = staged.path.stat().st_size
        staged.sync()  # the slow part of the commit, which need not keep others waiting
        work.files.confirm_unchanged()
        report.written, report.verified = True, job.verify
        with write_errors(destination.path), folder_lock(destination.path.parent):
            _commit(work, destination, staged, report, run)
        return report


def _protect_what_was_read(
    work: Work, protected: ProtectedSources, destination: Destination
) -> None:
    """A shard may be a link to a file elsewhere, and a config may lie beside the source."""
    if len(work.files.opened) > 1 or not work.source.is_local:
        for file in work.files.opened:
            protected.add_file(file.path)
        protected.check(destination)


def _check_before_writing(work: Work, job: Job) -> None:
    work.stop_if_blocked()
    if job.verify:
        size = sum(map(_bytes_to_verify, work.output))
        limits.check_growth("through overlapping views, the data to verify", size, work.files.size)
    if job.dry_run:
        for path in filter(None, (job.destination.path, job.destination.report)):
            check_writable(path)


def _bytes_to_verify(planned: OutputFile) -> int:
    """A dimension with a stride of zero is compared once."""
    own = sum(
        tensor.dtype.size
        * math.prod(n for n, step in zip(tensor.shape, tensor.stride, strict=True) if step or not n)
        for tensors in planned.tensors.values()
        for tensor in tensors
    )
    return own + sum(_bytes_to_verify(inner) for _, inner in planned.embedded)


def _write(work: Work, staged: Staged, job: Job, progress: Progress | None) -> None:
    if work.model.packing is not None:
        _write_archive(work, work.model.packing, staged, job, progress)
        return
    planned = {file.name for file in work.output}
    work.stream(lambda file: staged.create(file.name), progress, clones=True)
    for name in planned - {file.name for file in work.output}:  # its data has ruled it out
        staged.remove(name)
    _check_written(work, staged.path, job, {})


def _write_archive(
    work: Work, packing: Packing, staged: Staged, job: Job, progress: Progress | None
) -> None:
    from .._writers.packing import pack

    # The engine needs files that it can seek in. They are numbered, as a name could lead anywhere.
    numbers = {file.name: str(number) for number, file in enumerate(work.output)}
    with Staged(staged.final, access_of_file(work, staged.final)) as members:
        work.stream(lambda file: members.create(numbers[file.name]), progress)
        _check_written(work, members.path, job, numbers)
        kept = [e for e in packing.entries if e.kind is not Kind.FILE or e.name in numbers]
        with staged.create() as archive:
            pack(packing._replace(entries=kept), lambda name: members.path / numbers[name], archive)


def _check_written(work: Work, top: Path, job: Job, staged_as: dict[str, str]) -> None:
    ready, untried = not work.blocked, []
    activity.note("Verifying" if job.verify else "Checking the output")
    for file in work.output:
        path = top / staged_as.get(file.name, file.name)
        if file.check is not None:
            file.check(path)
        if job.verify and file.format is not None:
            from .._runtime.verify import verify

            untried += verify(path, file, job.options, ready)
    for name in untried:
        work.find(
            "mps-not-tried",
            name,
            "The values were verified on the CPU, but this Mac's GPU could not make room for them.",
        )


def _commit(
    work: Work, destination: Destination, staged: Staged, report: Report, run: dict[str, object]
) -> None:
    """The report goes first and vouches for both outputs, so a kill in between harms no rerun."""
    provenance.check_replaceable(destination, run)  # something may be there by now
    if destination.report is not None:
        outputs = {"output_files": stamps(staged.path)}
        if provenance.made_output(provenance.read_report(destination.record), destination.path):
            outputs["replaced_files"] = stamps(destination.path)
        access = access_of_file(work, destination.report)
        with Staged(destination.report, access) as staged_report:
            with staged_report.create() as file:
                activity.note("Writing the report")
                provenance.write_report(report, run | outputs, file)
            staged_report.commit()
    staged.commit()
