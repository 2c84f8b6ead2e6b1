"""The one way through: read, run the passes, plan, stream, report.

`check` stops after the passes, `convert` streams to a staged output and `load` to a temporary file.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, TypeVar

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.imports import beyond_safe
from .._checkpoint.model import Wanted
from .._checkpoint.tensors import Tensor
from .._errors import NotReady
from .._options import Options
from .._passes import STAGES, WHOLE_PASSES
from .._passes.conversion import Conversion, WholeConversion
from .._passes.dtypes.losses import report_losses
from .._passes.model.copies import leave_out_blocked_copies
from .._readers import read_source
from .._report import Change, Finding, Report
from .._streaming import activity
from .._streaming.cloning import clone
from .._streaming.engine import write_sections
from .._streaming.files import reading
from .._streaming.in_place import Kept, kept_of
from .._streaming.sections import Stream, size_of
from .._tables import limits
from .._tables.findings import BLOCKER, SEVERITIES
from .._tables.formats import Format
from .._trees.source import Source
from .._writers.whole import copy_of, part_name
from .._writers.writer import Contents, OutputFile
from .collector import collector_paused
from .nested import check_packed
from .parts import add_parts

_Item = TypeVar("_Item", Change, Finding)
_SEVERITY = operator.attrgetter("severity")
Progress = Callable[[int, int], None]
Opener = Callable[[OutputFile], AbstractContextManager[IO[bytes] | None]]


@contextmanager
def opened(
    source: Source,
    options: Options,
    flag: str | None = None,
    whole: bool | None = None,
    wants_data: bool = True,
) -> Iterator[Work]:
    """Parse the source. `flag` is the format that is asked for, as in a Destination.

    `whole` says whether the output is a whole model. It is None where there will be no output.
    """
    activity.note("Reading")
    with collector_paused(), reading(wants_data) as files:
        model, context = read_source(source, files, Wanted(whole, options.variant, options.drop))
        work = Work(source, model, options, files, as_read=[p.checkpoint for p in model.parts])
        add_parts(work, context, flag, writes=whole is not None)
        yield work
        if wants_data:
            source.finished()


def as_it_is(source: Source, options: Options) -> Report:
    """What the passes find, with no data read and no output in mind."""
    with opened(source, options, wants_data=False) as work:
        for conversion in work.parts:
            conversion.only_checks = True
        work.run_passes()
        work.files.confirm_unchanged()
        return work.report()


@dataclass(kw_only=True)
class Work(WholeConversion):
    """A source's parts on their way to one output and one report."""

    as_read: list[Checkpoint]
    output_format: Format | None = None
    planned: dict[Conversion | None, list[OutputFile]] = field(default_factory=dict)

    @property
    def output(self) -> list[OutputFile]:
        """The files that are copied, then those of each part."""
        return [file for each in (None, *self.parts) for file in self.planned.get(each, ())]

    def run_passes(self) -> None:
        activity.note("Looking at each tensor")
        for run in itertools.chain(*STAGES):
            for conversion in self.parts:
                run(conversion)
        for run_whole in WHOLE_PASSES:
            run_whole(self)
        check_packed(self, as_it_is)

    def plan(self) -> None:
        activity.note("Planning")
        model = self.model
        self.output_format = model.format if model.is_whole else self.parts[0].writer.format
        if model.is_whole:
            for name, blob in model.files.items():
                blob.fetch()
                self.planned.setdefault(None, []).append(OutputFile([Stream(blob)], name))
        for conversion in self.parts:
            self.planned[conversion] = self._plan_part(conversion)
        what = "through shared or repeated data, the output"
        limits.check_growth(what, self.output_size, self.files.size)

    def _plan_part(self, each: Conversion) -> list[OutputFile]:
        part, tensors = each.part, each.inventory.tensors
        is_untouched = not (tensors or each.changes or each.omitted or each.findings)
        if each.is_verbatim:
            for tensor in (tensor for tensor in tensors if type(tensor) is Tensor):
                tensor.storage.blob.verify()
        if each.is_verbatim or (self.model.is_whole and part.weights is None and is_untouched):
            return [copy_of(part)]
        contents = Contents(each.checkpoint, tensors, each.options, each.reshapes, part, self.files)
        files = each.writer.plan(contents)
        if self.model.is_whole and not each.writer.format.is_folder:
            files[0].name = part_name(part, each.writer)
        return files

    def stream(
        self, create: Opener, progress: Progress | None = None, clones: bool = False
    ) -> None:
        """Some blockers show only now, so the caller keeps nothing until this has returned."""
        done, total = 0, self.output_size

        def advance(size: int) -> None:
            nonlocal done
            done += size
            if progress is not None:
                progress(done, total)

        self.stop_if_blocked()
        activity.note("Converting")
        for file in self.output:
            with create(file) as handle:
                if clones and handle is not None:
                    file.kept = _start_as_a_clone(file, handle)
                write_sections(file.sections, handle, self.options.clamps, advance, file.kept)
        self.files.confirm_unchanged()
        for conversion in self.parts:
            report_losses(conversion)
        leave_out_blocked_copies(self)
        self.stop_if_blocked()

    def stop_if_blocked(self) -> None:
        if self.blocked and not self.options.best_effort:
            raise NotReady(self.report())

    @property
    def imports(self) -> set[str]:
        """The names that the output imports, or the source if no output is planned."""
        if self.output_format is None:
            return {name for checkpoint in self.as_read for name in checkpoint.names}
        return {name for file in self.output for name in file.imports}

    @property
    def operators_from(self) -> list[str]:
        return sorted({package for each in self.parts for package in each.operators_from})

    @property
    def weights_only(self) -> bool:
        """Whether the output loads with weights_only=True, or the source if none is planned."""
        if self.output_format is None:
            return all(checkpoint.loads_weights_only for checkpoint in self.as_read)
        return all(file.weights_only for file in self.output)

    @property
    def output_size(self) -> int:
        return sum(size_of(file.sections) for file in self.output)

    @property
    def all_findings(self) -> list[Finding]:
        own = (_addressed(each, each.findings) for each in self.parts)
        return list(itertools.chain(*own, self.findings))

    @property
    def blocked(self) -> bool:
        return any(BLOCKER in map(_SEVERITY, notes.findings) for notes in (self, *self.parts))

    def report(self) -> Report:
        own = (_addressed(each, each.changes) for each in self.parts)
        changes, findings = list(itertools.chain(*own, self.changes)), self.all_findings
        omitted = [each.address(path) for each in self.parts for path in each.omitted]
        blocked = self.blocked
        return Report(
            source=str(self.source),
            target=self.options.target,
            ready=not blocked and (self.output_format is not None or not changes),
            convertible=not blocked,
            source_format=self.model.format.name,
            output_format=self.output_format.name if self.output_format else None,
            tensors=sum(len(each.inventory.tensors) for each in self.parts),
            selected=self.parts[0].selected,
            changes=changes,
            findings=[f for severity in SEVERITIES for f in findings if f.severity == severity],
            omitted=omitted + self.omitted,
            imports=sorted({*beyond_safe(self.imports), *self.operators_from}),
            weights_only=self.weights_only,
            source_size=self.files.size,
            output_size=self.output_size if self.output_format else None,
        )


def _start_as_a_clone(file: OutputFile, handle: IO[bytes]) -> Kept | None:
    """None if it is not worth it, or the disk cannot. The engine writes over whatever differs."""
    kept = kept_of(file.sections)
    if kept is None or not clone(kept.file.handle(), handle):
        return None
    handle.truncate(size_of(file.sections))
    return kept


def _addressed(conversion: Conversion, items: list[_Item]) -> list[_Item]:
    return [_with_label(conversion, item) for item in items] if conversion.part.label else items


def _with_label(conversion: Conversion, item: _Item) -> _Item:
    item = replace(item, path=conversion.address(item.path))
    if isinstance(item, Change):
        item.aliases = tuple(map(conversion.address, item.aliases))
    elif conversion.part.weights is None:
        item._ways += ("drop-file",)
    return item
