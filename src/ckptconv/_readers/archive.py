"""Finds the checkpoint among the entries of a zip, a tar or a folder."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model
from .._errors import ReadError, damaged
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._tables.formats import MODEL_ARCHIVE, SAFETENSORS, SUFFIXES, ZIP, Format
from .._trees.tree import Entry, Kind
from . import foreign, model_archive, torch_zip

_BESIDE_DATA_PKL = ("version", ".data/version", "byteorder", "constants.pkl")


def members_of(entries: Iterable[Entry], files: Files) -> dict[str, Blob]:
    """The files, without Finder's litter."""
    return {e.name: e.open(files) for e in entries if e.kind is Kind.FILE and not e.is_litter}


def read(entries: Iterable[Entry], container: str, context: Context) -> Checkpoint | Model:
    entries = list(entries)
    members = members_of(entries, context.files)
    first_folder = next(iter(members), "").partition("/")[0] + "/"
    in_first = _under(first_folder, members)
    foreign.refuse_members(members)
    foreign.refuse_members(in_first)
    if not (tops := _torch_folders(members)):
        if "version" in in_first and set(candidates(in_first)) <= {"version", "constants.pkl"}:
            raise damaged("its data.pkl is missing")
        return _read_members(entries, members, container, context)
    top, inner = min(tops, key=len), in_first
    if top != first_folder:
        inner = _under(top, members)
        foreign.refuse_members(inner)
    if any(not other.startswith(top) for other in tops):
        raise not_one("several unzipped checkpoints")
    if any(".." in name.replace("\\", "/").split("/") for name in inner if ".." in name):
        raise damaged("a member's name leads out of the archive")
    checkpoint = torch_zip.read(inner, context)
    checkpoint.left_out = [name for name in members if not name.startswith(top)]
    outside = (entry for entry in entries if not entry.name.startswith(top))
    has_strays = len(entries) > len(inner) and any(entry.kind is Kind.FILE for entry in outside)
    if container != "zip":
        checkpoint.wrapping.append(container)
    elif top.count("/") != 1 or has_strays:  # torch wants one folder and nothing else
        checkpoint.wrapping.append("rezipped folder")
    return checkpoint


def unwrapped(blob: Blob, wrapping: str, context: Context) -> Checkpoint:
    checkpoint = context.open_nested(blob)
    checkpoint.wrapping.insert(0, wrapping)
    return checkpoint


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


def no_checkpoint() -> ReadError:
    return not_one("no checkpoint", "Check that it is the right file.")


def not_one(what: str, advice: str = "Unpack it and convert what you need.") -> ReadError:
    return ReadError("not-a-checkpoint", f"This archive holds {what}. {advice}")


def sniff(members: dict[str, Blob]) -> Format | None:
    """None for an unzipped checkpoint that was packed again."""
    if _torch_folders(members):
        return None
    names = candidates(members)
    if len(names) != 1:
        return MODEL_ARCHIVE
    kind = SAFETENSORS if names[0].lower().endswith(".safetensors") else ZIP
    return kind._replace(in_archive=True, is_archive=len(members) > 1)


def candidates(members: dict[str, Blob]) -> list[str]:
    """The members that may be checkpoints. Alone, one may have any name."""
    named = [name for name in members if name.lower().removesuffix(".gz").endswith(SUFFIXES)]
    return list(members) if len(members) == 1 else named


def _read_members(
    entries: list[Entry], members: dict[str, Blob], container: str, context: Context
) -> Checkpoint | Model:
    names, whole = candidates(members), context.wanted.whole
    if whole is None:
        whole = len(members) > 1
    if whole or len(names) != 1:
        model = model_archive.read(entries, container, context)
        names = [part.name for part in model.parts]
        if not names:
            raise no_checkpoint()
        if whole:
            return model
    if len(names) > 1:
        listed = ", ".join(posixpath.basename(name) for name in names[:4])
        raise not_one(
            f"several checkpoints ({listed})",
            "To convert them all in place, leave out -o and any flag that takes the weights out. "
            "For one alone, unpack the archive.",
        )
    checkpoint = unwrapped(members[names[0]], container, context)
    checkpoint.left_out += [other for other in members if other != names[0]]
    return checkpoint
