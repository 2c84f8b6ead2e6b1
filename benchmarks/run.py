"""Times ckptconv, the rival scripts and cp side by side, as whole processes. Prints Markdown."""

import argparse
import compileall
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from timing import ratio, side_by_side

HERE = Path(__file__).parent
CKPTCONV = Path(sys.executable).with_name("ckptconv")
FORMATS = ("pt", "safetensors")
SPEED = {  # by input, each row's title and --dtype
    "small": [("1 MB float64 state dict", None)],
    "yolo": [("75 MB YOLO-style module", None)],
    "float64": [("2 GB, all float64", None)],
    "float16": [("2 GB float16 from CUDA, one float64 tensor", None)],
    "tensors-20k": [("20,000 small float64 tensors", None)],
    "float32": [(f"2 GB float32 to {dtype}", dtype) for dtype in ("float16", "bfloat16")],
    "folder": [("100 files of 1 MB", None)],
}
RIVALS = {  # by input, the row's title, our flags, and the other program
    "shards-40": (
        "100,000 tensors in 40 safetensors shards, to bfloat16",
        ["--dtype", "bfloat16"],
        [HERE / "shards.py"],
    ),
    "distributed": (
        "2 GB distributed checkpoint, against `dcp_to_torch`",
        ["--format", "pt"],
        ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"],
    ),
    "float8": ("512 MiB of block-wise float8", ["--dequantize"], [HERE / "dequantize.py"]),
    "nf4": ("256 MiB of NF4", ["--dequantize"], [HERE / "dequantize.py"]),
}
CLONING = {
    "float16": "2 GB float16 from CUDA, one float64 tensor",
    "pipeline": "2 GB pipeline, in which 4 MB are float64",
    "bart": "`facebook/bart-large-cnn`, 1.6 GB that need no change",
}
# On a Mac, cp clones only if it is given -c.
COPY = ["cp", "-R"] if sys.platform == "darwin" else ["cp", "-R", "--reflink=never"]
SHARDS = (40, 100, 400)
FOLDERS = ("folder", "distributed", "pipeline", "bart", *(f"shards-{count}" for count in SHARDS))
SCALE = {
    "huge": "20 GB, all float64",
    "one-tensor": "One 5 GB tensor",
    "transposed": "One transposed 2 GB tensor",
    "tensors-200k": "200,000 tensors",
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
    row("Input", "Output", "ckptconv", "Script", "Times faster", "`cp`", "Against `cp`", "Memory")
    row(*["---"] * 8)
    for name in names:
        with built(name, work) as source:
            out = source.with_name("out")
            files = sorted(source.iterdir()) if source.is_dir() else [source]
            large = source.stat().st_size > 1e9
            for title, dtype in SPEED[name]:
                commands: dict[str, list[object]] = {"cp": [*COPY, source, out]}
                for kind in FORMATS:
                    commands[kind] = ours(source, out, kind, dtype)
                    script = [sys.executable, HERE / "rival.py", files[0], out / f"out.{kind}"]
                    commands[f"script {kind}"] = script + ([dtype] if dtype else [])
                costs = side_by_side(commands, out, runs, warm_bytes=3 << 30 if large else 0)
                for kind in FORMATS:
                    # A folder's files are copies of one, so the script is timed on that one.
                    we, they = costs[kind], costs[f"script {kind}"].times(len(files))
                    copy = (costs["cp"].time, ratio(we, costs["cp"], 2)) if large else ("", "")
                    row(title, kind, we.time, they.time, ratio(they, we), *copy, we.memory)


def cloning(names: list[str], disks: dict[str, Path], runs: int) -> None:
    titles = "ckptconv", "Against `cp`", "Times faster than the script", "New disk", "Memory"
    row("Input", "Disk", *titles)
    row(*["---"] * 7)
    for name, disk in itertools.product(names, disks):
        with built(name, disks[disk]) as source:
            out = source.with_name("out")
            commands: dict[str, list[object]] = {
                "ours": [CKPTCONV, "convert", source, "--out-dir", out],
                "cp": [*COPY, source, out],
            }
            if source.is_file():
                commands["script"] = [sys.executable, HERE / "rival.py", source, out / "out.pt"]
            we, copy, *script = side_by_side(commands, out, runs, warm_bytes=3 << 30).values()
            faster = ratio(script[0], we) if script else ""
            row(CLONING[name], disk, we.time, ratio(we, copy, 2), faster, we.disk, we.memory)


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
            row(title, we.time, they.time, ratio(they, we), we.memory, they.memory)


def scale(names: list[str], work: Path) -> None:
    row("Input", *(f"{kind} {what}" for kind in FORMATS for what in ("time", "memory")))
    row(*["---"] * 5)
    for name in names:
        with built(name, work) as source:
            out = source.with_name("out")
            runs = 3 if name.startswith("tensors") else 1
            costs = side_by_side({kind: ours(source, out, kind) for kind in FORMATS}, out, runs)
            cells = ((each.time, each.memory) for each in costs.values())
            row(SCALE[name], *(cell for pair in cells for cell in pair))


def shards(counts: list[int], work: Path) -> None:
    row("Tensors", "Shards", "Time", "For each tensor", "Memory")
    row(*["---"] * 5)
    for count in counts:
        with built(f"shards-{count}", work) as source:
            out, tensors = source.with_name("out"), count * 2500
            line = [CKPTCONV, "convert", source, "-o", out / "model", "--dtype", "bfloat16"]
            (cost,) = side_by_side({"": line}, out, runs=3).values()
            each = f"{statistics.median(cost.wall) / tensors * 1e6:.0f} \N{MICRO SIGN}s"
            row(f"{tensors:,}", str(count), cost.time, each, cost.memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", nargs="*", choices=SPEED, default=list(SPEED))
    parser.add_argument("--cloning", nargs="*", choices=CLONING, default=list(CLONING))
    parser.add_argument("--cloning-disk", type=Path, help="a folder on APFS, XFS or btrfs")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--scale", nargs="*", choices=SCALE, default=list(SCALE))
    parser.add_argument("--shards", nargs="*", type=int, choices=SHARDS, default=SHARDS)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="needs 31 GB free")
    arguments = parser.parse_args()
    # An ordinary install has its bytecode compiled, as the rival's torch has.
    compileall.compile_dir(HERE.parent / "src", quiet=1)
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.cloning:
        disks = {"Cloning": arguments.cloning_disk, "Plain": arguments.work}
        cloning(arguments.cloning, {k: path for k, path in disks.items() if path}, arguments.runs)
        print()
    if arguments.speed:
        speed(arguments.speed, arguments.work, arguments.runs)
        print()
    if arguments.rivals:
        rivals(arguments.rivals, arguments.work, arguments.runs)
        print()
    if arguments.shards:
        shards(arguments.shards, arguments.work)
        print()
    if arguments.scale:
        scale(arguments.scale, arguments.work)


if __name__ == "__main__":
    main()
