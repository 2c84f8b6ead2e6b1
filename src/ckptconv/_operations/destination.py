"""Where a conversion's output goes, and in what format."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import NamedTuple

from .._errors import bad_option
from .._options import AnyPath, Options, as_path, check_choice
from .._readers import OWN_SUFFIXES, sniff
from .._tables.formats import Format
from .._tables.libraries import ALWAYS_WHOLE, archive_kind, archive_suffix
from .._trees.source import Source
from .._writers import PT, WRITERS, writer_for_flag, writer_named
from .._writers.writer import Writer

REPORT_SUFFIX = ".report.json"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
_BY_SUFFIX = {writer.suffix: writer for writer in WRITERS if writer.suffix}
_PACKING = (".gz", ".tgz", ".zip")


class Destination(NamedTuple):
    path: Path
    writer: Writer | None  # None for the source's own kind of file
    report: Path | None
    whole: bool = False  # a model's folder or archive, whose parts have their own writers
    is_folder: bool = False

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


def _file_suffix(old: str, writer: Writer | None, options: Options) -> str:
    if writer is not None and writer.suffix:
        return writer.suffix
    becomes_zip = options.format == PT.flag or options.state_dict
    misleads = old.lower() in ("", *_BY_SUFFIX, *OWN_SUFFIXES)
    return ".pt" if misleads or (becomes_zip and not old.lower().endswith(_TORCH_SUFFIXES)) else old


def _in_hub_cache(folder: Path) -> bool:
    parts = Path(os.path.realpath(folder)).parts
    return any(
        repository.startswith(("models--", "datasets--", "spaces--"))
        and part in ("snapshots", "blobs")
        for repository, part in itertools.pairwise(parts)
    )


def choose_destination(
    source: Source,
    options: Options,
    given: AnyPath | None,
    out_dir: Path | None,
    report: Path | bool,
) -> Destination:
    output = None if given is None else as_path(given)
    if output is not None and out_dir is not None:
        raise bad_option("Give -o or --out-dir, not both.")
    kind = sniff(source)
    if options.format:
        check_choice("--format", options.format, dict.fromkeys(w.flag for w in WRITERS if w.flag))
    whole = _stays_whole(source, kind, options, output)
    writer = (
        None if whole else _choose_writer(kind, options, output.suffix.lower() if output else "")
    )
    is_folder = kind.is_folder if whole else writer is not None and writer.format.is_folder
    if given is not None and os.fspath(given).endswith(("/", os.sep)) and not is_folder:
        raise bad_option(f"{given} names a folder. Give -o a file's name, or use --out-dir.")
    output = named(
        output
        or _default_output(
            source, _default_name(source, kind, writer, options, whole), options, out_dir
        )
    )
    if not output.name:
        raise bad_option("-o needs the name of a file.")
    report_path = report if isinstance(report, Path) else default_report(output) if report else None
    return Destination(output, writer, report_path, whole, is_folder)


def _stays_whole(source: Source, kind: Format, options: Options, output: Path | None) -> bool:
    """An archive of one checkpoint is unpacked unless -o has its suffix."""
    suffix = output.suffix.lower() if output else ""
    names_a_checkpoint = suffix in (*_TORCH_SUFFIXES, *_BY_SUFFIX)
    if kind.is_folder:
        return not names_a_checkpoint or (bool(options.max_shard_size) and suffix not in _BY_SUFFIX)
    if not (kind.is_archive or kind.in_archive) or options.takes_weights_out:
        return False
    if output is None:
        return kind.is_archive or (
            source.name.lower().endswith(ALWAYS_WHOLE) and not options.format
        )
    if kind.is_archive:
        return not names_a_checkpoint or suffix == Path(source.name).suffix.lower()
    return archive_kind(output.name) is not None and archive_kind(output.name) == archive_kind(
        source.name
    )


def _choose_writer(kind: Format, options: Options, suffix: str) -> Writer | None:
    """By the flags and the suffix of -o, or else by what the source seems to be."""
    if suffix in _BY_SUFFIX:
        return _writer_by_suffix(suffix, options)
    if options.max_shard_size:
        return writer_for_flag(options.format or "safetensors", is_folder=True)
    own, names_a_torch_file = writer_named(kind.written_as), suffix in _TORCH_SUFFIXES
    flag = options.format
    if not flag and (own.holds_only_weights or kind.is_folder):
        flag = PT.flag if names_a_torch_file else own.flag
    return writer_for_flag(flag)


def _writer_by_suffix(suffix: str, options: Options) -> Writer:
    writer = _BY_SUFFIX[suffix]
    if options.max_shard_size:
        raise bad_option("--max-shard-size writes a folder. Give -o a folder's name.")
    if options.format and options.format != writer.flag:
        raise bad_option(
            f"torch.load would misread a {options.format} file named {suffix}. Change -o."
        )
    return writer


def _default_name(
    source: Source, kind: Format, writer: Writer | None, options: Options, whole: bool
) -> tuple[str, str]:
    """Its stem and its suffix."""
    name = named(source.whole).name
    if whole:
        suffix = "" if kind.is_folder else archive_suffix(name) or _split(name)[1]
        return name.removesuffix(suffix), suffix
    stem, suffix = _split(name)
    is_folder = writer is not None and writer.format.is_folder
    return stem, "" if is_folder else _file_suffix(suffix, writer, options)


def _default_output(
    source: Source, name: tuple[str, str], options: Options, out_dir: Path | None
) -> Path:
    """Beside the source, tagged with the target; or in `out_dir`, untagged."""
    folder, tag = (out_dir, "") if out_dir else (named(source.whole).parent, f".{options.target}")
    if _in_hub_cache(folder):
        raise bad_option(
            "The output would land in the Hugging Face cache, which only its own tools should "
            "change. Say where it goes with -o."
        )
    return folder / tag.join(name)
