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
from .._writers import FLAG_BY_SUFFIX, FLAGS, Request, choose_writer
from . import names
from .names import TORCH_SUFFIXES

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
    flag: str | None  # the format that is asked for, by --format or by the output's name
    report: Path | None
    whole: bool  # a model's folder or archive, whose parts have their own writers
    is_folder: bool

    @property
    def record(self) -> Path:
        """Where to look for the report of an earlier run."""
        return self.report or default_report(self.path)

    @property
    def shown(self) -> Path:
        """The output's path as it was typed, before `.` was resolved to a name."""
        return self.path if self.asked.output is None else as_path(self.asked.output)


def default_report(output: Path) -> Path:
    return output.with_name(output.name + REPORT_SUFFIX)


def choose_destination(source: Source, options: Options, asked: Asked) -> Destination:
    output = None if asked.output is None else as_path(asked.output)
    if output is not None and asked.out_dir is not None:
        raise bad_option("Give -o or --out-dir, not both.")
    kind = sniff(source)
    if options.format:
        check_choice("--format", options.format, FLAGS)
    whole = _stays_whole(source, kind, options, output)
    flag = None if whole else _format_asked_for(kind, options, output)
    is_folder = kind.is_folder if whole else bool(options.max_shard_size)
    if os.fspath(asked.output or "").endswith(("/", os.sep)) and not is_folder:
        raise bad_option(f"{asked.output} names a folder. Give -o a file's name, or use --out-dir.")
    if output is None:
        likely = choose_writer(Request(kind, flag, in_shards=is_folder))
        name = names.default_name(source, kind, likely, options, whole)
        path = names.default_path(source, name, options.target, asked.out_dir)
    else:
        path = names.named(output)
        names.check_name(path, source, whole, is_folder)
    if not whole and flag is None and names.asks_for_torch_load(path, source):
        flag = "pt"
    report = default_report(path) if asked.report is True else asked.report or None
    for place in filter(None, (path, report)):
        names.refuse_hub_cache(place)
    return Destination(asked, path, flag, report, whole, is_folder)


def _stays_whole(source: Source, kind: Format, options: Options, output: Path | None) -> bool:
    """An archive of a checkpoint alone is only packing, unless -o has its suffix."""
    suffix = output.suffix.lower() if output else ""
    names_a_checkpoint = suffix in (*TORCH_SUFFIXES, *FLAG_BY_SUFFIX)
    if kind.is_folder:
        is_folder_of_shards = bool(options.max_shard_size) and suffix not in FLAG_BY_SUFFIX
        return is_folder_of_shards or not names_a_checkpoint
    if not (kind.is_archive or kind.in_archive) or options.takes_weights_out:
        return False
    if output is None:
        return kind.is_archive and not (kind.in_archive and options.format)
    if kind.is_archive:
        return not names_a_checkpoint or suffix == Path(source.name).suffix.lower()
    own = archive_kind(source.name)
    return own is not None and archive_kind(output.name) == own


def _format_asked_for(kind: Format, options: Options, output: Path | None) -> str | None:
    """The format that the flags and the suffix of -o agree on, or else the source's own."""
    suffix, flag = output.suffix.lower() if output else "", options.format
    if suffix in FLAG_BY_SUFFIX:
        if options.max_shard_size:
            raise bad_option("--max-shard-size writes a folder. Give -o a folder's name.")
        if flag not in (None, FLAG_BY_SUFFIX[suffix]):
            raise bad_option(f"torch.load would misread a {flag} file named {suffix}. Change -o.")
        return FLAG_BY_SUFFIX[suffix]
    if options.max_shard_size:
        return flag or "safetensors"
    if suffix not in TORCH_SUFFIXES:
        return flag or kind.flag
    if flag not in (None, "pt"):
        raise bad_option(f"torch.load cannot read a {flag} file named {suffix}. Change -o.")
    return "pt" if kind.is_folder else flag
