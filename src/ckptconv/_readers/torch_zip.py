"""Reads the archives of `torch.save` (from 1.6) and `torch.jit.save`, zipped or not."""

from __future__ import annotations

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context, TorchDialect
from .._errors import damaged, unsupported
from .._pickles.nodes import Pickle
from .._streaming.blobs import Blob
from .._tables.formats import TORCHSCRIPT, ZIP
from .storage_ids import StorageTable

# These describe the source's own bytes. A kept .format_version would even make torch compute
# storage offsets by its own writer's padding, and read wrong tensors.
_LAYOUT_MEMBERS = ("byteorder", ".format_version", ".storage_alignment", ".data/serialization_id")
_IN_MEMORY = 32 << 20  # a larger pickle holds data, which must stay in the file


def read(members: dict[str, Blob], context: Context) -> Checkpoint:
    """`members` are named from the folder that holds data.pkl."""
    _refuse_namesakes(members)
    order = members["byteorder"].read_all(64, "byteorder") if "byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise damaged("its byteorder is neither little nor big")
    scripted = "constants.pkl" in members
    # A trace's traced_inputs.pkl is not read: torch leaves its storages empty.
    names = ("data", "constants") if scripted else ("data",)
    pickles = {
        name: _read_pickle(name, members, order == b"big", context)
        for name in names
        if f"{name}.pkl" in members
    }
    taken = {*_LAYOUT_MEMBERS, *(f"{name}.pkl" for name in pickles)}
    folders = tuple(f"{name}/" for name in pickles)
    rest = {k: v for k, v in members.items() if not k.startswith(folders) and k not in taken}
    if not scripted:
        rest = {k: v for k, v in rest.items() if k not in ("version", ".data/version")}
    elif "version" not in rest and ".data/version" not in rest:
        raise damaged("its version member is missing")
    return Checkpoint(TORCHSCRIPT if scripted else ZIP, pickles, rest)


def _refuse_namesakes(members: dict[str, Blob]) -> None:
    """torch finds members whatever their case, so it could read either."""
    folded: dict[str, str] = {}
    for name in members:
        if (other := folded.setdefault(name.lower(), name)) != name:
            raise unsupported(f"its members {other} and {name} differ only by letter case")


def _read_pickle(name: str, members: dict[str, Blob], big_endian: bool, context: Context) -> Pickle:
    table, source = StorageTable(), members[f"{name}.pkl"]
    source.verify()
    if source.size <= _IN_MEMORY:
        source = Blob.of(source.read(0, source.size))
    pickle = TorchDialect(context, table, len(members)).read(source)
    for key, storage in table.storages.items():
        blob = members.get(f"{name}/{key}")
        if blob is None:
            raise damaged(f"the storage {name}/{key} is missing")
        if blob.size != storage.size:
            raise damaged(f"{name}/{key} has {blob.size:,} bytes, and should have {storage.size:,}")
        storage.blob = blob
        storage.big_endian = big_endian
    return pickle
