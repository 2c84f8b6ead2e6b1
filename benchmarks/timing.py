"""Times whole processes in turn.

The process that uses this stays small and never imports torch, because a child's peak memory starts
from its parent's.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Costs(NamedTuple):
    """Of one command, with an entry for each round."""

    wall: tuple[float, ...]
    cpu: tuple[float, ...]
    mebibytes: tuple[float, ...]
    disk_bytes: tuple[float, ...]  # by which the disk's free space fell

    @property
    def time(self) -> str:
        """The median wall time, and in brackets the median CPU time."""
        return f"{statistics.median(self.wall):.2f} s ({statistics.median(self.cpu):.2f})"

    @property
    def memory(self) -> str:
        return f"{max(self.mebibytes):,.0f} MiB"

    @property
    def disk(self) -> str:
        return f"{statistics.median(self.disk_bytes) / 1e6:,.1f} MB"

    def times(self, count: int) -> "Costs":
        return self._replace(
            wall=tuple(count * each for each in self.wall),
            cpu=tuple(count * each for each in self.cpu),
        )


def ratio(above: Costs, below: Costs, digits: int = 1) -> str:
    """The median of each round's ratio of wall times, and their range."""
    ratios = [a / b for a, b in zip(above.wall, below.wall, strict=True)]
    middle, low, high = (f"{pick(ratios):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def measure(command: list[object], out: Path) -> tuple[float, ...]:
    out.mkdir()
    free = shutil.disk_usage(out).free
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode or not any(out.iterdir()):
        sys.exit(f"failed: {process.args}")
    taken = free - shutil.disk_usage(out).free
    shutil.rmtree(out)
    unit = 1 << 20 if sys.platform == "darwin" else 1 << 10
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit, taken


def side_by_side(
    commands: dict[str, list[object]], out: Path, runs: int, warm_bytes: int = 0
) -> dict[str, Costs]:
    """The commands take turns.

    `warm_bytes` of memory are used and freed before each. A virtual machine gives idle memory back
    to its host, and whichever command next filled the page cache would pay seconds to get it again.
    """

    def timed(command: list[object]) -> tuple[float, ...]:
        os.sync()  # so that the last output's blocks are free again
        subprocess.run([sys.executable, "-c", f"b'x' * {warm_bytes}"], check=True)
        return measure(command, out)

    rounds = [{key: timed(line) for key, line in commands.items()} for _ in range(runs)]
    return {key: Costs(*zip(*(each[key] for each in rounds), strict=True)) for key in commands}
