"""A reader for each format. The first in READERS that matches an input reads it."""

from __future__ import annotations

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model, Part, Wanted
from .._errors import ReadError
from .._streaming.blobs import Blob
from .._streaming.files import Files, reading
from .._tables import formats, limits
from .._trees.source import Input, Source, is_index_name
from . import (
    distributed,
    foreign,
    gzip,
    legacy,
    model_folder,
    padded_zip,
    safetensors,
    tar,
    unzipped,
    zip,
)
from .reader import Reader

READERS: tuple[Reader, ...] = (
    model_folder.SHARDED,
    distributed.READER,
    foreign.DISTRIBUTED,
    unzipped.READER,
    model_folder.READER,
    unzipped.ANY_FOLDER,  # takes every other folder
    zip.READER,
    safetensors.READER,
    gzip.READER,
    tar.READER,
    padded_zip.READER,
    foreign.READER,
    legacy.READER,  # takes every other file, as an old pickle has no signature
)
OWN_SUFFIXES = tuple(suffix for reader in READERS for suffix in reader.suffixes)
SUFFIXES = (*formats.SUFFIXES, *OWN_SUFFIXES)


def _reader_for(found: Input) -> Reader:
    return next(reader for reader in READERS if reader.matches(found))


def is_searched(source: Source) -> bool:
    """Whether the source is a folder to look for checkpoints in, and not one source."""
    return source.is_folder and _reader_for(source.open(Files())) is unzipped.ANY_FOLDER


def is_model(source: Source) -> bool:
    return source.is_folder and _reader_for(source.open(Files())) is model_folder.READER


def sniff(source: Source) -> formats.Format:
    """A quick look, for naming the output. If it fails, reading the source will say why."""
    try:
        with reading(wants_data=False) as files:
            found = source.open(files)._replace(gunzipped=source.gunzipped)
            look = _reader_for(found).sniff
            return (look and look(found, files)) or formats.ZIP
    except ReadError as error:
        if error.code == "network":  # it may work the next time, and the guess would be wrong
            raise
    return formats.SHARDED_PT if is_index_name(source.name) else formats.ZIP


def new_context(files: Files, wanted: Wanted) -> Context:
    return Context(files, limits.Budget(), _read_blob, wanted)


def read_source(source: Source, files: Files, wanted: Wanted) -> tuple[Model, Context]:
    context = new_context(files, wanted)
    found = source.open(files)._replace(gunzipped=source.gunzipped)
    result = _reader_for(found).read(found, context)
    if isinstance(result, Checkpoint):
        part = Part(result, original=found.blob)
        result = Model(result.format, [part], left_out=result.left_out)
    return result, context


def _read_blob(blob: Blob, context: Context) -> Checkpoint:
    found = Input.of(blob)
    result = _reader_for(found).read(found, context)
    assert isinstance(result, Checkpoint)  # only what the user names can be a whole model
    return result
