"""Many files in one call, and in Make."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, assert_bits, called, files_in, load, run, save, write_model, write_zip

import ckptconv

NAMES = ["zoo/a.pt", "zoo/deep/b.pth.tar", "zoo/deep/er/c.ckpt"]


@pytest.fixture
def zoo():
    Path("zoo/deep/er").mkdir(parents=True)
    Path("zoo/notes.txt").write_text("not a checkpoint")
    weights = {name: torch.randn(5, dtype=torch.float64) for name in NAMES}
    for name, weight in weights.items():
        save({"w": weight}, name)
    return weights


def outputs(folder):
    return [name for name in files_in(folder) if not name.endswith(".report.json")]


def rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_out_dir_mirrors_the_tree(zoo):
    result = run("convert", "zoo", "--out-dir", "out", "-j", "3")
    assert result.returncode == 0 and result.stdout.endswith("3 converted.\n")
    assert [line.split()[1] for line in result.stdout.splitlines()[:3]] == NAMES
    for name, weight in zoo.items():
        assert_bits(load(name.replace("zoo", "out"))["w"], weight.float())


@pytest.mark.parametrize("flags", [[], ["--no-report", "--force"], ["--out-dir", "zoo/out"]])
def test_a_second_run_does_not_convert_the_outputs_of_the_first(zoo, flags):
    assert run("convert", "zoo", *flags).returncode == 0
    before = files_in("zoo")
    again = run("convert", "zoo", *flags)
    assert again.returncode == 0 and files_in("zoo") == before
    assert "--out-dir" in flags or "Passed over 3 earlier outputs" in again.stderr
    assert [row["ready"] for row in rows(run("check", "zoo", "--json"))].count(True) == 3


def test_a_shell_glob_that_takes_in_earlier_outputs(zoo):
    run("convert", "zoo/a.pt")
    result = run("convert", "zoo/a.mps.pt", "zoo/a.pt")
    assert result.returncode == 0 and "Passed over 1 earlier output" in result.stderr


@pytest.mark.parametrize("other", ["zoo/a.ckpt", "zoo/A.pt"])
def test_two_sources_may_not_share_an_output(zoo, other):
    if os.path.exists(other):
        pytest.skip("this file system ignores letter case")
    shutil.copy("zoo/a.pt", other)
    result = run("convert", "zoo", "--out-dir", "out", "--format", "safetensors")
    assert result.returncode == 2 and other in result.stderr and not os.path.exists("out")


@pytest.mark.parametrize("jobs", ["1", "4"])
def test_one_bad_file_stops_no_other_and_the_highest_code_wins(zoo, jobs):
    save({"w": torch.tensor(1e300, dtype=torch.float64)}, "zoo/0-huge.pt")
    assert run("convert", "zoo", "--out-dir", "out", "-j", jobs).returncode == 1
    Path("zoo/1-empty.pt").touch()
    result = run("convert", "zoo", "--out-dir", "out", "-j", jobs, "--json")
    assert result.returncode == 2
    assert [row.get("ready") for row in rows(result)] == [False, None, True, True, True]
    assert len(outputs("out")) == 3


def test_a_sharded_folder_is_one_source(zoo):
    Path("zoo/bert").mkdir()
    save_file({"w": torch.ones(2, dtype=torch.float64)}, "zoo/bert/part.safetensors")
    index = {"weight_map": {"w": "part.safetensors"}}
    Path("zoo/bert/model.safetensors.index.json").write_text(json.dumps(index))
    for _ in range(2):
        found = rows(run("convert", "zoo", "--json"))
        assert [row["output"] for row in found if "bert" in row["source"]] == ["zoo/bert.mps"]


def test_no_checkpoint_is_a_failure():
    Path("empty").mkdir()
    assert [run(command, "empty").returncode for command in ("convert", "check")] == [2, 2]


def test_update_redoes_only_what_changed(zoo):
    def redone(*flags):
        result = run("convert", "zoo", "--out-dir", "out", "--update", "--json", *flags)
        return [row["source"] for row in rows(result) if row["written"]]

    assert redone() == NAMES
    assert redone() == []
    os.utime(NAMES[1], (1, 1))
    os.remove("out/a.pt")
    assert redone() == NAMES[:2]
    assert redone("--dtype", "float16") == NAMES


def make(*variables, makefile="Makefile"):
    program = os.environ.get("CKPTCONV_MAKE", "make")
    tool = f"CKPTCONV={sys.executable} -m ckptconv"
    folders = [f"SRC={Path('zoo').resolve()}", f"OUT={Path('out').resolve()}"]
    command = [program, "-C", ROOT, "-f", makefile, "-j", "convert", tool, *folders, *variables]
    env = {key: value for key, value in os.environ.items() if not key.startswith("MAKE")}
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    result.rules = [line for line in result.stdout.splitlines() if line.startswith("converted ")]
    return result


@pytest.mark.parametrize("makefile", ["Makefile", "convert.mk"])
def test_make_rebuilds_only_what_was_touched(zoo, makefile):
    assert len(make(makefile=makefile).rules) == 3
    assert outputs("out") == [name.removeprefix("zoo/") for name in NAMES]
    assert make(makefile=makefile).rules == []
    os.utime(NAMES[1], (os.path.getmtime("out/deep/b.pth.tar") + 2,) * 2)
    again = make(makefile=makefile)
    assert again.returncode == 0 and len(again.rules) == 1 and NAMES[1] in again.rules[0]


def test_make_writes_safetensors_even_inside_the_source_folder(zoo):
    variables = "FORMAT=safetensors", f"OUT={Path('zoo/out').resolve()}"
    assert make(*variables).returncode == 0 and make(*variables).rules == []
    assert_bits(load_file("zoo/out/deep/b.safetensors")["w"], zoo[NAMES[1]].float())


def test_make_never_takes_a_failed_rule_as_done(zoo):
    save({"w": torch.tensor(1e300, dtype=torch.float64)}, "zoo/a.pt")
    for _ in range(2):
        assert make().returncode != 0 and not os.path.exists("out/a.pt")


def test_make_never_takes_a_killed_rule_as_done(zoo):
    Path("killed.py").write_text(
        "import os, sys, ckptconv\n"
        "source, output = sys.argv[-1] + '/a.pt', sys.argv[2].partition('=')[2] + '/a.pt'\n"
        "ckptconv.convert(source, output, progress=lambda *_: os.kill(os.getpid(), 9))\n"
    )
    assert make(f"CKPTCONV={sys.executable} {Path('killed.py').resolve()}").returncode != 0
    again = make()
    assert again.returncode == 0 and len(again.rules) == 3


@pytest.mark.parametrize("name", ["a b.pt", "a'`>RAN`'.pt", "$(shell >RAN).pt", "-x;y%.pt"])
def test_make_passes_no_name_through_a_shell(zoo, name):
    shutil.copy("zoo/a.pt", f"zoo/{name}")
    assert make(makefile="convert.mk").returncode == 0
    assert name in outputs("out") and not (ROOT / "RAN").exists()


def test_make_shows_warnings_and_takes_models_whole(zoo):
    count = {"count": torch.tensor(2**24 + 1).double()}
    write_model("zoo/bert(1)", {"config.json": {}, "model.safetensors": count})
    assert "warning[large-integers]" in make(makefile="convert.mk").stdout
    assert files_in("out/bert(1)") == ["config.json", "model.safetensors"]


def test_the_pattern_rule_in_the_manual(zoo):
    rule = re.search(r"```make\n(.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL)[1]
    Path("Makefile").write_text(rule.replace("ckptconv", f"{sys.executable} -m ckptconv"))
    os.rename("zoo", "models")
    subprocess.run(["make", "converted/a.pt"], check=True, capture_output=True)
    assert ckptconv.check("converted/a.pt").ready


def test_a_search_takes_archives_of_models_and_passes_over_mere_configs():
    weights = save({"w": torch.ones(2).double()}, "w.pt").read_bytes()
    write_model("zoo", {"settings/config.json": {}})
    write_zip("zoo/agent.zip", {"policy.pth": weights, "data": b"{}"}, "")
    write_zip("zoo/photos.zip", {"cat.jpg": b"", "index.bin": b""}, "")
    assert called("convert", "zoo", "--out-dir", "out")[0] == 0
    assert outputs("out") == ["agent.zip"]
