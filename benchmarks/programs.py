"""What `rehearse` and `run` add to a program's time, from runs in turn. Prints Markdown."""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("generate.py")
OURS = [sys.executable, "-m", "ckptconv"]
COMMANDS = {
    "python": [sys.executable, PROGRAM, "cpu"],
    "ckptconv rehearse": [*OURS, "rehearse", PROGRAM, "mps"],
    "ckptconv run --device cpu": [*OURS, "run", "--device", "cpu", PROGRAM, "cuda"],
}


def seconds(command: list[object]) -> list[float]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [float(word) for word in done.stdout.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    rounds = [{name: seconds(line) for name, line in COMMANDS.items()} for _ in range(runs)]
    print("| Command | Wall | CPU | Against `python` (spread) |\n|---|---|---|---|")
    for name in COMMANDS:
        wall, cpu = (statistics.median(each[name][at] for each in rounds) for at in (0, 1))
        ratios = [each[name][0] / each["python"][0] for each in rounds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| `{name}` | {wall:.2f} s | {cpu:.2f} s | {spread} |")


if __name__ == "__main__":
    main()
