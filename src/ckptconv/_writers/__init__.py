"""A writer for each format. Writers only plan: the engine does the writing."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._tables.formats import PICKLE, Format
from . import plain_pickle, safetensors, sharded, torch_zip
from .writer import Writer


class Request(NamedTuple):
    """All that the choice of a writer depends on."""

    source: Format
    flag: str | None = None  # as for --format, though the output's name may have asked for it
    in_shards: bool = False
    state_dict: bool = False


WRITERS: tuple[tuple[Writer, Callable[[Request], bool]], ...] = (  # the first that fits
    (sharded.SAFETENSORS_WRITER, lambda asked: asked.in_shards and asked.flag == "safetensors"),
    (sharded.PT_WRITER, lambda asked: asked.in_shards),
    (safetensors.WRITER, lambda asked: asked.flag == "safetensors"),
    (torch_zip.WRITER, lambda asked: asked.state_dict),
    (torch_zip.SCRIPT_WRITER, lambda asked: asked.source.has_code),
    (plain_pickle.WRITER, lambda asked: asked.source is PICKLE and asked.flag is None),
    (torch_zip.WRITER, lambda _: True),
)
FLAGS = sorted({writer.flag for writer, _ in WRITERS if writer.flag})
FLAG_BY_SUFFIX = {writer.suffix: writer.flag for writer, _ in WRITERS if writer.suffix}


def choose_writer(asked: Request) -> Writer:
    return next(writer for writer, fits in WRITERS if fits(asked))
