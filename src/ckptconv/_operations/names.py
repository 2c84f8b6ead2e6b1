"""What an output is called by default, and the names and places that it may not have."""

from __future__ import annotations

import os
from pathlib import Path

from .._errors import bad_option
from .._options import Options
from .._readers import OWN_SUFFIXES, SUFFIXES
from .._tables.formats import FOREIGN_SUFFIXES, PICKLE, Format
from .._tables.libraries import MEMBER_SUFFIXES, archive_kind, archive_suffix
from .._trees.source import Source
from .._writers import FLAG_BY_SUFFIX
from .._writers.writer import Writer

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
_PACKING = (".gz", ".tgz", ".zip")
_REPOSITORIES = ("models--", "datasets--", "spaces--")


def named(path: Path) -> Path:
    """The same place by a path that ends in a name, since `.` and `..` have none to build on."""
    if path.name not in ("", ".."):
        return path
    if not (name := os.path.basename(os.path.realpath(path))):
        raise bad_option("The top of the disk can be neither a model nor an output. Name another.")
    return path / ".." / name


def _split(name: str) -> tuple[str, str]:
    """A file's stem and suffix, once it is unpacked."""
    is_packed = name.lower().endswith(_PACKING)
    if is_packed:
        name = name.rpartition(".")[0].removesuffix(".tar")
    stem, suffix = os.path.splitext(name)
    if suffix.lower() == ".tar" and stem.lower().endswith(TORCH_SUFFIXES):
        stem, inner = os.path.splitext(stem)
        suffix = inner + suffix
    is_known = suffix.lower().endswith((*SUFFIXES, *MEMBER_SUFFIXES, *TORCH_SUFFIXES))
    return (stem, suffix) if is_known or (suffix[1:2].isalpha() and not is_packed) else (name, "")


def _file_suffix(old: str, kind: Format, writer: Writer, options: Options) -> str:
    if writer.suffix:
        return writer.suffix
    if options.format == "pt" or options.state_dict:
        return old if old.lower().endswith(TORCH_SUFFIXES) else ".pt"
    misleads = old.lower() in ("", ".nemo", ".mar", *FLAG_BY_SUFFIX, *OWN_SUFFIXES)
    misleads |= kind.in_archive and old.lower() == ".tar"
    if not misleads:
        return old
    return ".pkl" if kind is PICKLE else ".pt"


def default_name(
    source: Source, kind: Format, writer: Writer, options: Options, whole: bool
) -> tuple[str, str]:
    """The output's stem and suffix."""
    path = named(source.whole)
    if source.is_local and Path(os.path.realpath(path.parent)).name == "snapshots":
        repository = cached_repository(path.parent)  # whose folders are named by their commits
        path = Path(repository.rpartition("--")[2]) if repository else path
    if whole:
        suffix = "" if kind.is_folder else archive_suffix(path.name) or _split(path.name)[1]
        return path.name.removesuffix(suffix), suffix
    stem, suffix = _split(path.name)
    return stem, "" if writer.format.is_folder else _file_suffix(suffix, kind, writer, options)


def default_path(source: Source, name: tuple[str, str], target: str, out_dir: Path | None) -> Path:
    """In `out_dir`; or else tagged with the target, and beside the source if it may be."""
    if out_dir is not None:
        return out_dir / "".join(name)
    beside = named(source.whole).parent
    return (Path() if cached_repository(beside) else beside) / f".{target}".join(name)


def cached_repository(folder: Path) -> str | None:
    """The name of the repository, if this is or lies in one in a Hugging Face cache."""
    real = Path(os.path.realpath(folder))
    named_so = (each for each in (real, *real.parents) if each.name.startswith(_REPOSITORIES))
    return next((each.name for each in named_so if os.path.isdir(each / "snapshots")), None)


def refuse_hub_cache(path: Path) -> None:
    if cached_repository(path.parent):
        raise bad_option(
            f"{path} would be in the Hugging Face cache, which only its own tools should change. "
            "Choose another place with -o or --out-dir."
        )


def asks_for_torch_load(output: Path, source: Source) -> bool:
    """A plain pickle that was named .pt all along stays what its program reads."""
    suffix = output.suffix.lower()
    return suffix in TORCH_SUFFIXES and not _split(source.name)[1].lower().endswith(suffix)


def check_name(output: Path, source: Source, whole: bool, is_folder: bool) -> None:
    """Refuse a name that promises another format, unless the source has the same suffix."""
    suffix, kind = output.suffix.lower(), archive_kind(output.name)
    is_archive = whole and not is_folder
    if suffix == Path(source.name).suffix.lower() and (is_archive or suffix not in _PACKING):
        return
    if (is_archive or is_folder) and kind is not None:
        if is_folder or kind != archive_kind(source.name):
            what = "a folder" if is_folder else "an archive of the source's own kind"
            raise bad_option(f"The output is {what}, which {output.name} hides. Change -o.")
    elif suffix in FOREIGN_SUFFIXES:
        raise bad_option(
            f"{output.name} names {FOREIGN_SUFFIXES[suffix]}, which ckptconv does not write. End "
            "-o with .pt or .safetensors. For another format, export with that format's own tools."
        )
