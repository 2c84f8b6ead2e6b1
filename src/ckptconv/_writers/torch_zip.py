"""The zip archives of `torch.save` and `torch.jit.save`."""

from __future__ import annotations

from .._report import Snippet
from .._tables.formats import TORCHSCRIPT, ZIP
from .._tables.releases import JIT_LOAD
from .pickled import plan_archive
from .storages import plan_storages
from .writer import Contents, Loading, OutputFile, Writer, call, quoted

_IN_A_LIBRARY = (
    "If a library calls torch.load for you, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 lets it through, "
    "and lets every other file run code too."
)


def _plan(contents: Contents) -> list[OutputFile]:
    plan_storages(contents.tensors, contents.reshaped)
    return [plan_archive(contents.checkpoint, contents)]


def load_call(file: str, loading: Loading) -> str:
    return call(
        "torch.load",
        file,
        map_location=loading.device,
        weights_only=None if loading.weights_only else False,
        encoding="latin1" if loading.from_python_2 else None,
    )


def _snippet(loading: Loading) -> Snippet:
    lines = "import torch", load_call(quoted(loading.path), loading)
    return Snippet(lines, "" if loading.weights_only else _IN_A_LIBRARY)


def _script_snippet(loading: Loading) -> Snippet:
    path, device = quoted(loading.path), loading.device
    if JIT_LOAD.include_installed:
        return Snippet(("import torch", call("torch.jit.load", path, map_location=device)))
    remark = "This torch has no torch.jit.load."
    if not loading.ready:  # ckptconv.load would meet the same blockers
        return Snippet(("import torch", call("torch.jit._serialization.load", path)), remark)
    line = call("ckptconv.load", path, quoted(device or "cpu"), weights_only=False)
    return Snippet(("import ckptconv", line), remark)


WRITER = Writer(ZIP, _plan, _snippet, flag="pt")
SCRIPT_WRITER = Writer(TORCHSCRIPT, _plan, _script_snippet, flag="pt")
