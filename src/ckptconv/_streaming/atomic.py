"""Outputs that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .._errors import WriteError, reason
from .._tables.libraries import MARKERS

if sys.platform != "win32":
    import fcntl

PARTIAL = ".partial"
REPLACED = ".replaced"
_TURN_SECONDS = 5  # the longest wait for a folder's lock
_OPEN_ATTEMPTS = 5
# From the name of a file in the output, to the files whose permissions limit its own.
Access = Callable[[str], Sequence[os.stat_result]]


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


def sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name[:50]}.{os.urandom(4).hex()}{suffix}")


def _mode(limits: Sequence[os.stat_result], is_folder: bool) -> int:
    """Who may read a file may enter a folder. The owner may do anything; the umask comes on top."""
    mode = 0o777 if is_folder else 0o666
    for status in limits:
        own = status.st_mode
        mode &= 0o700 | (own if stat.S_ISDIR(own) else own | (own & 0o444) >> 2)
    return mode


def _mind_group(path: Path, limits: Sequence[os.stat_result]) -> None:
    """Withhold from the output's group what the source allows only to a different group."""
    made = os.stat(path)
    for status in (status for status in limits if status.st_gid != made.st_gid):
        withheld = 0o070 & ~(status.st_mode << 3) & ~0o010
        with suppress(OSError):  # a drive that has no permissions
            os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & ~withheld)


def _move_contents(source: Path, into: Path, markers_first: bool) -> None:
    """A folder passes for a model only while it has its markers."""
    names = sorted(os.listdir(source), key=lambda name: (name in MARKERS) != markers_first)
    for name in names:
        shutil.move(source / name, into / name)


class Staged:
    """A file or folder built under a temporary name beside `final`, then renamed to it.

    A folder that is there already may be a shell's own, or be shared: only its contents change.
    """

    def __init__(self, final: Path, access: Access = lambda _: ()) -> None:
        self.final = final
        self.path = sibling(final, PARTIAL)
        self._access = access
        self._aside = sibling(final, REPLACED)
        self._is_emptied = self._is_committed = False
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
            with suppress(OSError):
                if not self._is_committed:
                    self._put_back()
                shutil.rmtree(self._aside)
        if os.path.isdir(self.path):
            shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            self.path.unlink()
        for folder in self._made:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty

    def _put_back(self) -> None:
        if self._is_emptied:
            _move_contents(self.final, self.path, markers_first=True)
            self._is_emptied = False
        _move_contents(self._aside, self.final, markers_first=False)

    @contextmanager
    def create(self, name: str = "") -> Iterator[IO[bytes]]:
        """Open the file, or with `name` a file in the folder."""
        with write_errors(self.final), self._open(name) as file:
            self._unsynced.append(self.path / name)
            yield file

    def _open(self, name: str) -> IO[bytes]:
        # Another conversion that fails may remove the empty folder that it shares with this one.
        for _ in range(_OPEN_ATTEMPTS):
            with suppress(FileNotFoundError):
                return self._new_file(name)
            self._made += [parent for parent in self.final.parents if not parent.exists()]
            with suppress(FileNotFoundError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
        return self._new_file(name)

    def _new_file(self, name: str) -> IO[bytes]:
        for folder in reversed(Path(name).parents):
            if not os.path.isdir(self.path / folder):
                limits = self._access(str(folder))
                os.mkdir(self.path / folder, _mode(limits, is_folder=True))
                _mind_group(self.path / folder, limits)
        path, limits = self.path / name, self._access(name)
        mode = _mode(limits, is_folder=False)
        file = open(path, "xb", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
        _mind_group(path, limits)
        return file

    def remove(self, name: str) -> None:
        with write_errors(self.final):
            self._unsynced.remove(self.path / name)
            (self.path / name).unlink()
            with suppress(OSError):
                os.removedirs((self.path / name).parent)  # only those that are empty

    def sync(self) -> None:
        """Without this, a power cut after replacing something could lose both versions."""
        with write_errors(self.final):
            while self._unsynced and os.path.lexists(self.final):
                _sync(self._unsynced.pop())

    def commit(self) -> None:
        self.sync()
        with write_errors(self.final):
            if self.path.is_dir() and self.final.is_dir():
                os.mkdir(self._aside, 0o700)
                _move_contents(self.final, self._aside, markers_first=True)
                self._is_emptied = True
                _move_contents(self.path, self.final, markers_first=False)
            else:
                os.replace(self.path, self.final)
            self._is_committed = True
