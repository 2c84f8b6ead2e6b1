"""examples/dask_zoo.py on a local cluster."""

import subprocess
import sys
from pathlib import Path

import torch
from support import ROOT, assert_converted, files_in, load, save


def run_example():
    command = [sys.executable, ROOT / "examples/dask_zoo.py", "zoo", "out"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    lines = (line.split(": ") for line in result.stdout.splitlines() if ".pt: " in line)
    return result, {Path(line[0]).name: line[1] for line in lines}


def test_a_zoo_is_converted_and_bad_files_stop_nothing():
    Path("zoo/vision").mkdir(parents=True)
    good = {name: {"w": torch.randn(3, 4).double()} for name in ("a.pt", "b.pt", "vision/c.pt")}
    for name, value in good.items():
        save(value, f"zoo/{name}", device="cuda:1")
    save({"w": torch.tensor([1e300], dtype=torch.float64)}, "zoo/huge.pt")
    Path("zoo/page.pt").write_text("<!DOCTYPE html><html></html>")

    result, outcomes = run_example()
    failures = {"huge.pt": "NotReady", "page.pt": "ReadError"}
    assert outcomes == dict.fromkeys(["a.pt", "b.pt", "c.pt"], "converted") | failures, result
    assert result.returncode == 1
    assert [name for name in files_in("out") if name.endswith(".pt")] == list(good)
    for name, value in good.items():
        assert_converted(load(f"out/{name}", weights_only=True), value)

    for name in failures:
        Path("zoo", name).unlink()
    result, outcomes = run_example()
    assert outcomes == dict.fromkeys(["a.pt", "b.pt", "c.pt"], "up to date"), result
    assert result.returncode == 0
