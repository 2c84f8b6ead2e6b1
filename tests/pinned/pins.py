"""Hashes of what each command writes and prints for the samples. Run this file to record them.

`sources/` holds made-up files in the formats that the samples lack.
"""

import contextlib
import hashlib
import io
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from ckptconv._cli.app import app

HERE = Path(__file__).resolve().parent
HASHES = HERE / "hashes.json"
SAMPLES = ("legacy.pth", "tied_float64.pt", "training.ckpt", "yolo_style.pt")
SOURCES = {name: HERE.parents[1] / "sample_checkpoints" / name for name in SAMPLES}
SOURCES |= {path.name: path for path in sorted((HERE / "sources").glob("[!.]*"))}
COMMANDS = (
    "check {}",
    "inspect {}",
    "diff {} {}",
    "convert {}",
    "convert {} --target cpu --format pt",
    "convert {} --format safetensors",
    "convert {} -o out.safetensors --dtype bfloat16",
    "convert {} -o out.pt --state-dict --strip-prefix --dtype float16 --keep *bias",
    "convert {} --max-shard-size 1KB",
    "convert {} --out-dir out --drop *bias --register-buffers",
    "convert {} --select model --dry-run",
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed(arguments, screen):
    """The exit code and both streams."""
    errors = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="80", TERM="xterm", NO_COLOR=""),
        mock.patch("ckptconv._tables.releases.installed", return_value=(2, 13)),
        mock.patch("ckptconv._operations.steps.clone", return_value=False),  # on any disk
        contextlib.redirect_stdout(screen),
        contextlib.redirect_stderr(errors),
    ):
        try:
            app(arguments)
        except SystemExit as stop:
            return f"exit {stop.code}\n{screen.getvalue()}{errors.getvalue()}"


def without_stamps(report):
    """Its times vary, and its version changes with every release."""
    return report.partition(b'  "provenance"')[0]


def observe(arguments):
    """Run a command in the current folder, then remove what it wrote."""
    before = set(Path().rglob("*"))
    seen = {"text": printed(arguments, io.StringIO()) + printed(arguments, Terminal())}
    seen |= {"json": printed([*arguments, "--json"], io.StringIO()), "output": ""}
    for path in sorted(set(Path().rglob("*")) - before, reverse=True):
        if path.is_dir():
            path.rmdir()
            continue
        if path.name.endswith(".report.json"):
            seen["json"] += f"{path}\n{without_stamps(path.read_bytes()).decode()}"
        else:
            seen["output"] += f"{path} {hashlib.sha256(path.read_bytes()).hexdigest()}\n"
        path.unlink()
    return seen


def hashes_for(name):
    """By command. The source is copied into the current folder."""
    (shutil.copytree if SOURCES[name].is_dir() else shutil.copy)(SOURCES[name], name)
    return {
        command: {
            kind: hashlib.sha256(text.encode()).hexdigest()[:12]
            for kind, text in observe(command.split()).items()
        }
        for command in (template.replace("{}", name) for template in COMMANDS)
    }


if __name__ == "__main__":
    recorded = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in SOURCES:
            recorded |= hashes_for(name)
    lines = (f"  {json.dumps(command)}: {json.dumps(found)}" for command, found in recorded.items())
    HASHES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
