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

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_PATIENCE = 0.25  # seconds for the witness to die
# Its input ends only if we are killed outright, and then the program must not live on.
_WITNESS = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 9)"


class _Relay:
    def __init__(self, program: subprocess.Popen[bytes]) -> None:
        self._program = program
        self._witness = self._new_witness()

    def _new_witness(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS, str(self._program.pid)]
        nowhere = subprocess.DEVNULL
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)

    def pass_on(self, number: int, _: FrameType | None) -> None:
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


def wait_for(program: subprocess.Popen[bytes]) -> int:
    """Its exit code, as a shell would give it."""
    relay = _Relay(program)
    with ExitStack() as stack:
        stack.callback(relay.close)
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, relay.pass_on))
        code = program.wait()
    return code if code >= 0 else 128 - code
