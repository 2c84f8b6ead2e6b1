"""The examples in docs/architecture.md work when they are added as that page says."""

import os
import re
import shutil
import struct
from pathlib import Path

import torch
from support import ROOT, load, run, save


def replace_in(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def test_the_reader_and_the_pass_can_be_added():
    page = (ROOT / "docs/architecture.md").read_text()
    reader, one_pass = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    package = Path(shutil.copytree(ROOT / "src/ckptconv", "src/ckptconv"))
    (package / "_readers/vector.py").write_text(reader)
    (package / "_passes/dtypes/biases.py").write_text(one_pass)
    table = "READERS: tuple[Reader, ...] = ("
    added = f"from . import vector\n{table}vector.READER,"
    replace_in(package / "_readers/__init__.py", table, added)
    stages, last = package / "_passes/__init__.py", "    cast.record_casts,"
    replace_in(stages, "from .dtypes import ", "from .dtypes import biases, ")
    replace_in(stages, last, f"    biases.widen_biases,\n{last}")

    Path("a.vec").write_bytes(b"VEC1" + struct.pack("<2d", 1, 2))
    save({"weight": torch.ones(2), "bias": torch.ones(2)}, "b.pt")
    flags = "--dtype", "bfloat16", "--out-dir", "out"
    done = run("convert", "a.vec", "b.pt", *flags, env=os.environ | {"PYTHONPATH": "src"})
    assert done.returncode == 0, done.stderr
    assert load("out/a.pt")["values"].tolist() == [1, 2]
    assert [t.dtype for t in load("out/b.pt").values()] == [torch.bfloat16, torch.float32]
