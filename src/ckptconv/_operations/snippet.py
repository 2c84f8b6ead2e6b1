"""Gathers what the line that loads an output depends on."""

from __future__ import annotations

from pathlib import Path

from .._checkpoint.choice import is_whole_module
from .._checkpoint.structure import entries, tensor_in
from .._passes.conversion import Conversion
from .._readers.json_file import object_or_empty
from .._report import Report, Snippet
from .._tables.formats import PICKLE, SAFETENSORS
from .._tables.libraries import CONFIG, MODULES, PIPELINE
from .._writers.whole import part_name
from .._writers.writer import Loading, by_ckptconv, quoted
from .steps import Work

_AS_BEFORE = Snippet(remark="Open it as you would the source: its files have the same names.")


def snippet_for(work: Work, report: Report, path: Path) -> Snippet:
    main, model = work.parts[0], work.model
    device = main.target.name if main.target.is_accelerator and report.ready else None
    if model.is_whole:
        if (snippet := _from_library(work, path, device)) is not None:
            return _assigned("model", snippet, work)
        if model.packing is not None or main.part.label:
            return _for_own_code(work, path, device)
        if not main.writer.format.is_folder:
            path /= part_name(main.part, main.writer)
    codes = {finding.code for finding in main.findings}
    if device and _torch_cannot_move_it(main, codes):
        return _assigned(_name_for(main), by_ckptconv(str(path), device), work)
    loading = Loading(
        path=str(path),
        device=None if "rng-state" in codes else device,
        ready=report.ready,
        weights_only=report.weights_only,
        from_python_2=main.inventory.has_undecoded_strings,
        names=[file.name for file in work.output if file.format is not None],
    )
    return _assigned(_name_for(main), main.writer.snippet(loading), work)


def _for_own_code(work: Work, path: Path, device: str | None) -> Snippet:
    """Only the model's code knows how it opens these files, and it will not move a CPU."""
    stuck = (each for each in work.parts if any(f.code == "remembered-cpu" for f in each.findings))
    if device is None or (each := next(stuck, None)) is None:
        return _AS_BEFORE
    if work.model.packing is not None and len(work.parts) > 1:
        return Snippet(remark=f"Unpack it, and open {each.part.name} with ckptconv.load.")
    file = path if work.model.packing else path / each.part.name
    return _assigned(_name_for(each), by_ckptconv(str(file), device), work)


def _torch_cannot_move_it(main: Conversion, codes: set[str]) -> bool:
    """map_location moves each tensor that torch.load itself reads, and nothing else."""
    inventory = main.inventory
    if "remembered-cpu" in codes or ("rng-state" in codes and inventory.has_objects):
        return True
    return bool(inventory.tensors) and (main.writer.format is PICKLE or bool(inventory.archives))


def _name_for(main: Conversion) -> str:
    root = main.checkpoint.root
    if is_whole_module(root):
        return "model"
    items = entries(root)
    is_flat = items and all(tensor_in(value) is not None for value in items[1::2])
    return "weights" if is_flat else "checkpoint"


def _assigned(name: str, snippet: Snippet, work: Work) -> Snippet:
    """Assign the call to `name`, and import the packages that register its operators with torch."""
    imports, call = snippet.lines
    imports = ", ".join([imports, *work.operators_from])
    return snippet._replace(lines=(imports, f"{name} = {call}"))


def _from_library(work: Work, path: Path, device: str | None) -> Snippet | None:
    from .._writers.libraries import ARCHIVE_LIBRARIES, LIBRARIES, Whole

    files = work.model.files
    sets = [part.weights for part in work.model.parts if part.weights]
    has_top_weights = any(not weights.folder for weights in sets)
    is_loadable = has_top_weights or PIPELINE in files or MODULES in files
    if not (sets and is_loadable) and work.model.packing is None:
        return None
    plain = {weights.folder for weights in sets if not weights.variant}
    whole = Whole(
        quoted(str(path)),
        device,
        read=lambda name: object_or_empty(files.get(name)),
        names=files.keys(),
        variant=next((weights.variant for weights in sets if weights.folder not in plain), None),
        has_safetensors=any(file.format is SAFETENSORS for file in work.output),
        dtype=work.options.dtype,
    )
    if sets and sets[0].family == "adapter_model":  # any config.json is its base model's
        files = {name: blob for name, blob in files.items() if name != CONFIG}
    table = LIBRARIES if work.model.packing is None else ARCHIVE_LIBRARIES
    return next(filter(None, (make(whole) for name, make in table.items() if name in files)), None)
