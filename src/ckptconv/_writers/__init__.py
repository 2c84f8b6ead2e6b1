"""A writer for each format. Writers only plan: the engine does the writing."""

from __future__ import annotations

from .._tables.formats import Format
from . import plain_pickle, safetensors, sharded, torch_zip
from .writer import Writer

WRITERS: tuple[Writer, ...] = (
    torch_zip.WRITER,
    torch_zip.SCRIPT_WRITER,
    plain_pickle.WRITER,
    safetensors.WRITER,
    sharded.PT_WRITER,
    sharded.SAFETENSORS_WRITER,
)
PT = torch_zip.WRITER


def writer_named(name: str) -> Writer:
    return next(writer for writer in WRITERS if writer.format.name == name)


def writer_for_flag(flag: str | None, is_folder: bool = False) -> Writer | None:
    fitting = (w for w in WRITERS if w.flag == flag and w.format.is_folder == is_folder)
    return next(fitting, None) if flag else None


def settle_writer(asked: Writer | None, kind: Format, state_dict: bool) -> Writer:
    """A checkpoint keeps its own kind of file, unless it is cut down or another is asked for."""
    own = writer_named(kind.written_as)
    if state_dict or own.holds_only_weights:
        return asked or PT
    return own if asked is None or (asked is PT and own.flag == PT.flag) else asked
