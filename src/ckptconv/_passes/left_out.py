"""Lists the files that the output lacks, and says how to convert the model with them."""

from __future__ import annotations

import shlex

from .._readers.layout import earlier_outputs
from .._readers.parts import is_named_as_checkpoint
from .._streaming.atomic import PARTIAL
from .._tables.libraries import archive_suffix
from .._trees.source import Source
from .._trees.tree import Kind
from .conversion import WholeConversion

_ONE_FILE = "This is only the weights of a model, without its other files."


def command_for_whole(whole: WholeConversion, model: Source) -> str:
    name, target = model.whole.absolute().name or "model", whole.options.target
    suffix = "" if model.is_folder else archive_suffix(name)
    beside = (
        model.whole.absolute().with_name
        if model.whole.name in ("", "..")
        else model.whole.with_name
    )
    output = beside(f"{name.removesuffix(suffix)}.{target}{suffix}")
    return shlex.join(["ckptconv", "convert", str(model), "-o", str(output)])


def list_left_out(whole: WholeConversion) -> None:
    model, source = whole.model, whole.source
    for remark in model.remarks:
        whole.find(*remark)
    whole.omitted += model.left_out
    if source.model is not None and not model.format.is_folder:
        whole.omitted += () if whole.parts[0].only_checks else _other_files(source.model)
        whole.find("part-of-model", "", _ONE_FILE, command=command_for_whole(whole, source.model))
    elif (
        model.left_out
        and not model.format.is_folder
        and not model.is_whole
        and archive_suffix(source.name)
    ):
        whole.find("part-of-model", "", _ONE_FILE, command=command_for_whole(whole, source))


def _other_files(model: Source) -> list[str]:
    """Its other checkpoints are converted by the same search."""
    entries = model.tree().walk(enter=lambda name: not name.rpartition("/")[2].startswith("."))
    names = [e.name for e in entries if e.kind is Kind.FILE and not e.is_finder_file]
    ours = earlier_outputs(names)
    return [
        n
        for n in names
        if n not in ours and not is_named_as_checkpoint(n) and not n.endswith(PARTIAL)
    ]
