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
from .._streaming.files import Files, reading
from .._streaming.inflate import gunzip, gunzip_head
from . import foreign, legacy, safetensors, sharded, torch_zip, zip_directory

SUFFIXES: tuple[str, ...]
SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar", ".jit")
SUFFIXES += (".torchscript", ".ptl", ".pkl", ".pickle", ".p", ".model")
_GZIP = b"\x1f\x8b"
_EMPTY_ZIP = b"PK\x05\x06"
_HEAD = 1024
_BESIDE_DATA_PKL = ("version", ".data/version", "byteorder", "constants.pkl")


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
        with reading() as files:
            blob = files.open(path)
            head = blob.read(0, _HEAD)
            if head.startswith(zip_directory.MAGIC):
                if head[: 30 + int.from_bytes(head[26:28], "little")].endswith(b"/data.pkl"):
                    return False  # torch's own, whose directory may be long
                names = _candidates(_without_litter(zip_directory.read_members(blob, files)))
                return len(names) == 1 and names[0].lower().endswith(".safetensors")
    except ReadError:
        return False  # reading it will say why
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
    return _open_members(_folder_members(path, files), "folder", context), context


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
        return _open_members(members, "zip", context)
    if head.startswith(_EMPTY_ZIP):
        raise _not_one("no checkpoint")
    if safetensors.matches(head):
        return safetensors.read(blob, context)
    if head.startswith(_GZIP):
        return _unwrapped(gunzip(blob, context.files), "gzip", context)
    if head[257:262] == b"ustar":
        from . import tar

        members = tar.read_members(blob)
        if set(members) >= tar.TORCH_MEMBERS:
            return tar.read(members, context)
        return _open_members(members, "tar", context)
    foreign.refuse_head(head)
    if zip_directory.MAGIC.startswith(head) or head == _GZIP[:1]:
        raise truncated("in its first bytes")
    try:
        return legacy.read(blob, context)
    except ReadError as error:
        if error.code in ("limit", "not-a-checkpoint", "source-changed"):
            raise
        if foreign.is_joblib(blob):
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


def _under(prefix: str, members: dict[str, Blob]) -> dict[str, Blob]:
    return {name[len(prefix) :]: b for name, b in members.items() if name.startswith(prefix)}


def _torch_folders(members: dict[str, Blob]) -> list[str]:
    """A data.pkl with none of torch's records beside it is an ordinary pickle of that name."""
    folders = {name.rpartition("/")[0] for name in members}
    tops = (n.removesuffix("data.pkl") for n in members if f"/{n}".endswith("/data.pkl"))
    return [
        top
        for top in tops
        if top + "data" in folders or any(top + name in members for name in _BESIDE_DATA_PKL)
    ]


def _open_members(everything: dict[str, Blob], container: str, context: Context) -> Checkpoint:
    members = _without_litter(everything)
    first = _under(next(iter(members), "").partition("/")[0] + "/", members)
    foreign.refuse_members(members)
    foreign.refuse_members(first)
    tops = _torch_folders(members)
    if not tops and "version" in first and set(_candidates(first)) <= {"version", "constants.pkl"}:
        raise damaged("its data.pkl is missing")
    if not tops:
        return _open_only_checkpoint(members, container, context)
    top = min(tops, key=len)
    inner = _under(top, members)
    foreign.refuse_members(inner)
    if any(not other.startswith(top) for other in tops):
        raise _not_one("several unzipped checkpoints")
    if any(".." in name.replace("\\", "/").split("/") for name in inner if ".." in name):
        raise damaged("a member's name leads out of the archive")
    checkpoint = torch_zip.read(inner, context)
    if container != "zip":
        checkpoint.wrapping.append(container)
    elif top.count("/") != 1 or any(not name.startswith(top) for name in everything):
        checkpoint.wrapping.append("rezipped folder")  # torch wants one folder and nothing else
    return checkpoint


def _not_one(what: str) -> ReadError:
    return ReadError(
        "not-a-checkpoint", f"This archive holds {what}. Unpack it and convert what you need."
    )


def _candidates(members: dict[str, Blob]) -> list[str]:
    """The members that may be checkpoints. Alone, one may have any name."""
    named = [name for name in members if name.lower().removesuffix(".gz").endswith(SUFFIXES)]
    return list(members) if len(members) == 1 else named


def _open_only_checkpoint(members: dict[str, Blob], wrapping: str, context: Context) -> Checkpoint:
    names = _candidates(members)
    if len(names) != 1:
        listed = ", ".join(posixpath.basename(name) for name in names[:4])
        raise _not_one(f"several checkpoints ({listed})" if names else "no checkpoint")
    return _unwrapped(members[names[0]], wrapping, context)
