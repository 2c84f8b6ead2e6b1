"""Lists the files that the output lacks, and says how to convert the model with them."""

from __future__ import annotations

from ..._shell import path_word
from ..._tables.libraries import archive_suffix
from ..._trees.source import Source
from ..conversion import WholeConversion

_FOR_THE_WHOLE = ("--target", "--dtype", "--dequantize", "--on-overflow")


def note_part_of_model(whole: WholeConversion, model: Source, message: str) -> None:
    flags = [flag for flag in whole.options.flags() if flag.startswith(_FOR_THE_WHOLE)]
    command = " ".join(["ckptconv convert", path_word(model), *flags])
    if not any(finding.code == "part-of-model" for finding in whole.findings):
        whole.find("part-of-model", "", message, command=command)


def list_left_out(whole: WholeConversion) -> None:
    model = whole.model
    for remark in model.remarks:
        whole.find(*remark)
    for name in model.supplied:
        whole.change("file", name, "missing", "written")
    whole.omitted += model.left_out
    is_unpacked = not model.is_whole and not model.format.is_folder
    if is_unpacked and model.left_out and archive_suffix(whole.source.name):
        message = "This is only the weights of a model, without its other files."
        note_part_of_model(whole, whole.source, message)
