"""Times ckptconv, the rival script and cp side by side, as whole processes. Prints Markdown.

This process stays small and never imports torch, because a child's peak memory starts from its
parent's.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CKPTCONV = Path(sys.executable).with_name("ckptconv")
FORMATS = ("pt", "safetensors")
SPEED = {  # by input, each row's title and --dtype
    "small": [("1 MB float64 state dict", None)],
    "yolo": [("75 MB YOLO-style module", None)],
    "float64": [("2 GB, all float64", None)],
    "float16": [("2 GB float16, one float64 tensor", None)],
    "tensors-20k": [("20,000 small float64 tensors", None)],
    "float32": [(f"2 GB float32 to {dtype}", dtype) for dtype in ("float16", "bfloat16")],
    "folder": [("100 files of 1 MB", None)],
}
RIVALS = {  # by input, the row's title, our flags, and the other program
    "distributed": (
        "2 GB distributed checkpoint, against `dcp_to_torch`",
        ["--format", "pt"],
        ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"],
    ),
    "float8": ("512 MiB of block-wise float8", ["--dequantize"], [HERE / "dequantize.py"]),
    "nf4": ("256 MiB of NF4", ["--dequantize"], [HERE / "dequantize.py"]),
}
FOLDERS = ("folder", "distributed")
SCALE = {
    "huge": "20 GB, all float64",
    "one-tensor": "One 5 GB tensor",
    "transposed": "One transposed 2 GB tensor",
    "tensors-200k": "200,000 tensors",
}


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    fastest: float


def measure(command: list[object], out: Path) -> Cost:
    out.mkdir()
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode or not any(out.iterdir()):
        sys.exit(f"failed: {process.args}")
    shutil.rmtree(out)
    return Cost(
        seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10), seconds
    )


def side_by_side(
    commands: dict[str, list[object]], out: Path, runs: int, warm_bytes: int = 0
) -> dict[str, Cost]:
    """The median time and the highest peak, with the commands taking turns.

    `warm_bytes` of memory are used and freed before each. A virtual machine gives idle memory back
    to its host, and whichever command next filled the page cache would pay seconds to get it again.
    """

    def timed(command: list[object]) -> Cost:
        subprocess.run([sys.executable, "-c", f"b'x' * {warm_bytes}"], check=True)
        return measure(command, out)

    rounds = [{key: timed(line) for key, line in commands.items()} for _ in range(runs)]
    return {
        key: Cost(
            statistics.median(costs[key].seconds for costs in rounds),
            max(costs[key].mebibytes for costs in rounds),
            min(costs[key].seconds for costs in rounds),
        )
        for key in commands
    }


@contextmanager
def built(name: str, work: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        path = Path(folder, name if name in FOLDERS else f"{name}.pt")
        subprocess.run([sys.executable, HERE / "inputs.py", name, path], check=True)
        os.sync()
        yield path


def ours(source: Path, out: Path, kind: str, dtype: str | None = None) -> list[object]:
    flags = ["--dtype", dtype] if dtype else []
    return [CKPTCONV, "convert", source, "--out-dir", out, "--format", kind, *flags]


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def speed(names: list[str], work: Path, runs: int) -> None:
    row(
        "Input",
        "Output",
        "ckptconv",
        "Script",
        "Times faster",
        "`cp` (fastest)",
        "Against `cp`",
        "Memory",
    )
    row(*["---"] * 8)
    for name in names:
        with built(name, work) as source:
            out = source.with_name("out")
            files = sorted(source.iterdir()) if source.is_dir() else [source]
            large = source.stat().st_size > 1e9
            for title, dtype in SPEED[name]:
                commands: dict[str, list[object]] = {"cp": ["cp", "-R", source, out]}
                for kind in FORMATS:
                    commands[kind] = ours(source, out, kind, dtype)
                    script = [sys.executable, HERE / "rival.py", files[0], out / f"out.{kind}"]
                    commands[f"script {kind}"] = script + ([dtype] if dtype else [])
                costs = side_by_side(commands, out, runs, warm_bytes=3 << 30 if large else 0)
                for kind in FORMATS:
                    # A folder's files are copies of one, so the script is timed on that one.
                    script_seconds = costs[f"script {kind}"].seconds * len(files)
                    seconds, copy = costs[kind].seconds, costs["cp"].seconds
                    against_cp = (
                        f"{copy:.2f} s ({costs['cp'].fastest:.2f})",
                        f"{seconds / copy:.2f}",
                    )
                    row(
                        title,
                        kind,
                        f"{seconds:.2f} s",
                        f"{script_seconds:.2f} s",
                        f"{script_seconds / seconds:.1f}",
                        *(against_cp if large else ("", "")),
                        f"{costs[kind].mebibytes:.0f} MiB",
                    )


def rivals(names: list[str], work: Path, runs: int) -> None:
    row("Input", "ckptconv", "Rival", "Times faster", "Memory", "Rival's memory")
    row(*["---"] * 6)
    for name in names:
        title, flags, rival = RIVALS[name]
        with built(name, work) as source:
            out = source.with_name("out")
            commands: dict[str, list[object]] = {
                "ours": [CKPTCONV, "convert", source, "--out-dir", out, *flags],
                "theirs": [sys.executable, "-W", "ignore", *rival, source, out / "out"],
            }
            we, they = side_by_side(commands, out, runs, warm_bytes=3 << 30).values()
            times = (
                f"{we.seconds:.2f} s",
                f"{they.seconds:.2f} s",
                f"{they.seconds / we.seconds:.1f}",
            )
            row(title, *times, f"{we.mebibytes:.0f} MiB", f"{they.mebibytes:.0f} MiB")


def scale(names: list[str], work: Path) -> None:
    row("Input", *(f"{kind} {what}" for kind in FORMATS for what in ("time", "memory")))
    row(*["---"] * 5)
    for name in names:
        with built(name, work) as source:
            out = source.with_name("out")
            runs = 3 if name.startswith("tensors") else 1
            costs = side_by_side({kind: ours(source, out, kind) for kind in FORMATS}, out, runs)
            cells = ((f"{c.seconds:.2f} s", f"{c.mebibytes:.0f} MiB") for c in costs.values())
            row(SCALE[name], *(cell for pair in cells for cell in pair))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", nargs="*", choices=SPEED, default=list(SPEED))
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--scale", nargs="*", choices=SCALE, default=list(SCALE))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="needs 31 GB free")
    arguments = parser.parse_args()
    # An ordinary install has its bytecode compiled, as the rival's torch has.
    compileall.compile_dir(HERE.parent / "src", quiet=1)
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.speed:
        speed(arguments.speed, arguments.work, arguments.runs)
        print()
    if arguments.rivals:
        rivals(arguments.rivals, arguments.work, arguments.runs)
        print()
    if arguments.scale:
        scale(arguments.scale, arguments.work)


if __name__ == "__main__":
    main()
