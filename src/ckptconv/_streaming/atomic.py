"""Outputs that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .._errors import WriteError, reason

PARTIAL = ".partial"
REPLACED = ".replaced"


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            code, advice = "disk-full", "Free some space, or write elsewhere"
        else:
            code, advice = "unwritable", "Choose a place that you can write to,"
        raise WriteError(
            code, f"Cannot write {path}: {reason(error)}. {advice} with -o or --out-dir."
        ) from None


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name[:50]}.{os.urandom(4).hex()}{suffix}")


class Staged:
    """A file or folder built under a temporary name beside `final`, then renamed to it."""

    def __init__(self, final: Path) -> None:
        self.final = final
        self.path = _sibling(final, PARTIAL)
        self._made: list[Path] = []

    def __enter__(self) -> Staged:
        return self

    def __exit__(self, *_: object) -> None:
        if os.path.isdir(self.path):
            shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            self.path.unlink()
        for folder in self._made:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty

    @contextmanager
    def create(self, name: str = "") -> Iterator[IO[bytes]]:
        """Open the file, or with `name` a file in the folder."""
        with write_errors(self.final), self._open(self.path / name) as file:
            yield file
            if os.path.lexists(self.final):
                # Without this, a power cut after the rename could lose both versions.
                file.flush()
                os.fsync(file.fileno())

    def _open(self, path: Path) -> IO[bytes]:
        # Another conversion that fails may remove the empty folder that it shares with this one.
        for _ in range(5):
            with suppress(FileNotFoundError):
                return open(path, "xb")
            self._made += [parent for parent in self.final.parents if not parent.exists()]
            with suppress(FileNotFoundError):
                path.parent.mkdir(parents=True, exist_ok=True)
        return open(path, "xb")

    def commit(self) -> None:
        with write_errors(self.final):
            if not (self.path.is_dir() and self.final.is_dir()):
                os.replace(self.path, self.final)
                return
            # No portable call swaps two folders, so the old one steps aside first.
            aside = _sibling(self.final, REPLACED)
            try:
                os.rename(self.final, aside)
                os.rename(self.path, self.final)
            finally:
                if os.path.lexists(self.final):
                    shutil.rmtree(aside, ignore_errors=True)
                else:
                    os.rename(aside, self.final)
