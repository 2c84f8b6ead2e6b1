"""The command line. It holds no conversion logic."""

from __future__ import annotations

import gc
import os
import signal
import sys
from types import FrameType


def _terminate(number: int, _: FrameType | None) -> None:
    """Unwind as Ctrl-C does, so that temporary files are removed."""
    raise SystemExit(128 + number)


def main() -> None:
    if sys.argv[1:2] not in (["rehearse"], ["fix"], ["run"]):  # whose program would inherit it
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # unused here, and slow to start
    gc.disable()
    from .app import app

    gc.freeze()  # so that no collection, the one at exit included, scans the imports
    gc.enable()
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _terminate)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="ckptconv")
    finally:
        gc.freeze()
