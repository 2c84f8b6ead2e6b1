"""Loads a checkpoint onto a device, through an unnamed temporary file that torch reads."""

from __future__ import annotations

import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from .._errors import NotReady
from .._options import Options
from .._runtime.loading import check_weights_only, torch_load
from .._streaming.atomic import write_errors
from .._tables.findings import FINDINGS
from .._trees.source import Source
from .._writers.writer import OutputFile
from .destination import Asked
from .steps import opened
from .ways_out import Advisor

if TYPE_CHECKING:
    import torch


def load(source: Source, device: torch.device, options: Options, weights_only: bool) -> Any:
    with write_errors(Path(tempfile.gettempdir())):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        try:
            output = _write(source, str(device), options, weights_only, file)
        except NotReady as refusal:
            Advisor(source, options, Asked(), reads_data=source.is_local).advise(refusal.report)
            raise NotReady(refusal.report) from None
        return torch_load(file, output, device, weights_only)


def _write(
    source: Source, device: str, options: Options, weights_only: bool, file: IO[bytes]
) -> OutputFile:
    with opened(source, options, "pt", whole=False) as work:
        for conversion in work.parts:
            conversion.device, conversion.loads, conversion.trusted = device, True, not weights_only
        work.run_passes()
        work.plan()
        (output,) = work.output
        output.from_python_2 = work.parts[0].inventory.has_undecoded_strings
        if weights_only:
            check_weights_only(output)
        with write_errors(Path(tempfile.gettempdir())):
            work.stream(lambda _: nullcontext(file))
            file.seek(0)
    for finding in work.all_findings:
        if FINDINGS[finding.code].warns_on_load:
            warnings.warn(f"{finding.path}: {finding.message}", stacklevel=4)
    return output
