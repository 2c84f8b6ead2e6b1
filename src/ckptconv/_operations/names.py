"""Warns of an output whose name promises another format than it has."""

from __future__ import annotations

from pathlib import Path

from .._passes.conversion import WholeConversion
from .._tables.formats import FOREIGN_SUFFIXES
from .._tables.libraries import archive_kind

_FOR_TORCH_LOAD = (".pt", ".pth", ".ckpt", ".bin", ".tar")


def check_output_name(whole: WholeConversion, output: Path) -> None:
    """A name that misleads no more than the source's did is the user's own habit."""
    suffix, before = output.suffix.lower(), Path(whole.source.name).suffix.lower()
    kind = whole.parts[0].writer.format
    if whole.model.is_whole:
        if archive_kind(output.name) not in (None, archive_kind(whole.source.name)):
            what = "an archive of the source's own kind" if whole.model.packing else "a folder"
            message = f"Despite its name, the output is {what}."
            whole.find("misleading-name", "", message, advice="Give -o a name that says so.")
    elif suffix in FOREIGN_SUFFIXES and suffix != before:
        whole.find(
            "misleading-name",
            "",
            f"The name says {FOREIGN_SUFFIXES[suffix]}, which ckptconv does not write. The output "
            "is for PyTorch.",
        )
    elif suffix in _FOR_TORCH_LOAD and kind.opened_with:
        as_it_was = before in _FOR_TORCH_LOAD and whole.model.format is kind
        if not as_it_was:
            whole.find(
                "misleading-name",
                "",
                f"Despite its name, torch.load rejects the output: it needs {kind.opened_with}.",
                advice="For a file that torch.load reads, convert with --format pt.",
            )
