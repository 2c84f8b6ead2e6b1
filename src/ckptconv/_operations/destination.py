"""Where a conversion's output goes, and in what format."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .._errors import bad_option
from .._options import AnyPath, Options, as_path, check_choice
from .._readers import sniff
from .._shell import path_word
from .._tables.formats import Format
from .._tables.libraries import archive_kind
from .._trees.source import Source
from .._writers import PT, WRITERS, writer_for_flag, writer_named
from .._writers.writer import Writer
from . import names
from .names import BY_SUFFIX, TORCH_SUFFIXES

REPORT_SUFFIX = ".report.json"


class Asked(NamedTuple):
    """What the user said about where things go."""

    output: AnyPath | None = None
    out_dir: Path | None = None
    report: Path | bool = True
    force: bool = False

    def flags(self) -> list[str]:
        paths = {"-o": self.output, "--out-dir": self.out_dir, "--report": self.report}
        switches = {"--no-report": not self.report, "--force": self.force}
        return [
            *(f"{k} {path_word(v)}" for k, v in paths.items() if v and v is not True),
            *(flag for flag, is_on in switches.items() if is_on),
        ]


class Destination(NamedTuple):
    asked: Asked
    path: Path
    writer: Writer | None  # None for the source's own kind of file
    report: Path | None
    whole: bool  # a model's folder or archive, whose parts have their own writers
    is_folder: bool

    @property
    def record(self) -> Path:
        """Where to look for the report of an earlier run."""
        return self.report or default_report(self.path)

    @property
    def shown(self) -> Path:
        """Its path as it was typed, where `.` is not yet a name."""
        return self.path if self.asked.output is None else as_path(self.asked.output)


def default_report(output: Path) -> Path:
    return output.with_name(output.name + REPORT_SUFFIX)


def choose_destination(source: Source, options: Options, asked: Asked) -> Destination:
    output = None if asked.output is None else as_path(asked.output)
    if output is not None and asked.out_dir is not None:
        raise bad_option("Give -o or --out-dir, not both.")
    kind = sniff(source)
    if options.format:
        check_choice("--format", options.format, dict.fromkeys(w.flag for w in WRITERS if w.flag))
    whole = _stays_whole(source, kind, options, output)
    writer = (
        None if whole else _choose_writer(kind, options, output.suffix.lower() if output else "")
    )
    is_folder = kind.is_folder if whole else writer is not None and writer.format.is_folder
    if os.fspath(asked.output or "").endswith(("/", os.sep)) and not is_folder:
        raise bad_option(f"{asked.output} names a folder. Give -o a file's name, or use --out-dir.")
    if output is None:
        name = names.default_name(source, kind, writer, options, whole)
        path = names.default_path(source, name, options.target, asked.out_dir)
    else:
        path = names.named(output)
        names.check_name(path, source, whole, is_folder)
    if not whole and writer is None and names.asks_for_torch_load(path, source):
        writer = PT
    report = default_report(path) if asked.report is True else asked.report or None
    for place in filter(None, (path, report)):
        names.refuse_hub_cache(place)
    return Destination(asked, path, writer, report, whole, is_folder)


def _stays_whole(source: Source, kind: Format, options: Options, output: Path | None) -> bool:
    """An archive of a checkpoint alone is only packing, unless -o has its suffix."""
    suffix = output.suffix.lower() if output else ""
    names_a_checkpoint = suffix in (*TORCH_SUFFIXES, *BY_SUFFIX)
    if kind.is_folder:
        return not names_a_checkpoint or (bool(options.max_shard_size) and suffix not in BY_SUFFIX)
    if not (kind.is_archive or kind.in_archive) or options.takes_weights_out:
        return False
    if output is None:
        return kind.is_archive and not (kind.in_archive and options.format)
    if kind.is_archive:
        return not names_a_checkpoint or suffix == Path(source.name).suffix.lower()
    own = archive_kind(source.name)
    return own is not None and archive_kind(output.name) == own


def _choose_writer(kind: Format, options: Options, suffix: str) -> Writer | None:
    """By the flags and the suffix of -o, or else by what the source seems to be."""
    if suffix in BY_SUFFIX:
        return _writer_by_suffix(suffix, options)
    if options.max_shard_size:
        return writer_for_flag(options.format or "safetensors", is_folder=True)
    own, names_a_torch_file = writer_named(kind.written_as), suffix in TORCH_SUFFIXES
    flag = options.format
    if names_a_torch_file and flag not in (None, PT.flag):
        raise bad_option(f"torch.load cannot read a {flag} file named {suffix}. Change -o.")
    if not flag and (own.holds_only_weights or kind.is_folder):
        flag = PT.flag if names_a_torch_file else own.flag
    return writer_for_flag(flag)


def _writer_by_suffix(suffix: str, options: Options) -> Writer:
    writer = BY_SUFFIX[suffix]
    if options.max_shard_size:
        raise bad_option("--max-shard-size writes a folder. Give -o a folder's name.")
    if options.format and options.format != writer.flag:
        raise bad_option(
            f"torch.load would misread a {options.format} file named {suffix}. Change -o."
        )
    return writer
