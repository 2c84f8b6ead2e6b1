"""From a source to a planned output. No tensor data is read."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _limits as limits
from ._checkpoint.imports import SAFE, beyond_safe
from ._checkpoint.model import Checkpoint
from ._checkpoint.structure import entries, values_of
from ._checkpoint.tensors import Tensor
from ._errors import bad_option
from ._formats import detect
from ._formats.embedded import open_embedded
from ._formats.records import plan_records
from ._formats.shard_writer import plan_folder, plan_safetensors
from ._formats.torch_writer import Planned, plan_archive, plan_pickle
from ._options import Options
from ._passes.config import update_config
from ._passes.plan import Plan
from ._passes.run import run_passes
from ._report import Report
from ._streaming.files import Files, reading
from ._streaming.parts import size_of

_SEVERITIES = {"blocker": 0, "warning": 1, "note": 2}


@contextmanager
def collector_paused() -> Iterator[None]:
    """A large graph is millions of new objects and no garbage: collecting would double the time.

    As a decorator it outlasts the function's locals, so the graph is gone before any collection.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def opened(source: Path, options: Options) -> Iterator[tuple[Plan, Files]]:
    with collector_paused(), reading() as files:
        checkpoint, context = detect.open_path(source, files)
        index = open_embedded(checkpoint, context)
        for tensor, paths in index.tensors.items():
            if type(tensor) is Tensor:
                tensor.path, checksum = paths[0], tensor.storage.blob.checksum
                if checksum is not None and checksum.size == tensor.storage.size:
                    checksum.tensor = checksum.tensor or paths[0]
        yield Plan(checkpoint, options, context.budget, index), files


@dataclass
class Output:
    format: str  # zip, torchscript, pickle, safetensors or sharded
    files: dict[str, Planned]  # a lone file's name is ""

    @property
    def size(self) -> int:
        return sum(size_of(planned.parts) for planned in self.files.values())


def plan_output(plan: Plan, files: Files, kind: str | None, is_folder: bool = False) -> Output:
    """Run the passes and lay out the result. `kind` is as in Destination."""
    checkpoint, options = plan.checkpoint, plan.options
    safetensors, clamp = kind == "safetensors", options.on_overflow == "clamp"
    flat = safetensors or options.state_dict
    run_passes(plan, flat, safetensors)
    if flat and not is_folder:
        checkpoint = Checkpoint("zip", checkpoint.pickles, metadata=checkpoint.metadata)
    if not safetensors:
        plan_records(plan.index.tensors, plan.reshaped)

    if is_folder:
        if entries(checkpoint.root) is not checkpoint.root:
            raise bad_option("That selection is not a set of weights. Give -o a file's name.")
        update_config(plan)
        output = Output(
            "sharded", plan_folder(checkpoint, kind or "pt", options.max_shard_size, clamp)
        )
    elif safetensors:
        planned = plan_safetensors(values_of(checkpoint.root), checkpoint.metadata)
        output = Output("safetensors", {"": planned})
    elif checkpoint.format == "pickle" and kind is None:
        output = Output("pickle", {"": plan_pickle(checkpoint, clamp)})
    else:
        name = "torchscript" if checkpoint.format == "torchscript" else "zip"
        output = Output(name, {"": plan_archive(checkpoint, clamp)})
    limits.check_growth("through shared or repeated data, the output", output.size, files.size)
    return output


def loads_weights_only(checkpoint: Checkpoint) -> bool:
    """Whether `torch.load` takes the source by default."""
    if checkpoint.format in ("pickle", "torchscript"):
        return False
    return checkpoint.pickles["data"].basic and checkpoint.names <= SAFE


def make_report(plan: Plan, source: Path, output: Output | None, **fields: Any) -> Report:
    findings = sorted(plan.findings, key=lambda finding: _SEVERITIES[finding.severity])
    if output is not None:
        planned = output.files.values()
        fields["imports"] = beyond_safe({name for file in planned for name in file.names})
        fields["weights_only"] = all(file.weights_only for file in planned)
        fields["output_format"] = output.format
    return Report(
        source=str(source),
        target=plan.target.name,
        ready=not plan.blocked and (output is not None or not plan.changes),
        convertible=not plan.blocked,
        source_format=plan.checkpoint.format,
        tensors=len(plan.index.tensors),
        selected=plan.selected,
        changes=plan.changes,
        findings=findings,
        omitted=plan.omitted,
        **fields,
    )
