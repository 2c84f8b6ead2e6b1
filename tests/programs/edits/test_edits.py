"""The edits that `fix` chooses. Each rehearsal is played in this process, which is quicker."""

import contextlib
import linecache
import os
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from patches import PATCHES

from ckptconv._programs import fixing
from ckptconv._programs.drafts import digest, draft_of
from ckptconv._programs.edits.program import Program
from ckptconv._programs.edits.revise import revised
from ckptconv._programs.edits.source import Source
from ckptconv._programs.findings import clues, failures, journal, probes
from ckptconv._programs.findings.places import Place
from ckptconv._programs.launch import Command, Outcome
from ckptconv._programs.session import Session, conclude

IMPORTS = """import argparse, os, numpy as np, torch; from support import save
from torch import nn; from torch.cuda import is_available as has_gpu, synchronize as wait
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA is not available|__array__)")
START = "torch.manual_seed(0)\n"


def execute(text, path="main.py"):
    """The numbers that it shows."""
    shown = []

    def show(*values):
        shown.extend(value.tolist() if hasattr(value, "tolist") else value for value in values)

    exec(compile(text, path, "exec"), {"__name__": "__main__", "show": show, "print": show})
    return shown


@contextlib.contextmanager
def in_place_of(path, text):
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    probes._guards.cache_clear()
    probes._guards_around.cache_clear()
    try:
        yield
    finally:
        del linecache.cache[path]


def launch_here(command, rehearses, choice, drafts, seconds):
    path, draft = os.path.realpath(command.name), draft_of(command.name, drafts)
    text = (draft if draft.exists() else Path(path)).read_text()
    Path("journal").write_bytes(b"")
    book, failure = journal.Journal("journal"), None
    book.add_file(path, digest(Path(path).read_bytes()))
    with in_place_of(path, text), contextlib.ExitStack() as stack:
        session = Session(book, gathers_clues=True)
        session.enter(stack, rehearses=True, repair_for=None)
        try:
            execute(text, path)
        except (Exception, SystemExit) as error:
            failure = failures.describe(error, error.__traceback__)
    conclude(session.result, session.faults.facts, Place(path, 1), succeeded=not failure)
    records = journal.read(Path("journal").read_bytes().splitlines())
    return Outcome(session.result, int(bool(failure)), failure, records, set())


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(fixing, "launch", launch_here)
    monkeypatch.setattr(sys, "argv", ["main.py"])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("ckptconv._programs.findings.choices._own_files", own_files)


def own_files():
    return [os.path.realpath("main.py")]


def fixed(text):
    Path("main.py").write_text(text)
    result = fixing.Fixer(Command("main.py", [], False), lambda _: None).fix()
    return result, result.changes[0].after.decode() if result.changes else text


def side(patch, without):
    lines = textwrap.dedent(patch).strip("\n").splitlines()
    width = 2 if any(line.startswith("- ") for line in lines) else 0
    return "".join(line[width:] + "\n" for line in lines if not line.startswith(without))


@pytest.mark.parametrize("name", PATCHES)
def test_the_patch(name):
    before, after = side(PATCHES[name], "+ "), side(PATCHES[name], "- ")
    result, text = fixed(IMPORTS + START + before)
    assert text.partition(START)[2] == after
    findings = result.trial.outcome.result.findings
    left = sorted(each.source for each in findings if each.severity == "blocker")
    assert left == sorted(line.strip() for line in after.splitlines() if line.endswith("# left"))
    assert result.code == bool(left)
    assert fixed(text)[1] == text
    if not left and not torch.backends.mps.is_available():
        assert execute(text), "it runs on the CPU, without ckptconv"


def by_spelling(content):
    source = Source.decode("main.py", content)
    return revised(Program.of({"main.py": source}), []).files["main.py"].content


DEVICE = b'"cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"'  # noqa: E501


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            b"#!/usr/bin/env python\n# coding: latin-1\ny = '\xe9', x.cuda()",
            b"#!/usr/bin/env python\n# coding: latin-1\nimport torch\n\nDEVICE = %s\n\n"
            b"y = '\xe9', x.to(DEVICE)" % DEVICE.replace(b'"', b"'"),
        ),
        (
            b'\xef\xbb\xbf"""Doc."""\r\nimport torch as th\r\n\x0c\r\n"\xc3\xa9"; x.cuda( )\r\n',
            b'\xef\xbb\xbf"""Doc."""\r\nimport torch as th\r\n\r\nDEVICE = %s\r\n\x0c\r\n'
            b'"\xc3\xa9"; x.to(DEVICE )\r\n' % DEVICE.replace(b"torch", b"th"),
        ),
        (
            b"import torch; DEVICE = 1; x.cuda()\n",
            b"import torch\n\nBEST_DEVICE = %s\n\nimport torch; DEVICE = 1; x.to(BEST_DEVICE)\n"
            % DEVICE,
        ),
        (b'DEVICE = "cuda"\n', b"import torch\nDEVICE = %s\n" % DEVICE),
        (
            b"import torch\nif a:\n\ttorch.cuda.set_device(0)  # the first\n",
            b"import torch\nif a:\n\tif torch.cuda.is_available():\n"
            b"\t\ttorch.cuda.set_device(0)  # the first\n",
        ),
    ],
)
def test_every_other_byte_stays(before, after):
    assert by_spelling(before) == after
    assert by_spelling(after) == after


def test_an_edit_that_breaks_its_line_is_withdrawn():
    own = "class Batch:\n    cuda = lambda self: 1\nshow(Batch().cuda())\n"
    result, text = fixed(f"{IMPORTS}{own}show(torch.ones(1).cuda())\n")
    assert result.code == 0 and text.endswith(f"{own}show(torch.ones(1).to(DEVICE))\n")


def test_edits_that_break_another_line_are_not_offered():
    text = f"{IMPORTS}device = 'cuda'\nshow(torch.ones(1).to(device), {{'cuda': 1}}[device])\n"
    result, after = fixed(text)
    assert (result.code, after) == (1, text) and result.withdrawn.stop.line == 4


def test_a_program_that_cannot_run_twice_still_gets_its_patch():
    result, text = fixed(f"{IMPORTS}import os\nos.mkdir('out')\ntorch.ones(1).cuda()\n")
    assert result.code == 1 and result.runs_only_once and text.endswith(".to(DEVICE)\n")


@pytest.mark.parametrize(
    ("line", "found"),
    [("f(x.sum()).numpy()", "f(x.sum()).numpy()"), ("x.numpy() + y.numpy()", None)],
)
def test_without_columns_only_a_line_that_leaves_no_doubt_gives_a_clue(line, found):
    """As on Python 3.10."""
    frame = SimpleNamespace(f_code=SimpleNamespace(co_filename="old.py"), f_lineno=1)
    with in_place_of("old.py", line):
        node = clues.running_node(frame, clues.Seen.NUMPY)
    assert (node and line[node.col_offset : node.end_col_offset]) == found
