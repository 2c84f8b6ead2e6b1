"""Which files are the program's own, their patch, and how it is written."""

from __future__ import annotations

import difflib
import functools
import io
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from ..._errors import CheckpointError
from ..._streaming.atomic import Staged


class Change(NamedTuple):
    path: Path
    before: bytes
    after: bytes


def is_own(file: Path, start: Path) -> bool:
    """`start` is the script's folder. A file in a cache, or in another project, is a library's."""
    repository = _repository(start)
    if repository != _repository(file.parent):
        return False
    if any(file.is_relative_to(f) and not start.is_relative_to(f) for f in _editable_folders()):
        return False
    roots = [repository] if repository else [start, Path.cwd().resolve()]
    inside = (file.relative_to(root).parts for root in roots if file.is_relative_to(root))
    return any(not any(part.startswith(".") for part in parts) for parts in inside)


def _repository(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


@functools.cache
def _editable_folders() -> list[Path]:
    origins = (json.loads(each.read_text("direct_url.json") or "{}") for each in distributions())
    urls = (each["url"] for each in origins if each.get("dir_info", {}).get("editable"))
    return [Path(unquote(urlparse(url).path)).resolve() for url in urls]


def patch_root(changes: list[Change]) -> Path:
    """The folder to apply the patch in. Neither git nor patch takes a path that leads out of it."""
    return Path(os.path.commonpath([Path.cwd().resolve(), *(each.path for each in changes)]))


def patch_lines(changes: list[Change]) -> Iterator[bytes]:
    root = patch_root(changes)
    for path, before, after in changes:
        name = os.fsencode(path.relative_to(root).as_posix())
        old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
        names = _quoted(b"a/" + name), _quoted(b"b/" + name)
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, *names):
            yield from [line] if line.endswith(b"\n") else [line + b"\n", _NO_NEWLINE]


_NO_NEWLINE = b"\\ No newline at end of file\n"


def _quoted(name: bytes) -> bytes:
    """As git writes it. A tab ends a name that has a space."""
    escaped = re.sub(rb'[\0-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)


def require_unchanged(contents: Mapping[Path, bytes]) -> None:
    for path, content in contents.items():
        if not path.is_file() or path.read_bytes() != content:
            raise changed_meanwhile(path)


def changed_meanwhile(path: Path) -> CheckpointError:
    message = f"{path} changed while the program ran, so nothing was written. Run `fix` again."
    return CheckpointError("source-changed", message)


def write(changes: list[Change]) -> None:
    """None is replaced until all are ready."""
    with ExitStack() as stack:
        ready = []
        for path, _, after in changes:
            staged = stack.enter_context(Staged(path, lambda _, path=path: [path.stat()]))  # type: ignore[misc]
            with staged.create() as file:
                file.write(after)
            shutil.copymode(path, staged.path)
            ready.append(staged)
        require_unchanged({path: before for path, before, _ in changes})
        for staged in ready:
            staged.commit()
