"""Notebooks that need IPython, and ckptconv inside IPython."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support import run


def notebook(*sources):
    empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [empty | {"source": source} for source in sources]
    whole = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    Path("own.ipynb").write_text(json.dumps(whole))
    return "own.ipynb"


def in_ipython(*cells):
    code = "from IPython import InteractiveShell\nshell = InteractiveShell.instance()\n"
    code += f"for cell in {cells!r}: shell.run_cell(cell, store_history=True).raise_error()"
    env = os.environ | {"IPYTHONDIR": os.getcwd()}
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)


def test_ipythons_own_syntax_is_run_and_places_keep_their_lines():
    path = notebook(
        "import torch\nword = !echo hello\n%env SIZE=2",
        "\n!true\nx = torch.ones(2).cuda()",
        "%%time\ny = x.double()\nprint(word[0], y.device)",
    )
    done = run("run", "--report", "r.json", path, env=os.environ | {"IPYTHONDIR": os.getcwd()})
    assert done.returncode == 0 and "hello cuda:0" in done.stdout, done.stderr
    first = json.loads(Path("r.json").read_text())["repairs"][0]
    assert (first["cell"], first["line"]) == (2, 3)


def test_an_error_inside_a_magic_ends_the_run():
    path = notebook("%%capture\n1 / 0", "print('went on')")
    done = run("run", path, env=os.environ | {"IPYTHONDIR": os.getcwd()})
    assert (done.returncode, done.stdout) == (1, "") and "ZeroDivisionError" in done.stderr
    assert "fault in ckptconv" not in done.stderr


def test_one_line_repairs_the_later_cells():
    printed = in_ipython(
        "import ckptconv; made = ckptconv.repair('cpu')",
        "import torch\nx = torch.ones(1).cuda()",
        "%%time\nprint(torch.cuda.is_available(), x.device, made.repairs[0].line)",
    )
    assert printed.startswith("True cuda:0 2\n")


def test_a_block_of_a_cell_is_rehearsed():
    printed = in_ipython(
        "import ckptconv, torch",
        "with ckptconv.rehearse() as result:\n    torch.ones(1).to('mps').numpy()",
        "print([(each.code, each.line) for each in result.findings])",
    )
    assert printed.splitlines()[-1] == "[('numpy', 2)]"
