"""The zip archives of `torch.save` and `torch.jit.save`."""

from __future__ import annotations

from .._report import Snippet
from .._tables.formats import TORCHSCRIPT, ZIP
from .._tables.releases import JIT_LOAD
from .pickled import plan_archive
from .storages import plan_storages
from .writer import Contents, Loading, OutputFile, Writer, by_ckptconv, call, quoted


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
    return Snippet(("import torch", load_call(quoted(loading.path), loading)))


def _script_snippet(loading: Loading) -> Snippet:
    path, device = quoted(loading.path), loading.device
    if JIT_LOAD.include_installed:
        return Snippet(("import torch", call("torch.jit.load", path, map_location=device)))
    if not loading.ready:  # ckptconv.load would meet the same blockers
        return Snippet(("import torch", call("torch.jit._serialization.load", path)))
    return by_ckptconv(loading.path, device or "cpu")


WRITER = Writer(ZIP, _plan, _snippet, flag="pt")
SCRIPT_WRITER = Writer(TORCHSCRIPT, _plan, _script_snippet, flag="pt")
