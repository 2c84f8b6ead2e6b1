"""`rehearse` and `run`, as processes."""

import json
import py_compile
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small_programs import write
from support import run

FAULT = "torch.ones(2, device='mps').numpy()\n"


def report():
    return json.loads(Path("report.json").read_text())


def test_the_output_passes_through_and_ours_goes_to_stderr():
    script = write(FAULT + "import sys\nprint(__name__, sys.argv[1:])")
    done = run("rehearse", "--report", "report.json", script, "--report", "x", "-m")
    assert (done.returncode, done.stdout) == (1, "__main__ ['--report', 'x', '-m']\n")
    (finding,) = report()["findings"]
    assert f"blocker[numpy]: main.py:{finding['line']}\n    {FAULT}" in done.stderr
    assert finding.keys() >= {"code", "severity", "file", "line", "message", "help", "count"}
    assert [report()[key] for key in ("schema_version", "ready", "used_mps")] == [1, False, True]


@pytest.mark.parametrize(("error", "code"), [("ValueError('mine')", 2), ("KeyboardInterrupt", 130)])
def test_findings_are_shown_when_the_program_does_not_finish(error, code):
    done = run("rehearse", write(f"{FAULT}raise {error}"))
    assert done.returncode == code
    assert "blocker[numpy]" in done.stderr and "Not finished" in done.stderr


@pytest.mark.parametrize("how", [["app/__main__.py"], ["app.pyc"], ["app"], ["-m", "app"]])
def test_the_program_is_main_to_the_end_as_under_python(how):
    Path("app").mkdir()
    Path("app/__main__.py").write_text(
        "import atexit, pickle, sys\nclass Own: pass\nprint(__file__)\n"
        "atexit.register(lambda: print(pickle.dumps(Own), sys.argv, sys.path[0]))"
    )
    py_compile.compile("app/__main__.py", "app.pyc")
    plain = subprocess.run([sys.executable, *how], capture_output=True, text=True)
    assert run("run", *how).stdout == plain.stdout != ""


def test_a_test_suite_can_be_rehearsed():
    write("def test_it():\n    assert torch.ones(1).to('mps').is_mps", "test_own.py")
    done = run("rehearse", "-m", "pytest", "-q", "test_own.py")
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    assert "not a run on a Mac" in done.stderr


def test_run_lists_its_repairs_and_exits_as_the_program_does():
    script = write("for _ in range(2):\n    torch.ones(1).cuda()\nraise SystemExit(7)")
    before = Path(script).read_bytes()
    done = run("run", "--device", "cpu", "--report", "report.json", script)
    assert done.returncode == 7 and "repaired[cuda]" in done.stderr and "2 times" in done.stderr
    assert [(r["code"], r["count"]) for r in report()["repairs"]] == [("cuda", 2)]
    assert Path(script).read_bytes() == before


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="the device is here")
def test_nothing_runs_if_the_device_is_absent():
    done = run("run", "--device", "mps", write("print('ran')"))
    assert (done.returncode, done.stdout) == (2, "") and "--device cpu" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "no script"),
        (["-m", "absent"], "no module"),
        (["--report", "main.py", "main.py"], "--report cannot be"),
    ],
)
def test_bad_usage_runs_nothing(arguments, cause):
    write("print('ran')")
    done = run("rehearse", *arguments)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
