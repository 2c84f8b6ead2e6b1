"""The zip archives of `torch.save` and `torch.jit.save`."""

from __future__ import annotations

import io
from collections.abc import Sequence

from .._checkpoint.checkpoint import Checkpoint
from .._streaming.engine import write_sections
from .._streaming.sections import Data, Stream, size_of
from .._tables import limits
from .._tables.formats import TORCHSCRIPT, ZIP
from .storages import plan_storages
from .tensor_pickler import TensorPickler
from .writer import Contents, Loading, OutputFile, Writer
from .zip_layout import plan_zip


def _plan(contents: Contents) -> list[OutputFile]:
    plan_storages(contents.tensors, contents.reshaped)
    return [plan_archive(contents.checkpoint, contents.options.clamps)]


def plan_archive(checkpoint: Checkpoint, clamp: bool) -> OutputFile:
    """Its tensors' storages must have been planned."""
    kind = TORCHSCRIPT if checkpoint.format.has_code else ZIP
    file = OutputFile(format=kind, weights_only=not kind.needs_trust)
    members: list[tuple[str, Sequence[Data]]] = []
    for name, pickle in checkpoint.pickles.items():
        pickler = TensorPickler(file, name, lambda inner: embed(inner, file, clamp), nested=False)
        members.append((f"{name}.pkl", pickler.write(pickle)))
        members += [(f"{name}/{key}", each.streams) for key, each in enumerate(pickler.storages)]
    members += [(name, [Stream(blob)]) for name, blob in checkpoint.members.items()]
    members.append(("byteorder", [b"little"]))
    if not kind.has_code:  # there, the version says what the operators mean
        members.append(("version", [b"3\n"]))
    file.sections = plan_zip(members)
    return file


def embed(checkpoint: Checkpoint, outer: OutputFile, clamp: bool) -> bytes:
    """A checkpoint that a pickle holds as bytes is written at once, in memory."""
    file, buffer = plan_archive(checkpoint, clamp), io.BytesIO()
    held = sum(len(data) for data, _ in outer.embedded)
    if held + size_of(file.sections) > limits.EMBEDDED_BYTES:
        most = limits.EMBEDDED_BYTES // limits.MIB
        raise limits.exceeded(f"the archives inside its pickle come to more than {most} MiB")
    write_sections(file.sections, buffer, clamp)
    outer.embedded.append((buffer.getvalue(), file))
    return outer.embedded[-1][0]


def _map_location(loading: Loading) -> str:
    return f', map_location="{loading.device}"' if loading.device and loading.ready else ""


def _load_line(loading: Loading) -> str:
    trust = "" if loading.weights_only else ", weights_only=False"
    return f"torch.load({loading.path}{_map_location(loading)}{trust})"


def _script_load_line(loading: Loading) -> str:
    return f"torch.jit.load({loading.path}{_map_location(loading)})"


WRITER = Writer(ZIP, _plan, _load_line, flag="pt")
SCRIPT_WRITER = Writer(TORCHSCRIPT, _plan, _script_load_line, flag="pt")
