"""Where a conversion's output goes, and whether it may go there."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ._errors import WriteError, bad_option
from ._formats import detect
from ._options import AnyPath, Options, as_path

REPORT_SUFFIX = ".report.json"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
_PACKING = (".gz", ".tgz", ".zip")


@dataclass(frozen=True)
class Destination:
    path: Path
    format: str | None  # "pt", "safetensors", or None to keep a plain pickle one
    is_folder: bool
    report: Path | None

    @property
    def record(self) -> Path:
        """Where to look for the report of an earlier run."""
        return self.report or default_report(self.path)


def default_report(output: Path) -> Path:
    return output.with_name(output.name + REPORT_SUFFIX)


def named(path: Path) -> Path:
    """`.` and `..` have no name to build on."""
    return Path(os.path.abspath(path)) if path.name in ("", "..") else path


def _split(name: str) -> tuple[str, str]:
    if name.lower().endswith(_PACKING):
        name = name.rpartition(".")[0].removesuffix(".tar")
    stem, suffix = os.path.splitext(name)
    if suffix.lower() == ".tar" and stem.lower().endswith(_TORCH_SUFFIXES):
        stem, inner = os.path.splitext(stem)
        suffix = inner + suffix
    return (stem, suffix) if suffix[1:2].isalpha() else (name, "")


def _file_name(source: Path, options: Options, kind: str | None, tag: str) -> str:
    stem, suffix = _split(source.name)
    becomes_zip = options.format == "pt" or options.state_dict
    if kind == "safetensors":
        suffix = ".safetensors"
    elif suffix.lower() in ("", ".safetensors") or (
        becomes_zip and not suffix.lower().endswith(_TORCH_SUFFIXES)
    ):
        suffix = ".pt"
    return stem + tag + suffix


def _in_hub_cache(folder: Path) -> bool:
    parts = Path(os.path.realpath(folder)).parts
    return any(
        repository.startswith(("models--", "datasets--", "spaces--"))
        and part in ("snapshots", "blobs")
        for repository, part in itertools.pairwise(parts)
    )


def choose_destination(
    source: Path, options: Options, given: AnyPath | None, out_dir: Path | None, report: Path | bool
) -> Destination:
    output = None if given is None else as_path(given)
    if output is not None and out_dir is not None:
        raise bad_option("Give -o or --out-dir, not both.")
    suffix = output.suffix.lower() if output else ""
    is_sharded = detect.index_of(source) is not None
    is_folder = bool(options.max_shard_size) or (
        is_sharded and suffix not in (".safetensors", *_TORCH_SUFFIXES)
    )
    if given is not None and os.fspath(given).endswith(("/", os.sep)) and not is_folder:
        raise bad_option(f"{given} names a folder. Give -o a file's name, or use --out-dir.")
    kind = "safetensors" if options.max_shard_size else options.format
    if suffix == ".safetensors":
        if is_folder:
            raise bad_option("--max-shard-size writes a folder. Give -o a folder's name.")
        if kind == "pt":
            raise bad_option("torch.load would misread a pt file named .safetensors. Change -o.")
        kind = "safetensors"
    elif kind is None and detect.holds_safetensors(source):
        kind = "pt" if suffix in _TORCH_SUFFIXES else "safetensors"

    if output is None:
        source = named(detect.anchor(source))
        if _in_hub_cache(out_dir or source.parent):
            raise bad_option(
                "The output would land in the Hugging Face cache, which only its own tools should "
                "change. Say where it goes with -o."
            )
        tag = "" if out_dir else f".{options.target}"
        name = _file_name(source, options, kind, tag)
        if is_folder:
            name = (source.name if is_sharded else _split(source.name)[0]) + tag
        output = (out_dir or source.parent) / name
    output = named(output)
    if not output.name:
        raise bad_option("-o needs the name of a file.")
    report_path = report if isinstance(report, Path) else default_report(output) if report else None
    return Destination(output, kind, is_folder, report_path)


def place(path: Path) -> Path:
    """A path as a Mac would compare it: links followed, case and accents folded."""
    import unicodedata

    return Path(unicodedata.normalize("NFC", os.path.realpath(path)).casefold())


class Sources:
    """The files and folders that nothing may be written over or into."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._places: dict[Path, Path] = {}
        self._folders: dict[Path, Path] = {}
        self._inodes: dict[tuple[int, int], Path] = {}
        for path in paths:
            self._add_place(detect.anchor(path), path)
            self.add_file(path)
            if (index := detect.index_of(path)) is not None:
                # In a batch, another source's output may be written before this one is opened.
                with suppress(OSError):
                    for file in index.parent.iterdir():
                        if not file.is_dir():
                            self.add_file(file)

    def _add_place(self, path: Path, source: Path) -> None:
        where = place(path)
        self._places[where] = source
        self._folders |= dict.fromkeys(where.parents, source)

    def add_file(self, path: Path) -> None:
        if os.path.islink(path):  # replacing the folder that it leads into would change it too
            self._add_place(path, path)
        if (inode := _inode(path)) is not None:
            self._inodes[inode] = path

    def protect(self, destination: Destination) -> None:
        output, report = destination.path, destination.report
        for path in filter(None, (output, report)):
            where = place(path)
            source = self._inodes.get(_inode(path) or (0, 0))
            source = source or (self._folders.get(where) if destination.is_folder else None)
            for folder in (where, *where.parents):
                source = source or self._places.get(folder)
            if source is not None:
                raise WriteError(
                    "output-is-source",
                    f"Writing {path} would change the source {source}, which ckptconv never does. "
                    "Choose another place for it.",
                )
        if report is not None and place(output) in (place(report), *place(report).parents):
            raise bad_option("--report must be apart from the output. Choose another place for it.")


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None
