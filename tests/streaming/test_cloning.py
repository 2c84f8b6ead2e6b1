"""Outputs that share their source's blocks, on a disk that really can."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import assert_converted, called, files_in, load, run, save

import ckptconv
from ckptconv._operations import steps
from ckptconv._streaming import cloning

MIB = 1 << 20
SHARES = "Ready for mps. It shares "
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a disk of its own")


def weights(count=4):
    value = {f"w{n}": torch.rand(MIB // 4) for n in range(count)}
    return value | {"stats": torch.rand(9).double()}


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    image, top = tmp_path_factory.mktemp("image") / "disk", tmp_path_factory.mktemp("xfs")
    image.touch()
    os.truncate(image, 320 * MIB)
    try:
        subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, top], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs mkfs.xfs, and the right to mount")
    yield top
    subprocess.run(["umount", "--lazy", top], check=True)


@pytest.fixture
def cloning_disk(request, monkeypatch):
    """A Mac's temporary folder is on one already."""
    if sys.platform != "darwin":
        folder = request.getfixturevalue("xfs") / "work"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        monkeypatch.chdir(folder)


def free():
    """Once XFS has given back the blocks of what was removed, which it does in the background."""
    subprocess.run(["xfs_spaceman", "-c", "prealloc -s", "."], check=True)
    return shutil.disk_usage(".").free


@on_linux
def test_a_conversion_takes_almost_no_disk(cloning_disk):
    value = weights(64)
    save(value, "in.pt", "cuda:0")
    before = free()
    done = run("convert", "in.pt")
    assert before - shutil.disk_usage(".").free < 64 * MIB / 100
    assert f"{SHARES}67.1 MB" in done.stdout
    assert_converted(load("in.mps.pt", mmap=True), value)


def test_the_output_is_a_file_of_its_own_with_the_bytes_of_a_written_one(cloning_disk, monkeypatch):
    source = save(weights(), "in.pt", "cuda:0")
    content = source.read_bytes()
    os.utime(source, (1e9, 1e9))
    source.chmod(0o440)
    assert SHARES in called("convert", source, "-o", "cloned.pt")[1]
    assert "Up to date" in called("convert", source, "-o", "cloned.pt", "--update")[1]
    monkeypatch.setattr(steps, "clone", lambda *_: False)
    assert "shares" not in called("convert", source, "-o", "written.pt")[1]

    cloned, written = os.stat("cloned.pt"), os.stat("written.pt")
    assert (cloned.st_mode, cloned.st_nlink) == (written.st_mode, 1)
    assert abs(cloned.st_mtime - time.time()) < 60 and source.stat().st_mtime == 1e9
    assert source.read_bytes() == content
    source.chmod(0o600)
    with source.open("r+b") as file:
        file.write(bytes(len(content)))
    assert Path("cloned.pt").read_bytes() == Path("written.pt").read_bytes()


@on_linux
def test_another_disk_is_copied_to_in_silence(cloning_disk, tmp_path):
    value = weights()
    code, printed = called("convert", save(value, "in.pt"), "-o", tmp_path / "out.pt")
    assert (
        code == 0 and "shares" not in printed and "clon" not in printed.replace(str(tmp_path), "")
    )
    assert_converted(load(tmp_path / "out.pt"), value)


@on_linux
def test_a_disk_that_fills_while_patching_leaves_no_output(cloning_disk):
    save(weights(96) | {"wide": torch.rand(MIB).double()}, "in.pt")
    with open("filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, free() - 2 * MIB)
    code, printed = called("convert", "in.pt")
    assert code == 2 and "Free some space" in printed
    assert files_in(".") == ["filler", "in.pt"]


@pytest.mark.skipif(sys.platform != "darwin", reason="needs a Mac")
def test_on_a_mac_a_locked_source_passes_on_only_its_data_and_quarantine():
    value = weights()
    source = save(value, "in.pt", "cuda:0")
    for name in ("com.apple.quarantine", "org.example.origin"):
        subprocess.run(["xattr", "-w", name, "0081;00000000;Safari;", source], check=True)
    os.chflags(source, stat.UF_IMMUTABLE)
    try:
        assert SHARES in called("convert", source)[1]
    finally:
        os.chflags(source, 0)
    names = subprocess.check_output(["xattr", "in.mps.pt"], text=True).split()
    assert "com.apple.quarantine" in names and "org.example.origin" not in names
    assert not os.stat("in.mps.pt").st_flags & stat.UF_IMMUTABLE
    assert_converted(load("in.mps.pt"), value)


class PretendedMac:
    """The three calls, as their manual pages describe them."""

    def __init__(self):
        self.attributes = [b"com.apple.quarantine", b"com.apple.metadata:kMDItemWhereFroms"]

    def fclonefileat(self, source, folder, name, flags):
        shutil.copy2(f"/proc/self/fd/{source}", os.fsdecode(name))
        return 0

    def flistxattr(self, handle, names, size, options):
        listed = b"".join(name + b"\0" for name in self.attributes)
        if names is not None:
            names.raw = listed
        return len(listed)

    def fremovexattr(self, handle, name, options):
        self.attributes.remove(name)


@pytest.fixture
def mac(monkeypatch):
    system = PretendedMac()
    monkeypatch.setattr(cloning, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cloning, "_system", lambda: system)
    monkeypatch.setattr(os, "chflags", lambda path, flags: os.stat(path), raising=False)
    return system


@on_linux
def test_the_steps_around_a_macs_call(mac):
    value = weights()
    source = save(value, "in.pt", "cuda:0")
    os.utime(source, (1e9, 1e9))
    source.chmod(0o500)
    assert SHARES in called("convert", source)[1]
    status = os.stat("in.mps.pt")
    assert stat.S_IMODE(status.st_mode) == 0o600 and status.st_mtime > 1.1e9
    assert mac.attributes == [b"com.apple.quarantine"]
    assert files_in(".") == ["in.mps.pt", "in.mps.pt.report.json", "in.pt"]
    assert_converted(load("in.mps.pt"), value)


def refuse(*_):
    raise OSError(errno.EPERM, "refused")


@on_linux
@pytest.mark.parametrize("step", ["fclonefileat", "flistxattr", "chflags"])
def test_if_a_step_fails_on_a_mac_it_copies(mac, step, monkeypatch):
    monkeypatch.setattr(*((os, step, refuse) if step == "chflags" else (mac, step, lambda *_: -1)))
    value = weights()
    assert not ckptconv.convert(save(value, "in.pt"))._shared_size
    assert files_in(".") == ["in.mps.pt", "in.mps.pt.report.json", "in.pt"]
    assert_converted(load("in.mps.pt"), value)
