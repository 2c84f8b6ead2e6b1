"""Warns of an output whose name promises another format than it has."""

from __future__ import annotations

from pathlib import Path

from .._passes.conversion import Conversion
from .._tables.formats import FOREIGN_SUFFIXES

_FOR_TORCH_LOAD = (".pt", ".pth", ".ckpt", ".bin", ".tar")


def check_output_name(conversion: Conversion, output: Path) -> None:
    """A name that misleads no more than the source's did is the user's own habit."""
    suffix, before = output.suffix.lower(), Path(conversion.source.name).suffix.lower()
    kind = conversion.writer.format
    if suffix in FOREIGN_SUFFIXES and suffix != before:
        conversion.find(
            "misleading-name",
            "",
            f"The name says {FOREIGN_SUFFIXES[suffix]}, which ckptconv does not write. The output "
            "is for PyTorch.",
        )
    elif suffix in _FOR_TORCH_LOAD and kind.opened_with:
        as_it_was = before in _FOR_TORCH_LOAD and conversion.model.format is kind
        if not as_it_was:
            conversion.find(
                "misleading-name",
                "",
                f"Despite its name, torch.load rejects the output: it needs {kind.opened_with}.",
                advice="For a file that torch.load reads, convert with --format pt.",
            )
