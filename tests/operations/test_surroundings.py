"""Paths, Finder, Make, processes and GPUs that are not as they should be."""

import gc
import os
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT, codes, files_in, run, save

import ckptconv

WEIGHTS = {"a": torch.ones(5000).double(), "b": torch.ones(100)}


def make(*arguments, **options):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "ENVS"))}
    command = [os.environ.get("CKPTCONV_MAKE", "make"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False, **options)


def test_make_keeps_its_environment_inside_a_checkout_with_a_space():
    Path("my projects").mkdir()
    for name in ("Makefile", "convert.mk"):
        shutil.copy(ROOT / name, "my projects")
    plan = make("-n", "demo", cwd="my projects").stdout
    assert [word for word in plan.split() if word.endswith("/dev")] == [".venvs/dev"]
    assert "space" in make("demo", "ENVS=a b", cwd="my projects").stderr


@pytest.mark.parametrize("format", ["", "pt", "safetensors"])
def test_make_gives_the_names_that_the_command_gives(format):
    Path("my zoo/in").mkdir(parents=True)
    for name in ("a.pkl", "B.PTH", "c.pt.tar", "epoch=1.model", "e.pt.gz", "f.p.zip", "g.txt"):
        save(WEIGHTS, f"my zoo/in/{name}")
    run("convert", "my zoo/in", "--out-dir", "expected", *(["--format", format] if format else []))
    variables = "SRC=in", "OUT=in/out", f"FORMAT={format}", f"CKPTCONV={sys.executable} -m ckptconv"
    for _ in range(2):
        result = make("-j", "-f", ROOT / "convert.mk", *variables, cwd="my zoo")
        assert result.returncode == 0, result.stderr
    assert files_in("my zoo/in/out") == files_in("expected") and len(files_in("expected")) == 12


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ckptconv.convert("~/" + save(WEIGHTS, "~in.pt").name, out_dir="~/out", report=False)
    assert ckptconv.check("~in.pt").tensors == 2
    assert files_in(".") == ["out/~in.pt", "~in.pt"]


def test_finders_files_do_not_make_an_output_foreign():
    options = {"output": "out", "max_shard_size": 500}
    ckptconv.convert(save(WEIGHTS, "in.pt"), **options)
    for name in os.listdir("out"):
        Path("out", f"._{name}").write_bytes(b"\0\5\x16\7")
    assert ckptconv.convert("in.pt", update=True, **options).up_to_date
    assert ckptconv.convert("in.pt", **options).written


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_conversion_collects_garbage():
    busy, forked = threading.Event(), threading.Event()
    options = {"progress": lambda *_: (busy.set(), forked.wait(60))}
    thread = threading.Thread(
        target=ckptconv.convert, args=[save(WEIGHTS, "in.pt")], kwargs=options
    )
    thread.start()
    assert busy.wait(60) and not gc.isenabled()
    if (child := os.fork()) == 0:
        os._exit(gc.isenabled())
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1 and gc.isenabled()


def test_many_jobs_keep_to_the_limit_on_open_files():
    Path("zoo").mkdir()
    for number in range(128):
        save(WEIGHTS, f"zoo/{number}.pt")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    assert run("convert", "zoo", "-j", "128", preexec_fn=limit).stdout.endswith("128 converted.\n")


@pytest.mark.parametrize(
    ("room", "error", "untried"),
    [
        (10**6, "out of memory", []),
        (200, "out of memory", ["a"]),
        (0, "no GPU", ["a", "b", "wide"]),
    ],
)
def test_verify_keeps_an_output_that_the_gpu_has_no_room_for(room, error, untried):
    to = torch.Tensor.to

    def with_little_room(tensor, where):
        if where == "mps" and tensor.numel() > room:
            raise RuntimeError(error)
        return tensor if where == "mps" else to(tensor, where)

    source = save({**WEIGHTS, "wide": torch.ones(1).expand(10**5, 10**5)}, "in.pt")
    with (
        mock.patch("torch.backends.mps.is_available", return_value=True),
        mock.patch.object(torch.Tensor, "to", with_little_room),
    ):
        report = ckptconv.convert(source, verify=True)
    assert report.verified and codes(report) == ["mps-not-tried"] * len(untried)
    assert [finding.path for finding in report.findings] == untried
