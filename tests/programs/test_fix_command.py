"""`fix`, as a process: its patch, its files and its endings. `edits/` tests each edit."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import called, run

from ckptconv import CheckpointError
from ckptconv._programs.edits import files

CUDA = "import torch\nprint(torch.ones(2).cuda().sum().item())\n"
FIX = [sys.executable, "-m", "ckptconv", "fix"]


def write(text, name="main.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def plain(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)


def offered(done):
    """The arguments of the last command that it printed."""
    lines = [line for line in done.stderr.splitlines() if line.startswith("  ckptconv ")]
    return shlex.split(lines[-1])[1:]


def test_the_printed_commands_lead_from_a_fault_to_a_program_that_runs():
    script = write(CUDA, "my train.py")
    os.chmod(script, 0o751)
    to_fix = offered(run("rehearse", script, "a b"))
    assert to_fix == offered(run("run", "--device", "cpu", script, "a b")) == ["fix", script, "a b"]

    shown = run(*to_fix)
    assert (shown.returncode, Path(script).read_text()) == (0, CUDA)
    assert shown.stdout.startswith("--- a/my train.py") and "2.0" not in shown.stdout
    assert "really runs" in shown.stderr and "2.0" in shown.stderr

    written = run(*offered(shown))
    assert (written.returncode, written.stdout) == (0, "")
    assert os.stat(script).st_mode & 0o777 == 0o751 and plain(script).stdout == "2.0\n"


def test_a_package_and_its_spawned_child_run_with_the_edits():
    write("import torch\ndef work():\n    print(torch.ones(2).cuda().numpy())\n", "app/work.py")
    write(
        "import multiprocessing, app.work\nif __name__ == '__main__':\n"
        "    child = multiprocessing.Process(target=app.work.work)\n"
        "    child.start(); child.join()\n",
        "app/start.py",
    )
    done = run("fix", "--write", "--report", "r.json", "-m", "app.start")
    assert done.returncode == 0 and plain("-m", "app.start").stdout == "[1. 1.]\n"
    report = json.loads(Path("r.json").read_text())
    assert report["ready"] and not report["findings"]
    assert {(Path(each["file"]).name, each["code"]) for each in report["repairs"]} == {
        ("work.py", "cuda"),
        ("work.py", "numpy"),
    }
    assert all("to(DEVICE).cpu().numpy()" in each["source"] for each in report["repairs"])


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "--binary"]])
def test_git_and_patch_take_the_patch(tool):
    if not shutil.which(tool[0]) or (tool[0] == "patch" and sys.platform == "darwin"):
        pytest.skip("needs git, and GNU patch")
    names = "a b.py", 'é"\t.py', "sub/c.py"
    contents = (b"a\r\nb\r\n", b"a\r\nc\r\n"), (b"\xe9\nb", b"\xe9\nc"), (b"\x0c\n", b"b\n\x0c\n")
    changes = [
        files.Change(Path(name).resolve(), *pair)
        for name, pair in zip(names, contents, strict=True)
    ]
    Path("sub").mkdir()
    for change in changes:
        change.path.write_bytes(change.before)
    subprocess.run(tool, input=b"".join(files.patch_lines(changes)), check=True)
    assert [change.path.read_bytes() for change in changes] == [c.after for c in changes]


def test_no_file_is_written_if_one_has_changed():
    changes = [files.Change(Path(write("old", name)), b"old", b"new") for name in ("a.py", "b.py")]
    write("the user's", "b.py")
    with pytest.raises(CheckpointError, match=r"b\.py changed"):
        files.write(changes)
    assert {p.name: p.read_text() for p in Path().iterdir()} == {
        "a.py": "old",
        "b.py": "the user's",
    }


def test_a_file_that_changes_during_the_run_is_left():
    done = run("fix", "--write", write(f"{CUDA}open(__file__, 'a').write('# more')\n"))
    assert done.returncode == 2 and "changed while" in done.stderr
    assert Path("main.py").read_text().startswith(CUDA)


def test_a_failure_of_its_own_gives_no_patch():
    done = run("fix", "--write", write(text := f"{CUDA}raise ValueError\n"))
    assert (done.returncode, Path("main.py").read_text()) == (2, text)
    assert "Stopped at: main.py:3" in done.stderr
    assert done.stderr.count("in <module>\n    raise ValueError") == 2


def test_after_ctrl_c_it_goes_on_with_what_it_has_seen():
    script = write(f"{CUDA}import time\nprint('training', flush=True)\ntime.sleep(100)\n")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*FIX, script], start_new_session=True, **pipes) as process:
        next(line for line in process.stderr if line == "training\n")
        os.killpg(process.pid, signal.SIGINT)
        patch, summary = process.communicate(timeout=60)
    assert process.returncode == 1 and ".to(DEVICE)" in patch and "Not checked" in summary


def test_a_terminal_gets_colour_and_none_of_the_files_own_escapes():
    screen, terminal = pty.openpty()
    script = write(f"{CUDA}# \x1b[2J\n")
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run([*FIX, script], stdout=terminal, env=environment, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert b"32m+DEVICE" in shown and b"\x1b[2J" not in shown


def test_distributed_code_is_left_to_run():
    script = write(
        "import torch.distributed as dist\n"
        "dist.init_process_group('nccl', store=dist.HashStore(), rank=0, world_size=1)\n"
    )
    done = run("fix", script)
    assert (done.returncode, done.stdout) == (1, "")
    assert run(*offered(done)).returncode == 0


def test_a_notebook_is_left_to_run():
    cell = {"cell_type": "code", "source": CUDA}
    code, printed = called("fix", write(json.dumps({"cells": [cell], "nbformat": 4}), "a.ipynb"))
    assert code == 2 and "ckptconv run" in printed
