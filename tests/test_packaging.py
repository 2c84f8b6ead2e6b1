"""Each way of installing gives a working command outside the checkout.

The dependencies are borrowed from the running environment. Only the build backend is downloaded.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from support import ROOT, SAMPLES, assert_converted, load

import ckptconv

CLEAN = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=CLEAN, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the working tree, as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository):
    call(sys.executable, "-m", "build", cwd=repository)
    found = {"wheel": "*.whl", "sdist": "*.tar.gz"}
    return {kind: next((repository / "dist").glob(pattern)) for kind, pattern in found.items()}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_and_converts_a_sample(kind, repository, built, tmp_path):
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    what = built.get(kind) or f"git+{repository.as_uri()}"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", what)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    where = call(python, "-c", "import ckptconv; print(ckptconv.__file__)")
    assert Path(where.strip()).resolve().is_relative_to(home.resolve())
    command, sample = home / "bin/ckptconv", SAMPLES / "tied_float64.pt"
    assert call(command, "--version") == f"ckptconv {ckptconv.__version__}\n"
    assert json.loads(call(command, "convert", sample, "-o", "out.pt", "--json"))["ready"]
    assert_converted(load("out.pt"), load(sample, map_location="cpu"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(repository, built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert any(name.endswith("/LICENSE") for name in wheel.namelist())
    source = repository / "src"
    assert names == {p.relative_to(source).as_posix() for p in source.rglob("*") if p.is_file()}
    assert "ckptconv/py.typed" in names


def test_the_sdist_is_small_and_has_its_licence(built):
    with tarfile.open(built["sdist"]) as sdist:
        assert {"LICENSE", "README.md"} <= {name.partition("/")[2] for name in sdist.getnames()}
    assert built["sdist"].stat().st_size < 2_000_000
