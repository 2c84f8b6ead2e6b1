"""Makes a new file share the blocks of another, on a disk that can: APFS, XFS or btrfs."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from .atomic import PARTIAL, sibling

_FICLONE = 0x40049409  # Python names it only from 3.12
_AT_FDCWD, _CLONE_NOOWNERCOPY = -2, 2  # on macOS
# A compressed file's data is in an attribute, and only root can clear a flag of the system's.
_UNCLEARABLE = stat.UF_COMPRESSED | 0xFFFF0000
_QUARANTINE = b"com.apple.quarantine"


def clone(source: IO[bytes], file: IO[bytes]) -> bool:
    """Give the empty `file` all of the source's data, and nothing else of it.

    Returns False, with the file still empty, if that fails for any reason.
    """
    try:
        return _clone_on_a_mac(source, file) if sys.platform == "darwin" else _reflink(source, file)
    except (OSError, ImportError):  # Windows has no fcntl
        if os.fstat(file.fileno()).st_size:  # ext4 would flush a truncated file as it is closed
            file.truncate(0)
        return False


def _reflink(source: IO[bytes], file: IO[bytes]) -> bool:
    import fcntl

    fcntl.ioctl(file.fileno(), _FICLONE, source.fileno())
    return True


def _system() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def _clone_on_a_mac(source: IO[bytes], file: IO[bytes]) -> bool:
    """Here the call creates the clone, with its source's mode, flags, attributes and times."""
    if getattr(os.fstat(source.fileno()), "st_flags", 0) & _UNCLEARABLE:
        return False
    twin = sibling(Path(file.name), PARTIAL)
    try:
        if _system().fclonefileat(source.fileno(), _AT_FDCWD, bytes(twin), _CLONE_NOOWNERCOPY):
            return False
        _unlock(twin)
        with twin.open("r+b") as cloned:
            _remove_attributes(cloned.fileno())
            os.chmod(twin, stat.S_IMODE(os.fstat(file.fileno()).st_mode))
            os.utime(twin)
            os.replace(twin, file.name)
            os.dup2(cloned.fileno(), file.fileno(), inheritable=False)
        return True
    finally:
        with suppress(OSError):
            _unlock(twin)
        twin.unlink(missing_ok=True)


def _unlock(path: Path) -> None:
    os.chflags(path, 0)  # type: ignore[attr-defined, unused-ignore]
    os.chmod(path, 0o600)


def _remove_attributes(handle: int) -> None:
    """Such as Finder's tags, and the address that it was downloaded from. Quarantine stays."""
    import ctypes

    system = _system()
    size = system.flistxattr(handle, None, ctypes.c_size_t(0), 0)
    names = ctypes.create_string_buffer(max(size, 0))
    if system.flistxattr(handle, names, ctypes.c_size_t(len(names)), 0) < 0:
        raise OSError(ctypes.get_errno(), "cannot list the attributes")
    for name in set(names.raw.split(b"\0")) - {b"", _QUARANTINE}:
        system.fremovexattr(handle, name, 0)  # macOS keeps a few of its own
