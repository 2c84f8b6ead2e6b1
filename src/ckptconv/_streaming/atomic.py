"""Outputs that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .._errors import WriteError, reason

if sys.platform != "win32":
    import fcntl

PARTIAL = ".partial"
REPLACED = ".replaced"
_TURN_SECONDS = 5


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


def check_writable(path: Path) -> None:
    """Foresee, without writing, the failure that creating `path` would meet."""
    with write_errors(path):
        folder = next(p for p in path.absolute().parents if os.path.lexists(p))
        if not os.path.isdir(folder):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Keep other conversions from renaming in `folder`, so that an output and its report agree.

    Outputs are whole without the lock, so it is given up where the file system has none, or where
    some other program keeps it.
    """
    handle = None
    try:
        if sys.platform != "win32":
            with suppress(OSError):
                handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                deadline = time.monotonic() + _TURN_SECONDS
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.002)
        yield
    finally:
        if handle is not None:
            os.close(handle)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(handle)
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
            with suppress(OSError):
                fcntl.fcntl(handle, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system that cannot sync
            raise
    finally:
        os.close(handle)


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name[:50]}.{os.urandom(4).hex()}{suffix}")


class Staged:
    """A file or folder built under a temporary name beside `final`, then renamed to it."""

    def __init__(self, final: Path) -> None:
        self.final = final
        self.path = _sibling(final, PARTIAL)
        self._aside = _sibling(final, REPLACED)
        self._made: list[Path] = []
        self._unsynced: list[Path] = []

    def __enter__(self) -> Staged:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._tidy()
        except BaseException:  # Ctrl-C can come while a large folder is being removed
            self._tidy()
            raise

    def _tidy(self) -> None:
        if os.path.lexists(self._aside):
            if os.path.lexists(self.final):
                shutil.rmtree(self._aside, ignore_errors=True)
            else:
                with suppress(OSError):
                    os.rename(self._aside, self.final)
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
            self._unsynced.append(self.path / name)
            yield file

    def _open(self, path: Path) -> IO[bytes]:
        # Another conversion that fails may remove the empty folder that it shares with this one.
        for _ in range(5):
            with suppress(FileNotFoundError):
                return open(path, "xb")
            self._made += [parent for parent in self.final.parents if not parent.exists()]
            with suppress(FileNotFoundError):
                path.parent.mkdir(parents=True, exist_ok=True)
        return open(path, "xb")

    def sync(self) -> None:
        """Without this, a power cut after replacing something could lose both versions."""
        with write_errors(self.final):
            while self._unsynced and os.path.lexists(self.final):
                _sync(self._unsynced.pop())

    def commit(self) -> None:
        self.sync()
        with write_errors(self.final):
            if self.path.is_dir() and self.final.is_dir():
                # No portable call swaps two folders, so the old one steps aside first.
                os.rename(self.final, self._aside)
            os.replace(self.path, self.final)
