"""Whatever stops a conversion, the source and any earlier output stay whole."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, files_in, load, run, save

import ckptconv
from ckptconv._streaming import atomic

PROCESSES = ROOT / "tests/processes"
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
FILE = ("convert", "a.pt", "-o", "out")
FOLDER = (*FILE, "--max-shard-size", "50kB")


def weights(value):
    return {name: torch.full((10_000,), value, dtype=torch.float64) for name in "xyz"}


def contents(path):
    """Of a file, or of each file in a folder."""
    if os.path.isdir(path):
        return {name: Path(path, name).read_bytes() for name in files_in(path)}
    return Path(path).read_bytes() if os.path.exists(path) else None


def temporaries():
    return sorted(p for p in Path().rglob("*") if p.suffix in (".partial", ".replaced"))


def convert(command):
    return ckptconv.convert("a.pt", "out", max_shard_size="50kB" if command is FOLDER else None)


def before_and_after(command):
    """Leave an earlier output and a newer source. Returns that output, and what should follow."""
    save(weights(2), "a.pt")
    convert(command)
    after = contents("out")
    save(weights(1), "a.pt")
    convert(command)
    save(weights(2), "a.pt")
    assert contents("out") != after
    return contents("out"), after


@pytest.fixture
def paused():
    """Starts the command, and returns when it has stopped at the point."""
    children = []

    def start(point, *arguments):
        command = [sys.executable, PROCESSES / "paused.py", point, *arguments, "--quiet"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        children.append(child := subprocess.Popen(command, text=True, **pipes))
        assert child.stdout.readline() == "paused\n"
        return child

    yield start
    for child in children:
        with child:
            child.kill()


def resume(child):
    errors = child.communicate(timeout=120)[1]
    return child.returncode, errors


def stop(child, number):
    child.send_signal(number)
    assert resume(child) == (-number if number == signal.SIGKILL else 128 + number, "")


def confined(*arguments, size=1 << 30):
    command = [sys.executable, PROCESSES / "confined.py", str(size), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def assert_fails(result, message):
    assert result.returncode == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


kinds = pytest.mark.parametrize("command", [FILE, FOLDER], ids=["file", "folder"])
signals = pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)


@kinds
@pytest.mark.parametrize("size", [0, 20_000])
def test_a_full_disk_changes_nothing(command, size):
    before_and_after(command)
    everything = contents(".")
    assert_fails(confined(*command, size=size), "Free some space")
    assert contents(".") == everything


def test_a_disk_that_fills_at_the_last_byte_changes_nothing():
    _, after = before_and_after(FILE)
    everything = contents(".")
    assert_fails(confined(*FILE, size=len(after) - 1), "Free some space")
    assert contents(".") == everything


def test_no_room_for_the_report_means_no_output_and_no_new_folder():
    save({"w": torch.ones(1).double()}, "a.pt")
    result = confined("convert", "a.pt", "-o", "new/deep/a.safetensors", size=300)
    assert_fails(result, "report.json")
    assert os.listdir() == ["a.pt"]


@kinds
@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_a_read_only_folder_changes_nothing(command, flags, tmp_path):
    before_and_after(command)
    everything = contents(".")
    tmp_path.chmod(0o555)
    try:
        assert_fails(confined(*command, *flags), "Permission denied")
    finally:
        tmp_path.chmod(0o755)
    assert contents(".") == everything


def test_an_unreadable_source_is_one_message():
    save(weights(1), "a.pt").chmod(0)
    assert_fails(confined(*FILE), "Cannot read a.pt")
    assert os.listdir() == ["a.pt"]


@kinds
@signals
@pytest.mark.parametrize(
    "point", ["writing", "syncing", "before-report", "before-output", "after-output"]
)
def test_a_signal_leaves_one_whole_output(paused, command, number, point):
    before, after = before_and_after(command)
    source = contents("a.pt")
    stop(paused(point, *command), number)
    assert contents("a.pt") == source
    if number != signal.SIGKILL:
        assert temporaries() == []
    if (command, number, point) == (FOLDER, signal.SIGKILL, "before-output"):
        # Before the new files move in, the earlier ones are whole, in another folder.
        assert not os.listdir("out")
        assert [contents(path) for path in Path().glob("out.*.replaced")] == [before]
    else:
        assert contents("out") == (after if point == "after-output" else before)
    convert(command)  # needs no --force
    assert contents("out") == after


@kinds
@signals
def test_a_signal_leaves_nothing_under_a_new_name(paused, command, number):
    save(weights(1), "a.pt")
    stop(paused("writing", *command), number)
    left = temporaries() if number == signal.SIGKILL else []
    assert sorted(Path().iterdir()) == [Path("a.pt"), *left]


def test_a_hangup_tidies_too(paused):
    save(weights(1), "a.pt")
    stop(paused("writing", *FILE), signal.SIGHUP)
    assert os.listdir() == ["a.pt"]


def test_ctrl_c_while_the_earlier_folder_is_removed_still_removes_it(paused):
    _, after = before_and_after(FOLDER)
    stop(paused("tidying", *FOLDER), signal.SIGINT)
    assert (contents("out"), temporaries()) == (after, [])


@signals
def test_a_signal_stops_every_job(paused, number):
    os.mkdir("in")
    for name in "abcd":
        save(weights(1), f"in/{name}.pt")
    sources = contents("in")
    child = paused("writing", "convert", "in", "--out-dir", "out", "-j", "2")
    assert child.stdout.readline() == "paused\n"
    child.send_signal(number)
    if number == signal.SIGKILL:
        assert resume(child) == (-number, "")
        assert [Path(name).suffix for name in files_in("out")] == [".partial"] * 2
    else:
        assert child.stdout.readline() == "stopping\n"
        assert resume(child) == (128 + number, "")
        assert files_in("out") == []
    assert contents("in") == sources


@kinds
def test_everything_is_synced_before_it_replaces_anything(command, monkeypatch):
    before_and_after(command)
    synced, checked = set(), []
    fsync = os.fsync

    def recording(handle):
        fsync(handle)
        synced.add((os.fstat(handle).st_ino, os.fstat(handle).st_size))

    def checking(old, new, replace=os.replace):
        for file in old.iterdir() if old.is_dir() else [old]:
            assert (file.stat().st_ino, file.stat().st_size) in synced
        checked.append(new.name)
        replace(old, new)

    monkeypatch.setattr(os, "fsync", recording)

    def moving(old, new):
        (checking if old.parent.suffix == ".partial" else os.rename)(old, new)

    monkeypatch.setattr(os, "replace", checking)
    monkeypatch.setattr(shutil, "move", moving)
    convert(command)
    assert checked[0] == "out.report.json"
    assert sorted(checked[1:]) == (files_in("out") if command is FOLDER else ["out"])


@signals
def test_a_signal_while_a_folder_is_filled(paused, number):
    before, after = before_and_after(FOLDER)
    stop(paused("filling", *FOLDER), number)
    if number != signal.SIGKILL:
        assert (contents("out"), temporaries()) == (before, [])
    convert(FOLDER)  # needs no --force
    assert contents("out") == after


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@kinds
def test_a_failed_sync_changes_nothing(command, monkeypatch):
    before_and_after(command)
    everything = contents(".")
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(ckptconv.WriteError, match="Input/output error"):
        convert(command)
    assert contents(".") == everything


def test_a_file_system_without_syncs_or_locks_is_usable(monkeypatch):
    _, after = before_and_after(FILE)
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    convert(FILE)
    assert contents("out") == after


def test_another_program_s_lock_on_the_folder_does_not_hang_us(monkeypatch):
    _, after = before_and_after(FILE)
    monkeypatch.setattr(atomic, "_TURN_SECONDS", 0.01)
    handle = os.open(".", os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    convert(FILE)
    os.close(handle)
    assert contents("out") == after


@kinds
@pytest.mark.parametrize("earlier", [False, True])
def test_two_writers_leave_one_output_that_its_report_describes(paused, command, earlier):
    _, after = before_and_after(command)
    if not earlier:
        (shutil.rmtree if command is FOLDER else os.remove)("out")
    children = [paused("writing", *command) for _ in range(2)]
    for child in children:
        child.stdin.write("\n")
        child.stdin.flush()
    assert [resume(child) for child in children] == [(0, "")] * 2
    assert (contents("out"), temporaries()) == (after, [])
    assert "up to date" in run(*command, "--update").stdout.lower()


def test_no_other_writer_comes_between_a_report_and_its_output(paused):
    save(weights(1), "a.pt")
    child = paused("before-output", *FILE)
    handle = os.open(".", os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(handle)
    assert resume(child) == (0, "")


def test_of_two_sources_for_one_name_the_first_to_finish_keeps_it(paused):
    save(weights(1), "a.pt")
    child = paused("writing", *FILE)
    ckptconv.convert(save(weights(2), "b.pt"), "out")
    code, errors = resume(child)
    assert (code, "already exists" in errors) == (2, True)
    assert (load("out")["x"][0], temporaries()) == (2, [])


@pytest.mark.parametrize(
    ("command", "name"), [(FILE, "out"), (FILE, "out.report.json"), (FOLDER, "out/notes.txt")]
)
def test_a_file_that_appears_meanwhile_is_kept(paused, command, name):
    save(weights(1), "a.pt")
    child = paused("writing", *command)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert resume(child)[0] == 2
    assert (files_in("."), contents(name)) == (["a.pt", name], b"mine")


def rewrite():
    """In place and to the same size, a second later."""
    later = os.stat("a.pt").st_mtime + 1
    save(weights(3), "a.pt")
    os.utime("a.pt", (later, later))


CHANGES = {
    "rewritten": rewrite,
    "cut": lambda: os.truncate("a.pt", 1000),
    "grown": lambda: os.truncate("a.pt", 1 << 20),
    "replaced": lambda: os.replace(shutil.copy2("a.pt", "next"), "a.pt"),
    "removed": lambda: os.remove("a.pt"),
}


@pytest.mark.parametrize("point", ["writing", "syncing"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_is_an_error(paused, point, change):
    before, _ = before_and_after(FILE)
    child = paused(point, *FILE)
    CHANGES[change]()
    code, errors = resume(child)
    assert (code, "changed while it was being read" in errors) == (2, True)
    assert (contents("out"), temporaries()) == (before, [])


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (FILE, 0),
        ((*FILE, "--json"), 0),
        (("check", "a.pt"), 1),
        (("inspect", "a.pt"), 0),
        (("diff", "a.pt", "a.pt"), 0),
        (("--version",), 0),
    ],
)
def test_a_closed_pipe_is_quiet_and_keeps_the_verdict(arguments, code):
    save(weights(1), "a.pt")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ckptconv", *arguments]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (code, b"")
    assert os.path.exists("out") == ("convert" in arguments)
