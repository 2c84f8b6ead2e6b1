"""The command as people run it: text, JSON, streams and exit codes."""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import ROOT, SAMPLES, called, files_in, result_of, run, save

import ckptconv


def on_a_terminal(*arguments, columns=100, program=("-m", "ckptconv")):
    ours, theirs = pty.openpty()
    command = [sys.executable, *program, *arguments]
    env = {
        **os.environ,
        "TERM": "xterm",
        "NO_COLOR": "",
        "COLUMNS": str(columns),
        "TQDM_NROWS": "24",
    }
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env | {"TQDM_NCOLS": "79"}):
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    return screen.decode()


def test_the_readme_shows_a_real_run():
    shutil.copy(SAMPLES / "legacy.pth", ".")
    readme = (ROOT / "README.md").read_text()
    shown = readme.partition("$ ckptconv convert legacy.pth\n")[2].split("```")[0]
    result = run("convert", "legacy.pth")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split() == shown.split()


def test_colour_and_progress_appear_only_on_a_terminal():
    save({"w": torch.ones(3, dtype=torch.float64)}, "in.pt")
    screen = on_a_terminal("convert", "in.pt")
    assert "\x1b[" in screen and "B/s" in screen
    piped = run("convert", "in.pt")
    assert "\x1b" not in piped.stdout and piped.stderr == ""
    assert on_a_terminal("convert", "in.pt", "--quiet") == ""


SLOW_READING = """
import time
from ckptconv._cli import main
from ckptconv._streaming import activity
activity.note = lambda text: time.sleep(1.2 if text == "Reading" else 0)
main()
"""


@pytest.mark.parametrize("command", ["convert", "check", "inspect", "diff in.pt"])
def test_a_long_silence_shows_what_is_being_done(command):
    save({"w": torch.ones(3, dtype=torch.float64)}, "in.pt")
    assert "Reading" in on_a_terminal(*command.split(), "in.pt", program=("-c", SLOW_READING))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_the_verdict_and_the_load_line_come_last(name):
    text = run("convert", SAMPLES / "legacy.pth", "-o", name, "--target", "cpu").stdout
    verdict, *code = text.splitlines()[-3:]
    assert verdict == "Ready for cpu. Load it with:" and code[-1].startswith("weights = ")
    assert result_of("\n".join(code))["0.weight"].shape == (32, 8)


def test_a_source_that_needed_nothing_is_told_so_first():
    source = save({"w": torch.ones(2)}, "in.pt")
    for command in ("convert", "check"):
        assert called(command, source)[1].startswith("Nothing in this file needed fixing.")


def test_the_risk_of_loading_takes_one_sentence():
    text = called("convert", SAMPLES / "yolo_style.pt", "-o", "out.pt")[1]
    [risk] = [line for line in text.splitlines() if "trust" in line]
    assert ". " not in risk and text.splitlines()[-4] == risk


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("openai/whisper-tiny", "hf://openai/whisper-tiny"),
        ("https://huggingface.co/openai/whisper-tiny", "hf://openai/whisper-tiny"),
        ("https://huggingface.co/a/b/tree/main", "hf://a/b"),
        ("huggingface.co/a/b/resolve/v2/vae/w.bin?download=true", "hf://a/b@v2/vae/w.bin"),
        ("runs/best.pt", None),
    ],
)
def test_a_name_from_the_hub_gets_a_hint(typed, address):
    for command in ("convert", "check", "inspect"):
        code, text = called(command, typed)
        assert code == 2 and re.findall(r"hf://\S+", text) == [address] * bool(address)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["convert", ""], "empty"),
        (["convert", "in.pt", ""], "empty"),
        (["convert", "in.pt", "-o", ""], "empty"),
        (["convert", "in.pt", "--out-dir", ""], "empty"),
        (["convert", "in.pt", "--report", ""], "empty"),
        (["check", ""], "empty"),
        (["inspect", ""], "empty"),
        (["diff", "in.pt", ""], "empty"),
        (["convert", "in.pt", "-o", "new/"], "--out-dir"),
    ],
)
def test_a_path_is_not_taken_for_another(arguments, words):
    save({"w": torch.ones(3, dtype=torch.float64)}, "in.pt")
    result = run(*arguments)
    assert (result.returncode, words in result.stderr, files_in(".")) == (2, True, ["in.pt"])


def test_exit_codes_and_json():
    save({"w": torch.ones(3, dtype=torch.float64)}, "in.pt")
    save({"w": torch.tensor(1e300, dtype=torch.float64)}, "huge.pt")
    for arguments, code, field, value in [
        (["check", "in.pt"], 1, "convertible", True),
        (["convert", "in.pt"], 0, "output", "in.mps.pt"),
        (["check", "in.mps.pt"], 0, "ready", True),
        (["convert", "huge.pt"], 1, "output", None),
        (["convert", "huge.pt", "--best-effort"], 0, "ready", False),
        (["inspect", "in.pt"], 0, "dtypes", {"float64": 1}),
        (["diff", "in.pt", "in.pt"], 0, "equal", True),
        (["diff", "in.pt", "in.mps.pt"], 1, "equal", False),
    ]:
        result = run(*arguments, "--json")
        assert (result.returncode, json.loads(result.stdout)[field]) == (code, value), arguments


@pytest.mark.parametrize("command", [["convert"], ["check"], ["inspect"], ["diff", "bad.pt"]])
def test_an_unreadable_file_gets_one_message_and_leaves_nothing(command, tmp_path):
    (tmp_path / "bad.pt").write_bytes((SAMPLES / "training.ckpt").read_bytes()[:3000])
    result = run(*command, "bad.pt")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert "bad.pt" in result.stderr and "cut short" in result.stderr
    failure = json.loads(run(*command, "bad.pt", "--json").stdout)
    assert (failure["source"], failure["error"]["code"]) == ("bad.pt", "truncated")
    assert files_in(".") == ["bad.pt"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--target", "cuda"], "mps, cpu"),
        (["--keep", "x"], "--dtype"),
        (["-o", "a.pt", "--out-dir", "b"], "not both"),
        (["--max-shard-size", "big"], "500MB"),
        (["--no-such-flag"], "No such option"),
    ],
)
def test_bad_usage(flags, said):
    result = run("convert", SAMPLES / "legacy.pth", *flags)
    assert result.returncode == 2 and said in result.stderr and "Traceback" not in result.stderr


def test_long_reports_fit_a_screen_with_the_largest_error_first():
    value = {f"t{n}": torch.full((2,), 0.1 * 2**n, dtype=torch.float64) for n in range(20)}
    lines = run("convert", save(value, "in.pt", device="cuda:0")).stdout.splitlines()
    assert len(lines) <= 24 and lines[4].split()[0] == "t19"


def test_nothing_to_fix_points_to_the_code():
    result = run("convert", save({"w": torch.ones(2)}, "in.pt"))
    assert "Nothing in this file needed fixing" in result.stdout
    assert "the code or its inputs" in result.stdout


def test_inspect_shortens_long_lists_unless_asked():
    source = save({"weights": {f"t{n}": torch.ones(2) for n in range(50)}, "epoch": 3}, "in.pt")
    short, whole = run("inspect", source).stdout, run("inspect", source, "--all").stdout
    assert "and 30 more" in short and "t49" not in short and "epoch" in short
    assert "t49" in whole


def test_version_and_completion():
    assert run("--version").stdout == f"ckptconv {ckptconv.__version__}\n"
    asked = {"_CKPTCONV_COMPLETE": "complete_bash", "COMP_WORDS": "ckptconv co", "COMP_CWORD": "1"}
    assert run(env=os.environ | asked).stdout.split() == ["convert"]


@pytest.mark.parametrize("command", ["convert a.pt", "inspect a.pt", "diff a.pt b.pt", "check ."])
def test_text_fits_a_terminal_and_stays_whole_in_a_pipe(command):
    name, tied = "block.attention." * 6 + "weight", torch.rand(32, 32, 3, 3).double()
    save({name: tied, "head": tied}, "a.pt")
    save({name: tied.float()}, "b.pt")
    save({}, "a" * 90 + ".pt")
    screen = re.sub(r"\x1b\[[\d;]*\w", "", on_a_terminal(*command.split(), columns=80))
    assert max(map(len, screen.splitlines())) <= 80
    assert name in run(*command.split()).stdout or command == "check ."


def test_sizes_sums_and_one_note_for_a_kind():
    model = torch.nn.Linear(1000, 100)
    model.small, model.smaller = torch.full([3], 1e-10), [torch.full([700], 1e-10)]
    model.weight.data.fill_(1)
    text = run("convert", save(model, "in.pt"), "--dtype", "half").stdout
    assert "(406 kB -> 204 kB)" in text and "703 values in 2 tensors became zero" in text
    assert text.count("[unregistered-tensor]") == 1 and "this list or dict" in text


def test_a_folder_run_explains_its_findings_and_passes_a_file_without_tensors():
    Path("run").mkdir()
    save({"count": torch.tensor([2**24 + 1]).double()}, "run/b.pt")
    save({"lr": 0.1}, "run/settings.bin")
    result = run("convert", "run")
    assert result.returncode == 0 and "no tensors" in result.stdout
    assert "at: run/b.pt:count" in result.stdout and "int64" in result.stdout
    assert "holds no tensors" in run("check", "run/settings.bin").stdout


def test_inspect_shows_metadata_briefly():
    metadata = {"base": "sdxl", "tags": "\x1b" + "x" * 9999}
    save_file({"w": torch.ones(1)}, "in.safetensors", metadata)
    text = run("inspect", "in.safetensors").stdout
    assert "sdxl" in text and len(text) < 999 and "\x1b" not in text
    assert ckptconv.inspect("in.safetensors").metadata == metadata


def test_help_starts_with_what_a_beginner_needs():
    common = run("convert", "--help").stdout.partition("Common options:")[2].partition("\n\n")[0]
    assert re.findall(r"^  (?:-o, )?(--\w+)", common, re.MULTILINE) == [
        *("--target", "--output", "--format", "--dtype", "--verify")
    ]
