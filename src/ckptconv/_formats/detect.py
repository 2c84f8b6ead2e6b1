"""Opens any source, choosing the reader by content."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path

from .. import _limits as limits
from .._checkpoint.dialect import Context
from .._checkpoint.model import Checkpoint
from .._errors import ReadError, damaged, truncated
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._streaming.inflate import gunzip, gunzip_head
from . import foreign, legacy, safetensors, sharded, torch_zip, zip_directory

SUFFIXES: tuple[str, ...]
SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar", ".jit")
SUFFIXES += (".torchscript", ".ptl", ".pkl", ".pickle", ".p", ".model")
_GZIP = b"\x1f\x8b"
_HEAD = 1024


def anchor(path: Path) -> Path:
    """The folder, if `path` is a file that stands for one: a shard index, or a data.pkl."""
    unzipped = path.name == "data.pkl" and os.path.isdir(path.with_name("data"))
    if (unzipped or _is_index(path)) and os.path.isfile(path):
        return path.parent
    return path


def _is_index(path: Path) -> bool:
    return ".index." in path.name.lower() and path.suffix.lower() == ".json"


def is_source_folder(path: Path) -> bool:
    """Whether a folder is one checkpoint, rather than a place to look for some."""
    unzipped = os.path.isfile(path / "data.pkl") and any(
        os.path.exists(path / name) for name in ("data", "version", ".data")
    )
    return unzipped or sharded.find_index(path) is not None or foreign.is_distributed(path)


def index_of(path: Path) -> Path | None:
    if os.path.isdir(path):
        return sharded.find_index(path)
    return path if _is_index(path) else None


def holds_safetensors(path: Path) -> bool:
    """A quick look, for naming an output before its source is read."""
    if (index := index_of(path)) is not None:
        return ".safetensors." in index.name
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD)
    except OSError:
        return False  # reading it will say why
    if head.startswith(zip_directory.MAGIC):
        name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return name.endswith(b".safetensors")
    return safetensors.matches(gunzip_head(head) if head.startswith(_GZIP) else head)


def open_path(path: Path, files: Files) -> tuple[Checkpoint, Context]:
    context = Context(files, limits.Budget(), open_blob)
    if (index := index_of(path)) is not None:
        return sharded.read(index, context), context
    path = anchor(path)
    if path.suffix == ".distcp":
        raise foreign.refusal("distributed")
    if not os.path.isdir(path):
        return open_blob(files.open(path), context), context
    if foreign.is_distributed(path):
        raise foreign.refusal("distributed")
    if not os.path.isfile(path / "data.pkl"):
        raise ReadError(
            "not-a-checkpoint",
            "This folder is neither a sharded model nor an unzipped checkpoint. Name a file in it.",
        )
    checkpoint = _open_members(_folder_members(path, files), context)
    checkpoint.wrapping.insert(0, "folder")
    return checkpoint, context


def _folder_members(folder: Path, files: Files) -> dict[str, Blob]:
    """Links are passed over: unzipping a stranger's file can make one that leads anywhere."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {
        f"archive/{path.relative_to(folder).as_posix()}": files.open(path)
        for path in sorted(paths)
        if path.is_file() and not path.is_symlink()
    }


def open_blob(blob: Blob, context: Context) -> Checkpoint:
    head = blob.read(0, _HEAD)
    if head.startswith(zip_directory.MAGIC):
        members = zip_directory.read_members(blob, context.files)
        return _open_members(members, context)
    if safetensors.matches(head):
        return safetensors.read(blob, context)
    if head.startswith(_GZIP):
        return _unwrapped(gunzip(blob, context.files), "gzip", context)
    if head[257:262] == b"ustar":
        from . import tar

        members = tar.read_members(blob)
        if set(members) >= tar.TORCH_MEMBERS:
            return tar.read(members, context)
        return _open_only_checkpoint(_without_litter(members), "tar", context)
    foreign.refuse_head(head)
    if zip_directory.MAGIC.startswith(head) or head == _GZIP[:1]:
        raise truncated("in its first bytes")
    try:
        return legacy.read(blob, context)
    except ReadError as error:
        if error.code in ("limit", "not-a-checkpoint", "source-changed"):
            raise
        if b"joblib.numpy_pickle" in blob.read(0, limits.MIB):  # raw arrays break up its pickle
            raise foreign.refusal("joblib") from None
        # Below protocol 2 a pickle has no signature, so any text can start like one.
        if head[0] == 0x80 or b"ctorch" in head or head.startswith(b"L11954703"):
            raise
        raise foreign.unrecognised(head) from None


def _unwrapped(blob: Blob, wrapping: str, context: Context) -> Checkpoint:
    checkpoint = context.open_nested(blob)
    checkpoint.wrapping.insert(0, wrapping)
    return checkpoint


def _without_litter(members: dict[str, Blob]) -> dict[str, Blob]:
    """Leave out what Finder adds."""
    return {
        name: blob
        for name, blob in members.items()
        if not name.startswith(("__MACOSX/", "._"))
        and not name.endswith(".DS_Store")
        and "/._" not in name
    }


def _open_members(everything: dict[str, Blob], context: Context) -> Checkpoint:
    members = _without_litter(everything)
    pickles = [name for name in members if name == "data.pkl" or name.endswith("/data.pkl")]
    top = min(pickles, key=len)[: -len("data.pkl")] if pickles else None
    prefix = top if top is not None else next(iter(members), "").partition("/")[0] + "/"
    inner = {name[len(prefix) :]: b for name, b in members.items() if name.startswith(prefix)}
    foreign.refuse_members(members)
    foreign.refuse_members(inner)
    if top is None and "version" in inner:
        raise damaged("its data.pkl is missing")
    if top is None:
        return _open_only_checkpoint(members, "zip", context)
    if any(not name.startswith(top) for name in pickles):
        raise _not_one("several unzipped checkpoints")
    if any(".." in name.replace("\\", "/").split("/") for name in inner):
        raise damaged("a member's name leads out of the archive")
    checkpoint = torch_zip.read(inner, context)
    if top.count("/") != 1 or any(not name.startswith(top) for name in everything):
        checkpoint.wrapping.append("rezipped folder")  # torch wants one folder and nothing else
    return checkpoint


def _not_one(what: str) -> ReadError:
    return ReadError(
        "not-a-checkpoint", f"This archive holds {what}. Unpack it and convert what you need."
    )


def _open_only_checkpoint(members: dict[str, Blob], wrapping: str, context: Context) -> Checkpoint:
    names = list(members)
    if len(names) > 1:
        names = [name for name in names if name.lower().removesuffix(".gz").endswith(SUFFIXES)]
    if len(names) != 1:
        listed = ", ".join(posixpath.basename(name) for name in names[:4])
        raise _not_one(f"several checkpoints ({listed})" if names else "no checkpoint")
    return _unwrapped(members[names[0]], wrapping, context)
