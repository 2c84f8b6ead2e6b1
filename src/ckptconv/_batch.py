"""Many sources in one call: finding them, and giving each its own output."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import _provenance as provenance
from ._destination import Destination, default_report, place
from ._errors import ReadError, bad_option
from ._formats import detect
from ._streaming.atomic import PARTIAL, REPLACED
from ._streaming.files import cannot_read

_SUFFIXES = (*detect.SUFFIXES, *(f"{s}{z}" for s in detect.SUFFIXES for z in (".gz", ".zip")))


@dataclass(frozen=True)
class Found:
    path: Path
    within: Path | None = None  # its folder under the one that was searched


def _search(folder: Path, skip: Path | None) -> Iterator[Found]:
    def fail(error: OSError) -> None:
        raise cannot_read(Path(error.filename), error)

    for parent, folders, names in os.walk(folder, onerror=fail):
        here = Path(parent)
        visible = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX", "__pycache__"))
            and not name.endswith((PARTIAL, REPLACED))
            and not os.path.exists(here / name / "pyvenv.cfg")  # its .pth files are not models
            and (skip is None or place(here / name) != skip)
        )
        whole = [name for name in visible if detect.is_source_folder(here / name)]
        folders[:] = [name for name in visible if name not in whole]
        files = [name for name in names if name.lower().endswith(_SUFFIXES) and name[0] != "."]
        for name in sorted(files + whole):
            yield Found(here / name, here.relative_to(folder))


def is_search(path: Path) -> bool:
    return os.path.isdir(path) and not detect.is_source_folder(path)


def find_sources(paths: Sequence[Path], out_dir: Path | None = None) -> list[Found]:
    found: dict[tuple[str, str], Found] = {}
    for path in paths:
        for item in _search(path, out_dir and place(out_dir)) if is_search(path) else [Found(path)]:
            whole = detect.anchor(item.path)
            found.setdefault((os.path.realpath(whole.parent), whole.name), item)
    if not found:
        raise ReadError(
            "no-checkpoint",
            f"There is no checkpoint in {', '.join(map(str, paths))}. ckptconv looks for "
            f"{' '.join(detect.SUFFIXES)}; give any other file by its own name.",
        )
    return list(found.values())


def assign(
    found: list[Found], choose: Callable[[Found], Destination]
) -> tuple[list[tuple[Path, Destination]], list[Path]]:
    """Each source with its destination, and the earlier outputs that were passed over."""
    chosen = [(item, choose(item)) for item in found]
    outputs = {place(destination.path): item for item, destination in chosen}
    jobs, passed = [], []
    taken: dict[Path, Path] = {}
    for item, destination in chosen:
        if len(found) > 1 or item.within is not None:
            ours = provenance.made_output(
                provenance.read_report(default_report(item.path)), item.path
            )
            maker = outputs.get(place(item.path), item)
            named_as_output = maker is not item and maker.path.parent == item.path.parent
            if (ours and (item.within or maker is not item)) or (named_as_output and item.within):
                passed.append(item.path)
                continue
        other = taken.setdefault(place(destination.path), item.path)
        if other != item.path:
            raise bad_option(
                f"{other} and {item.path} would both be written to {destination.path}, so nothing "
                "was converted. Rename one, or convert them in separate calls."
            )
        jobs.append((item.path, destination))
    return jobs, passed
