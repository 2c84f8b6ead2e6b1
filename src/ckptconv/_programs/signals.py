"""Waits for the program, which gets each signal once, whether it was sent to us or to us both.

Ctrl-C and `timeout` signal the whole process group, and `kill` only one process. Nothing in a
signal says which, so a third process in the group bears witness: it dies if the group was meant.
"""

from __future__ import annotations

import signal
import subprocess
import sys
from contextlib import ExitStack
from types import FrameType
from typing import NamedTuple

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_PATIENCE = 0.25  # seconds for the witness to die
_GRACE = 10  # seconds for a program whose time is up to end by itself
# Its input ends only if we are killed outright, and then the program must not live on.
_WITNESS = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 9)"


class Ending(NamedTuple):
    code: int  # as a shell would give it
    signals: set[int]  # those that reached us, and SIGINT if its time was up


class _Relay:
    def __init__(self, program: subprocess.Popen[bytes]) -> None:
        self.signals: set[int] = set()
        self._program = program
        self._witness = self._new_witness()

    def _new_witness(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS, str(self._program.pid)]
        nowhere = subprocess.DEVNULL
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)

    def pass_on(self, number: int, _: FrameType | None) -> None:
        self.signals.add(number)
        try:
            self._witness.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            self._program.send_signal(number)
        else:
            self.close()
            self._witness = self._new_witness()

    def close(self) -> None:
        with self._witness:
            self._witness.kill()


def wait_for(program: subprocess.Popen[bytes], seconds: float | None = None) -> Ending:
    """After `seconds`, the program is interrupted."""
    relay = _Relay(program)
    with ExitStack() as stack:
        stack.callback(relay.close)
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, relay.pass_on))
        for patience, end in ((seconds, signal.SIGINT), (_GRACE, signal.SIGKILL)):
            try:
                program.wait(patience)
            except subprocess.TimeoutExpired:
                relay.signals.add(signal.SIGINT)
                program.send_signal(end)
        code = program.wait()
    return Ending(code if code >= 0 else 128 - code, relay.signals)
