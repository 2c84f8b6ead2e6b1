"""The files that one command reads, and the scratch space for what it must unpack.

Files are read, never mapped: a mapped file that a trainer truncates kills the process.
"""

from __future__ import annotations

import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO

from .._errors import ReadError, WriteError, reason
from .._tables.limits import MIB
from .blobs import Blob
from .sections import Stream

_OPEN_PER_THREAD = 4  # an unzipped checkpoint has thousands of files; macOS allows 256 open
_BUFFER = 8192
_HELD_BYTES = 8 * MIB  # of the output's text, before the rest goes to the spool
_SPAN_BYTES = 4 * MIB  # the most that one call reads to serve several blobs


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def cannot_read(path: Path, error: OSError) -> ReadError:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        return ReadError(
            "not-found",
            f"{path} is a link to a file that is not there. Copy it again with `cp -RL`, which "
            "follows links, or download it again.",
        )
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return ReadError("not-found", f"There is no file at {path}. Check the path.")
    return ReadError(
        "unreadable", f"Cannot read {path}: {reason(error)}. Check its permissions and its disk."
    )


class DiskFile:
    def __init__(self, files: Files, path: Path, status: os.stat_result) -> None:
        self.path = path
        self.status = status
        self.identity = _identity(status)
        self._files = files

    def handle(self) -> BufferedReader:
        try:
            return self._files.handle(self)
        except OSError as error:
            raise cannot_read(self.path, error) from None

    def read(self, offset: int, size: int) -> bytes:
        try:
            handle = self._files.handle(self)
            handle.seek(offset)
            data = handle.read(size)
        except OSError as error:
            raise cannot_read(self.path, error) from None
        if len(data) != size:
            raise self.changed()
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            handle = self._files.handle(self)
            handle.seek(offset)
            size = handle.readinto(buffer)
        except OSError as error:
            raise cannot_read(self.path, error) from None
        if size != len(buffer):
            raise self.changed()

    def changed(self) -> ReadError:
        return ReadError(
            "source-changed",
            f"{self.path} changed while it was being read. Wait until the program that is saving "
            "or downloading it has finished, then try again.",
        )


def read_together(blobs: list[Blob]) -> list[bytes]:
    """Read blobs, with one call if they lie close together in one file, as a zip's members do."""
    sources = {blob.source for blob in blobs}
    if len(sources) == 1 and isinstance(file := sources.pop(), DiskFile):
        start = min([blob.offset for blob in blobs])
        end = max([blob.offset + blob.size for blob in blobs])
        if end - start <= _SPAN_BYTES:
            span = file.read(start, end - start)
            return [span[blob.offset - start : blob.offset - start + blob.size] for blob in blobs]
    return [blob.read(0, blob.size) for blob in blobs]


@contextmanager
def _scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            "unwritable",
            f"Cannot unpack the file into the temporary folder: {reason(error)}. "
            "Free some space, or set TMPDIR to a folder that has room.",
        ) from None


class Spool:
    """One unnamed temporary file that holds everything unpacked."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()  # what is being appended may be read from the spool too
        self._size = 0

    def append(self, chunks: Iterable[bytes]) -> Blob:
        import tempfile

        with self._lock, _scratch_errors():
            start = self._size
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for chunk in chunks:
                self._file.seek(self._size)
                self._size += self._file.write(chunk)
            self._file.flush()
            return Blob(self, start, self._size - start)

    def written(self, write: Callable[[IO[bytes]], None]) -> Blob:
        """What `write` puts into an empty file, in any order."""
        import tempfile

        with _scratch_errors(), tempfile.TemporaryFile() as file:
            write(file)
            file.seek(0)
            return self.append(iter(lambda: file.read(MIB), b""))

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            assert self._file is not None
            self._file.seek(offset)
            return self._file.read(size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # a full disk fails the last flush too, and has been reported
                self._file.close()

    __del__ = close  # one that a Gunzipped keeps may never be taken


class Files:
    """Opens sources, and notices if one changes before the work is done."""

    def __init__(self, wants_data: bool = True) -> None:
        self.wants_data = wants_data  # if not, a file that is far away is read only in part
        self.opened: list[DiskFile] = []
        self.sizes: dict[object, int] = {}  # of each file once, here or far away
        self.spool = Spool()
        self._held = 0
        self._handles: dict[int, dict[DiskFile, BufferedReader]] = {}

    def open(self, path: Path) -> Blob:
        try:
            status = path.stat()
        except OSError as error:
            raise cannot_read(path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise ReadError(
                "unreadable", f"{path} is not a regular file. Save the checkpoint to a file first."
            )
        file = DiskFile(self, path, status)
        self.opened.append(file)
        self.sizes[path] = status.st_size
        return Blob(file, 0, status.st_size)

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def kept(self, text: bytes) -> bytes | Stream:
        """Text for the output. That of a very large model waits in the spool, not in memory."""
        self._held += len(text)
        return text if self._held <= _HELD_BYTES else Stream(self.spool.append([text]))

    def handle(self, file: DiskFile) -> BufferedReader:
        """This thread's own handle on the file."""
        try:
            return self._handles[threading.get_ident()][file]
        except KeyError:
            mine = self._handles.setdefault(threading.get_ident(), {})
        if len(mine) >= _OPEN_PER_THREAD:
            mine.pop(next(iter(mine))).close()
        handle = mine[file] = BufferedReader(open(file.path, "rb", 0), _BUFFER)  # noqa: SIM115
        if _identity(os.fstat(handle.fileno())) != file.identity:
            raise file.changed()
        return handle

    def confirm_unchanged(self) -> None:
        for file in self.opened:
            try:
                same = _identity(file.path.stat()) == file.identity
            except OSError:
                same = False
            if not same:
                raise file.changed() from None

    def close(self) -> None:
        for handles in self._handles.values():
            for handle in handles.values():
                handle.close()
        self.spool.close()


@contextmanager
def reading(wants_data: bool = True) -> Iterator[Files]:
    files = Files(wants_data)
    try:
        yield files
    except ReadError:
        files.confirm_unchanged()  # a file that is still being written only looks damaged
        raise
    finally:
        files.close()
