"""A program starts and ends as it does under `python`, and no ending loses a finding."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support import ROOT, run

from ckptconv._programs import devices
from ckptconv._tables import releases


def write(text, name="main.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return name


def rehearsed(text, **variables):
    """The process, and the text of each line that is a finding, by its code."""
    done = run("rehearse", "--report", "r.json", write(text), env=os.environ | variables)
    findings = json.loads(Path("r.json").read_text())["findings"]
    return done, [(finding["code"], finding["source"]) for finding in findings]


AS_UNDER_PYTHON = {
    "its own excepthook": "import sys\nsys.excepthook = lambda *e: print(e[1])\nraise KeyError(3)",
    "a logger for stdout": """
        import sys
        class Logger:
            def write(self, text): sys.__stdout__.write(text)
            def flush(self): pass
        sys.stdout = sys.stderr = Logger()
        print("trained")
    """,
    "a thread that waits for the main one": """
        import threading
        threading.Thread(target=lambda: print(threading.main_thread().join())).start()
    """,
    "a hard exit": "import os\nprint('bye', flush=True)\nos._exit(7)",
    "what it sees": "import sys\nprint(sys.argv, sys.path, 'torch' in sys.modules, dir())",
}


@pytest.mark.parametrize("name", AS_UNDER_PYTHON)
def test_it_runs_as_under_python(name):
    script = write(AS_UNDER_PYTHON[name])
    plain = subprocess.run([sys.executable, script], capture_output=True, text=True)
    done = run("run", script, timeout=60)
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert done.stdout and "Traceback" not in done.stderr


def test_no_way_of_ending_hides_a_fault():
    done, found = rehearsed("""
        import atexit, os, time
        from concurrent.futures import ThreadPoolExecutor
        atexit.register(os._exit, 0)
        atexit.register(lambda: x.numpy())
        with ThreadPoolExecutor() as first: first.submit(__import__, "torch")
        import torch
        x = torch.ones(2, device="mps")
        ThreadPoolExecutor(1).submit(lambda: (time.sleep(0.3), x.double()))
    """)
    assert done.returncode == 1 and [code for code, _ in found] == ["float64", "numpy"]


WAITING = """
    import signal, sys, time
    got = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: got.append(number))
    print(flush=True)
    while not got: time.sleep(0.01)
    time.sleep(0.6)
    print(len(got))
"""


def started(text):
    command = [sys.executable, "-m", "ckptconv", "run", "--report", "r.json", write(text)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    process.stdout.readline()
    time.sleep(0.1)
    return process


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_program_gets_each_signal_once(send, number):
    with started(WAITING) as process:
        send(process.pid, number)
        assert process.communicate(timeout=30)[0] == b"1\n" and process.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_program_does_not_outlive_the_command(number):
    with started("import time\nprint(flush=True)\ntime.sleep(100)") as process:
        process.send_signal(number)
        process.communicate(timeout=30)  # which waits for all who hold its output
    if number == signal.SIGTERM:
        assert process.returncode == 143 and Path("r.json").exists()


def test_it_starts_with_homebrews_python_and_beside_a_module_named_like_pythons_own():
    Path("opt").symlink_to(sys.base_prefix)
    write(f"import sys\nsys.base_prefix = {os.path.abspath('opt')!r}", "site/sitecustomize.py")
    write("OWN = True", "profile.py")
    site = os.pathsep.join([os.path.abspath("site"), os.environ.get("PYTHONPATH", "")])
    done, found = rehearsed(
        """
        try:
            import torch
        except Exception:
            torch = None
        import profile, sys
        print(profile.OWN, sys.base_prefix.endswith("opt"), torch.ones(1, device="mps").is_mps)
        """,
        PYTHONPATH=site,
    )
    assert (done.returncode, done.stdout, found) == (0, "True True True\n", [])


def test_the_hook_is_inert_in_a_python_without_ckptconv():
    hook = ROOT / "src/ckptconv/_programs/hook"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    command = ["bare/bin/python", "-c", "print(1)"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": str(hook)})
    assert (done.stdout, done.stderr) == (b"1\n", b"")


def test_children_start_as_on_a_mac():
    done, found = rehearsed("""
        import multiprocessing, torch
        def fault():
            torch.ones(1, device="mps").numpy()
        def finish(target):
            child = multiprocessing.Process(target=target)
            child.start(), child.join()
            assert child.exitcode == 0
        if __name__ == "__main__":
            finish(fault)
            list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda b: b))
            queue = multiprocessing.Queue()
            queue.put(1)
            queue.put({"x": torch.ones(1, device="mps")})
            queue.get(), queue.get()
    """)
    assert done.returncode == 1, done.stderr
    assert [(code, source[:15]) for code, source in found] == [
        ("numpy", "torch.ones(1, d"),
        ("child-process", "list(torch.util"),
        ("child-process", 'queue.put({"x":'),
    ]


def test_workers_need_a_main_guard_and_a_failure_for_want_of_cuda_is_a_fault():
    done, found = rehearsed("""
        import torch
        print(list(torch.utils.data.DataLoader([1], num_workers=1)))
        import flash_attn
    """)
    assert (done.returncode, done.stdout) == (2, "[tensor([1])]\n")
    assert [code for code, _ in found] == ["child-process", "cuda"]
    assert "__main__" in done.stderr and "Stopped at: main.py:4" in done.stderr


@pytest.mark.parametrize("line", ["int('x')", "sys.exit('no data')", "def ("])
def test_a_failure_gets_its_line(line):
    done, found = rehearsed(f"import sys\n{line}\n")
    assert (done.returncode, found) == (2, []) and "Stopped at: main.py:2" in done.stderr


def test_a_fault_of_ours_is_reported_as_ours():
    done, _ = rehearsed("""
        import torch, ckptconv._programs.calls as calls
        calls.Move = None
        torch.ones(1).to("mps")
    """)
    assert done.returncode == 2 and "fault in ckptconv (calls.py:" in done.stderr
    assert "Stopped at: main.py:4" in done.stderr


def test_run_names_its_device_and_says_why_it_is_the_cpu():
    done = run("run", "--device", "cpu", "--report", "r.json", write("pass"))
    report = json.loads(Path("r.json").read_text())
    assert report["device"] == "cpu" and f"cpu, because {report['device_reason']}" in done.stderr


@pytest.mark.parametrize(
    ("macos", "torch", "device", "reason"),
    [
        ("", (2, 16), "cpu", "not a Mac"),
        ("14.6", (2, 16), "cpu", "pip install 'torch<2.15'"),
        ("14.6", (2, 14), "auto", ""),
        ("15.1", (2, 16), "auto", ""),
    ],
)
def test_the_newest_torch_has_no_mps_on_macos_14(monkeypatch, macos, torch, device, reason):
    monkeypatch.setattr("platform.mac_ver", lambda: (macos, (), "arm64"))
    monkeypatch.setattr(releases, "installed", lambda: torch)
    choice = devices.choose_without_torch("auto")
    assert choice.device == device and reason in choice.reason
