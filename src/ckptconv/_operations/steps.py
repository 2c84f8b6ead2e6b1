"""The one way through: read, run the passes, plan, stream, report.

`check` stops after the passes, `convert` streams to a staged output and `load` to a temporary file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import IO

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.imports import beyond_safe
from .._checkpoint.inventory import Inventory
from .._checkpoint.model import Model
from .._checkpoint.tensors import Tensor
from .._errors import NotReady
from .._options import Options
from .._passes import PASSES
from .._passes.conversion import Conversion
from .._passes.losses import report_losses
from .._readers import read_source
from .._readers.embedded import open_embedded
from .._report import Finding, Report
from .._streaming.engine import write_sections
from .._streaming.files import Files, reading
from .._streaming.sections import Stream, size_of
from .._tables import limits
from .._tables.findings import BLOCKER, SEVERITIES
from .._tables.formats import Format
from .._trees.source import Source
from .._writers import settle_writer, writer_for_flag
from .._writers.writer import Contents, OutputFile, Writer
from .collector import collector_paused

Progress = Callable[[int, int], None]
Opener = Callable[[OutputFile], AbstractContextManager[IO[bytes] | None]]


@contextmanager
def opened(source: Source, options: Options, writer: Writer | None = None) -> Iterator[Work]:
    """Parse the source. Without a `writer`, the output would be of the source's own kind."""
    with collector_paused(), reading() as files:
        model, context = read_source(source, files)
        if writer is None and model.format.is_folder:
            writer = writer_for_flag("pt", is_folder=True)
        work = Work(source, options, files, model, [part.checkpoint for part in model.parts])
        for part in model.parts:
            inventory = open_embedded(part.checkpoint, context)
            _name_tensors(inventory)
            own = settle_writer(writer, part.checkpoint.format, options.state_dict)
            work.conversions.append(
                Conversion(source, model, part, options, own, files, context.budget, inventory)
            )
        yield work


def _name_tensors(inventory: Inventory) -> None:
    """So that an error in reading one can say which it was."""
    for tensor, paths in inventory.tensors.items():
        if type(tensor) is Tensor:
            tensor.path, checksum = paths[0], tensor.storage.blob.checksum
            if checksum is not None and checksum.size == tensor.storage.size:
                checksum.tensor = checksum.tensor or paths[0]


@dataclass
class Work:
    """A source's parts on their way to one output and one report."""

    source: Source
    options: Options
    files: Files
    model: Model
    as_read: list[Checkpoint]
    conversions: list[Conversion] = field(default_factory=list)
    output_format: Format | None = None
    output: list[OutputFile] = field(default_factory=list)

    def run_passes(self) -> None:
        for conversion in self.conversions:
            for run in PASSES:
                run(conversion)

    def plan(self) -> None:
        self.output_format = self.conversions[0].writer.format
        copied = self.model.files if self.output_format.is_folder else {}
        named = {name: OutputFile([Stream(blob)], name) for name, blob in copied.items()}
        for each in self.conversions:
            tensors, shards = each.inventory.tensors, each.part.shards
            contents = Contents(
                each.checkpoint, tensors, self.options, each.reshapes, shards, self.files
            )
            named |= {file.name: file for file in each.writer.plan(contents)}
        self.output = list(named.values())
        what = "through shared or repeated data, the output"
        limits.check_growth(what, self.output_size, self.files.size)

    def stream(self, create: Opener, progress: Progress | None = None) -> None:
        """Some blockers show only now, so the caller keeps nothing until this has returned."""
        done, total = 0, self.output_size

        def advance(size: int) -> None:
            nonlocal done
            done += size
            if progress is not None:
                progress(done, total)

        self.stop_if_blocked()
        for file in self.output:
            with create(file) as handle:
                write_sections(file.sections, handle, self.options.clamps, advance)
        self.files.confirm_unchanged()
        for conversion in self.conversions:
            report_losses(conversion)
        self.stop_if_blocked()

    def stop_if_blocked(self) -> None:
        if self.blocked and not self.options.best_effort:
            raise NotReady(self.report())

    @property
    def imports(self) -> set[str]:
        """Those of the output, or if none is planned, those of the source."""
        if self.output_format is None:
            return {name for checkpoint in self.as_read for name in checkpoint.names}
        return {name for file in self.output for name in file.imports}

    @property
    def weights_only(self) -> bool:
        """Of the output or the source, as `imports` is."""
        if self.output_format is None:
            return all(checkpoint.loads_weights_only for checkpoint in self.as_read)
        return all(file.weights_only for file in self.output)

    @property
    def output_size(self) -> int:
        return sum(size_of(file.sections) for file in self.output)

    @property
    def findings(self) -> list[Finding]:
        return [finding for each in self.conversions for finding in each.findings]

    @property
    def blocked(self) -> bool:
        return any(finding.severity == BLOCKER for finding in self.findings)

    def report(self) -> Report:
        changes = [change for each in self.conversions for change in each.changes]
        blocked = self.blocked
        return Report(
            source=str(self.source),
            target=self.options.target,
            ready=not blocked and (self.output_format is not None or not changes),
            convertible=not blocked,
            source_format=self.model.format.name,
            output_format=self.output_format.name if self.output_format else None,
            tensors=sum(len(each.inventory.tensors) for each in self.conversions),
            selected=self.conversions[0].selected,
            changes=changes,
            findings=sorted(self.findings, key=lambda finding: SEVERITIES.index(finding.severity)),
            omitted=[path for each in self.conversions for path in each.omitted],
            imports=beyond_safe(self.imports),
            weights_only=self.weights_only,
            source_size=self.files.size,
            output_size=self.output_size if self.output_format else None,
        )
