"""Loads a checkpoint onto a device, through an unnamed temporary file that torch reads."""

from __future__ import annotations

import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._options import Options
from .._runtime.loading import check_weights_only, torch_load
from .._streaming.atomic import write_errors
from .._tables.findings import FINDINGS
from .._trees.source import Source
from .._writers import PT
from .steps import opened

if TYPE_CHECKING:
    import torch


def load(source: Source, device: torch.device, options: Options, weights_only: bool) -> Any:
    scratch = Path(tempfile.gettempdir())
    with write_errors(scratch):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        with opened(source, options, PT, whole=False) as work:
            for conversion in work.parts:
                conversion.device, conversion.trusted = str(device), not weights_only
            work.run_passes()
            work.plan()
            (output,) = work.output
            if weights_only:
                check_weights_only(output)
            with write_errors(scratch):
                work.stream(lambda _: nullcontext(file))
                file.seek(0)
        for finding in work.all_findings:
            if FINDINGS[finding.code].warns_on_load:
                warnings.warn(f"{finding.path}: {finding.message}", stacklevel=3)
        return torch_load(file, output, device, weights_only)
