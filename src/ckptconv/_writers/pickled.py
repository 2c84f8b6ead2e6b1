"""Plans the files that are built around pickles. Either kind may hold either kind as bytes.

The tensors' storages must have been planned.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .._checkpoint.checkpoint import CPU_IS_MEANT, Archive, Checkpoint
from .._checkpoint.dialect import TorchDialect
from .._checkpoint.inline import bytes_like
from .._checkpoint.model import Wanted
from .._errors import ReadError
from .._pickles.nodes import Node
from .._readers import new_context
from .._readers.legacy import CPU_MARK
from .._readers.storage_ids import StorageTable
from .._streaming.engine import write_sections
from .._streaming.sections import Data, Stream
from .._tables import limits
from .._tables.formats import PICKLE, TORCHSCRIPT, ZIP
from .tensor_pickler import TensorPickler
from .writer import Contents, OutputFile
from .zip_layout import plan_zip


def plan_archive(checkpoint: Checkpoint, contents: Contents) -> OutputFile:
    kind = TORCHSCRIPT if checkpoint.format.has_code else ZIP
    file = OutputFile(format=kind, weights_only=not kind.has_code)
    members: list[tuple[str, Sequence[Data]]] = []
    for name, pickle in checkpoint.pickles.items():
        pickler = TensorPickler(file, name, partial(_embed, file, contents), nested=False)
        sections = pickler.write(pickle)
        if pickler.is_large:
            _require_readable(sections, len(pickler.storages), contents)
        members.append((f"{name}.pkl", sections))
        members += [(f"{name}/{key}", each.streams) for key, each in enumerate(pickler.storages)]
    members += [(name, [Stream(blob)]) for name, blob in checkpoint.members.items()]
    members.append(("byteorder", [b"little"]))
    if not kind.has_code:  # there, the version says what the operators mean
        members.append(("version", [b"3\n"]))
    file.sections = plan_zip(members)
    return file


def _require_readable(sections: Sequence[Data], storages: int, contents: Contents) -> None:
    """Refuse a pickle that ckptconv could not read back. Only parsing it shows what it costs."""
    blob = contents.files.spool.written(lambda to: write_sections(sections, to, clamp=False))
    try:
        TorchDialect(new_context(contents.files, Wanted()), StorageTable(), storages).read(blob)
    except ReadError as error:
        if error.code != "limit":
            raise
        raise limits.unreadable("its pickle would be too long") from None


def plan_pickle(checkpoint: Checkpoint, contents: Contents) -> OutputFile:
    file = OutputFile(format=PICKLE, weights_only=False)
    pickler = TensorPickler(file, "data", partial(_embed, file, contents), nested=True)
    first, *rest = pickler.write(checkpoint.pickles["data"])
    if CPU_IS_MEANT in checkpoint.members and isinstance(first, bytes):
        first = first[:2] + CPU_MARK + first[2:]
    file.sections = [first, *rest]
    return file


def _embed(outer: OutputFile, contents: Contents, archive: Archive) -> Node:
    """Write an embedded archive to the spool now, as its spelling in the pickle needs its bytes.

    A pre-1.6 stream becomes a zip, which the same call to `torch.load` reads.
    """
    checkpoint, spool = archive.edited(), contents.files.spool
    file = (plan_pickle if checkpoint.format is PICKLE else plan_archive)(checkpoint, contents)
    blob = spool.written(lambda to: write_sections(file.sections, to, contents.options.clamps))
    outer.embedded.append((blob, file))
    return bytes_like(archive.original, blob, contents.files)
