"""Many sources in one call: finding them, and giving each its own output."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._errors import ReadError, bad_option
from .._readers import SUFFIXES, is_model, is_searched
from .._streaming.atomic import PARTIAL, REPLACED
from .._streaming.files import reading
from .._tables.libraries import MODEL_ARCHIVES, is_vocabulary
from .._trees.source import Source
from .._trees.tree import Entry, Kind, Tree
from .._trees.zip import read_zip
from . import provenance
from .destination import Destination, default_report
from .names import cached_repository
from .protection import place

_SUFFIXES = (*SUFFIXES, *(f"{suffix}{z}" for suffix in SUFFIXES for z in (".gz", ".zip")))
_SUFFIXES += MODEL_ARCHIVES
_SURE_MEMBERS = (".pt", ".pth", ".ckpt", ".safetensors", "pytorch_model.bin", "/constants.pkl")


class Found(NamedTuple):
    source: Source
    within: Path | None = None  # its folder under the one that was searched


def _search(folder: Source, skip: Path | None) -> Iterator[Found]:
    tree, to_enter = folder.tree(), set()

    def is_visible(name: str, base_name: str) -> bool:
        return (
            not base_name.startswith((".", "__MACOSX", "__pycache__"))
            and not name.endswith((PARTIAL, REPLACED))
            and not tree.get(f"{name}/pyvenv.cfg")  # its .pth files are not models
            and (skip is None or place(folder.inside(name).path) != skip)
        )

    for entry in tree.walk(enter=lambda name: name in to_enter):
        source = folder.inside(entry.name)
        if entry.kind is not Kind.FOLDER:
            is_wanted = _is_checkpoint(entry, tree)
        elif not is_visible(entry.name, entry.base_name):
            continue
        elif is_searched(source):
            to_enter.add(entry.name)
            continue
        else:
            is_wanted = not is_model(source) or _has_weights(source)
        if is_wanted:
            is_cached = cached_repository(source.path.parent)  # whose layout is not to be mirrored
            yield Found(source, Path() if is_cached else Path(entry.name).parent)


def _has_weights(model: Source) -> bool:
    """A config.json alone does not make a model: any folder may have one."""
    tree = model.tree()
    entries = tree.walk(enter=lambda name: not posixpath.basename(name).startswith("."))
    return any(entry.kind is not Kind.FOLDER and _is_checkpoint(entry, tree) for entry in entries)


def _is_checkpoint(entry: Entry, tree: Tree) -> bool:
    name = entry.name.lower()
    if name.endswith(_SUFFIXES):
        return not _is_something_else(entry, tree)
    is_visible_zip = name.endswith(".zip") and not entry.base_name.startswith(".")
    return is_visible_zip and _has_checkpoint_member(entry)


def _has_checkpoint_member(archive: Entry) -> bool:
    """Only members whose names leave no doubt count."""
    with suppress(ReadError), reading() as files:
        members = read_zip(archive.open(files), files).walk()
        return any(member.name.lower().endswith(_SURE_MEMBERS) for member in members)
    return False


def _is_something_else(entry: Entry, tree: Tree) -> bool:
    """Hidden, or what only shares a checkpoint's suffix: a vocabulary, or OpenVINO's weights."""
    name = entry.name
    if entry.base_name.startswith("."):
        return True
    if name.endswith(".bin") and tree.has_file(f"{name[:-3]}xml") and "openvino" in name:
        return True
    if not name.lower().endswith(".model") or entry.kind is not Kind.FILE:
        return False
    with suppress(ReadError), reading() as files:
        head = entry.open(files).read(0, 4)
        # A SentencePiece vocabulary starts with the byte of a new line.
        return head[:1] == b"\n" or (is_vocabulary(name) and not head.startswith((b"PK", b"\x80")))
    return False


def is_batch(sources: Sequence[Source]) -> bool:
    return len(sources) > 1 or is_searched(sources[0])


def find_sources(sources: Sequence[Source], out_dir: Path | None = None) -> list[Found]:
    found: dict[str, Found] = {}
    for source in sources:
        items = [Found(source)]
        if is_searched(source):
            items = list(_search(source, skip=out_dir and place(out_dir)))
        for item in items:
            found.setdefault(item.source.location, item)
    if not found:
        raise ReadError(
            "no-checkpoint",
            f"There is no checkpoint in {', '.join(map(str, sources))}. ckptconv looks for "
            f"{' '.join(SUFFIXES)}; give any other file by its own name.",
        )
    return list(found.values())


def assign(
    found: list[Found], choose: Callable[[Found], Destination]
) -> tuple[list[tuple[Source, Destination]], list[Source]]:
    """Each source with its destination, and the earlier outputs that were passed over."""
    chosen = []
    for item in found:
        chosen.append((item, choose(item)))
        if len(found) > 1:  # the disk may not have room for all of them unpacked at once
            item.source.gunzipped.forget()
    outputs = {place(destination.path): item for item, destination in chosen}
    jobs, passed = [], []
    in_batch = len(found) > 1 or any(item.within is not None for item in found)
    taken: dict[Path, Source] = {}
    for item, destination in chosen:
        if in_batch and _is_earlier_output(item, outputs):
            passed.append(item.source)
            continue
        other = taken.setdefault(place(destination.path), item.source)
        if other != item.source:
            raise bad_option(
                f"{other} and {item.source} would both be written to {destination.path}, so "
                "nothing was converted. Rename one, or convert them in separate calls."
            )
        jobs.append((item.source, destination))
    return jobs, passed


def _is_earlier_output(item: Found, outputs: dict[Path, Found]) -> bool:
    """An output is known by its report, or by being what its neighbour would be converted to."""
    if not item.source.is_local:
        return False
    path = item.source.path
    ours = provenance.made_output(provenance.read_report(default_report(path)), path)
    maker = outputs.get(place(path), item)
    if item.within is None:
        return ours and maker is not item
    return ours or (maker is not item and maker.source.path.parent == path.parent)
