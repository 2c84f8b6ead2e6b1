"""The report file, and what its `provenance` proves about an output that already exists."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .._errors import WriteError
from .._options import Options
from .._readers.layout import configs_beside
from .._report import Change, Finding, Report, as_json, public_fields, report_from_dict
from .._streaming.files import Files
from .._trees.folder import names_in, stamps
from .._trees.source import Source
from .._version import __version__
from .destination import Destination

_BATCH = 1000  # the changes or findings that are encoded at once


def describe_run(source: Source, destination: Destination, options: Options) -> dict[str, Any]:
    """What must be the same for an output to be up to date. Places are relative to the output."""
    where = source.location
    try:
        if source.is_local:
            where = os.path.relpath(where, os.path.realpath(destination.path.parent))
    except ValueError:  # on another Windows drive
        where = os.path.normpath(where)
    run: dict[str, Any] = {"version": __version__, "source_id": _digest(where)}
    run["source_files"] = source.stamps()
    if options.dequantize and source.is_local:
        beside = (entry.name for entry in configs_beside(source, Files()))
        run["config_files"] = {name: source.folder.inside(name).stamps() for name in beside}
    return run | {"options": json.loads(json.dumps(dataclasses.asdict(options)))}


def _digest(place: str) -> str:
    """A report is shared with its output, so it must not spell out the folders between the two."""
    return hashlib.sha256(place.encode(errors="surrogatepass")).hexdigest()[:32]


def _source_id(provenance: dict[str, Any]) -> object:
    """Reports before 0.3 have the place itself."""
    return provenance.get("source_id") or _digest(str(provenance.get("source")))


def read_report(path: Path) -> dict[str, Any] | None:
    """The report at `path`, if it is one of ours."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if b'"schema_version"' not in file.read(64):  # it could be a checkpoint of any size
                return None
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) and isinstance(data.get("provenance"), dict) else None


def made_output(report: dict[str, Any] | None, output: Path) -> bool:
    """Whether the output has only what the report's run, or the one before it, left there."""
    if report is None:
        return False
    known, now = _written_files(report["provenance"]), stamps(output)
    is_ours = (any(files.get(name) == stamp for files in known) for name, stamp in now.items())
    return bool(now) and all(is_ours)


def _written_files(provenance: dict[str, Any]) -> list[dict[str, Any]]:
    """The stamps of what a run wrote, and of the earlier output that it replaced."""
    listed = provenance.get("output_files"), provenance.get("replaced_files")
    return [files for files in listed if isinstance(files, dict)]


def up_to_date(destination: Destination, run: dict[str, Any], verify: bool) -> Report | None:
    data = read_report(destination.record)
    expected = run | {"output_files": stamps(destination.path)}
    if data is None or any(data["provenance"].get(k) != v for k, v in expected.items()):
        return None
    try:
        report = report_from_dict(data)
    except (KeyError, TypeError, ValueError):
        return None
    return report if report.verified or not verify else None


def check_replaceable(destination: Destination, run: dict[str, Any]) -> None:
    """Refuse to replace what is not ours."""
    output, report, force = destination.path, destination.report, destination.asked.force
    if report is not None and os.path.lexists(report):
        _check_kind(report, is_folder=False)
        if not force and read_report(report) is None:
            raise _exists(report, "is not a ckptconv report")
    if not os.path.lexists(output):
        return
    _check_kind(output, destination.is_folder)
    earlier = read_report(destination.record)
    known = earlier["provenance"] if earlier else {}
    if destination.is_folder:
        _check_folder(output, known)
        if not stamps(output):
            return
    if not force and not (made_output(earlier, output) and _source_id(known) == run["source_id"]):
        raise _exists(output, "no report shows it to be ckptconv's output for this source")


def _check_folder(output: Path, provenance: dict[str, Any]) -> None:
    """Refuse a link, or a folder with a file that no earlier run wrote, even with --force."""
    if os.path.islink(output):
        raise WriteError("exists", f"{output} is a link. Give -o the folder that it leads to.")
    written = {name for files in _written_files(provenance) for name in files}
    if not written.issuperset(names_in(output)):
        raise WriteError(
            "exists",
            f"{output} holds files that no ckptconv report accounts for, so even --force will "
            "not replace it. Remove it yourself, or choose another folder.",
        )


def _exists(path: Path, why: str) -> WriteError:
    return WriteError(
        "exists", f"{path} already exists, and {why}. Use --force to replace it, or another name."
    )


def _check_kind(path: Path, is_folder: bool) -> None:
    if os.path.isdir(path) and not is_folder:
        message = f"{path} is a folder. Name a file, or use --out-dir to write into a folder."
    elif os.path.exists(path) and not (os.path.isdir if is_folder else os.path.isfile)(path):
        message = f"{path} is not a {'folder' if is_folder else 'regular file'}. Use another name."
    else:
        return
    raise WriteError("exists", message)


def write_report(report: Report, provenance: dict[str, Any], file: IO[bytes]) -> None:
    file.writelines(f"{line}\n".encode() for line in _lines(report, provenance))


def _lines(report: Report, provenance: dict[str, Any]) -> Iterator[str]:
    """One line for each field, change and finding, so that `grep` is of use."""
    yield "{"
    for name, value in public_fields(report).items():
        if name in ("changes", "findings") and value:
            yield f'  "{name}": ['
            yield from _items(value)
            yield "  ],"
        else:
            yield f'  "{name}": {as_json(value)},'
    yield f'  "provenance": {as_json(provenance)}'
    yield "}"


def _items(items: list[Change] | list[Finding]) -> Iterator[str]:
    """Items are encoded many at a time, which is twice as fast, and then put on their own lines."""
    opening = f'{{"{next(iter(items[0].to_dict()))}": '  # in a JSON string, a quote is escaped
    for start in range(0, len(items), _BATCH):
        text = as_json([item.to_dict() for item in items[start : start + _BATCH]])[1:-1]
        comma = "," if start + _BATCH < len(items) else ""
        yield "    " + text.replace(f", {opening}", f",\n    {opening}") + comma
