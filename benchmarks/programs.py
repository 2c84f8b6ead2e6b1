"""What `rehearse` and `run` add to a program's time, from runs in turn. Prints Markdown."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from timing import Costs, ratio

PROGRAM = Path(__file__).with_name("generate.py")
OURS = [sys.executable, "-m", "ckptconv"]
COMMANDS = {
    "Plain": [sys.executable, PROGRAM, "cpu"],
    "Plain again, to show the noise": [sys.executable, PROGRAM, "cpu"],
    "`run --device cpu`": [*OURS, "run", "--device", "cpu", PROGRAM, "cuda"],
    "`run`'s checks for MPS, on CPU tensors": [sys.executable, PROGRAM, "cpu", "--mps-repairs"],
    "`rehearse`": [*OURS, "rehearse", PROGRAM, "mps"],
}


def start(command: list[object], log: IO[str]) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    return subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, stderr=log, text=True)


def seconds(program: subprocess.Popen[str], log: IO[str]) -> list[float]:
    print(file=program.stdin, flush=True)
    if not (line := program.stdout.readline()):
        log.seek(0)
        sys.exit(log.read())
    return [float(word) for word in line.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=41)
    runs = parser.parse_args().runs
    with tempfile.TemporaryFile("a+") as log, ExitStack() as stack:
        programs = [stack.enter_context(start(command, log)) for command in COMMANDS.values()]
        # The first round only warms up.
        _, *rounds = [[seconds(program, log) for program in programs] for _ in range(runs + 1)]
    costs = [Costs(*zip(*own, strict=True), (), ()) for own in zip(*rounds, strict=True)]
    print("| How it is run | Time | Against plain |\n|---|---|---|")
    for name, cost in zip(COMMANDS, costs, strict=True):
        print(f"| {name} | {cost.time} | {'' if cost is costs[0] else ratio(cost, costs[0], 2)} |")


if __name__ == "__main__":
    main()
