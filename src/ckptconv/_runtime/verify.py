"""--verify: torch reads the output, and compares each tensor with its own cast of the source."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import torch

from .._checkpoint.tensors import Tensor
from .._errors import CheckpointError, WriteError
from .._options import Options
from .._streaming.expanded import Expanded
from .._streaming.tiles import boxes, footprint, read_box
from .._tables.dtypes import PACKED, DType
from .._tables.formats import PICKLE, SAFETENSORS, TORCHSCRIPT, ZIP, Format
from .._writers.writer import OutputFile
from .expand import ExpandedByTorch
from .inert import LazyTensor, TensorLister

_File: TypeAlias = Path | io.BytesIO
_Pairs: TypeAlias = Iterator[tuple[Tensor, LazyTensor]]  # the source's tensor, and torch's

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STORED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def _failure(what: str) -> WriteError:
    return WriteError(
        "verify-failed",
        f"Verification failed: {what}. The output was not kept. Check the disk and try again; if "
        "it fails the same way, please report it as a fault in ckptconv.",
    )


def verify(path: Path, planned: OutputFile, options: Options, ready: bool) -> list[str]:
    """Returns the tensors that this Mac's GPU had no room to try."""
    on_mps = ready and options.target == "mps" and torch.backends.mps.is_available()
    untried = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates the storages that it loads through
        try:
            for source, built in _pairs(path, planned):
                if source.dtype not in PACKED:
                    distinct = _compare(source, built(), options.clamps)
                    if on_mps and not _fits_mps(source, distinct):
                        untried.append(source.path)
        except CheckpointError:
            raise
        except Exception as error:  # torch raises many types, and each is the verdict
            raise WriteError(
                "verify-failed",
                f"Verification failed: torch {torch.__version__} cannot read it ({error}). The "
                "output was not kept. Update torch and try again. If no torch loads the source "
                "either, the fault is in the source; otherwise please report it.",
            ) from error
    return untried


def _pairs(file: _File, planned: OutputFile) -> _Pairs:
    yield from _READ_BACK[planned.format](file, planned)
    for blob, inner in planned.embedded:
        yield from _pairs(io.BytesIO(blob.read(0, blob.size)), inner)


def _stream(file: _File) -> IO[bytes]:
    return file.open("rb") if isinstance(file, Path) else file


def _from_safetensors(file: _File, planned: OutputFile) -> _Pairs:
    from safetensors import safe_open

    with safe_open(str(file), "pt") as reader:
        tensors: list[LazyTensor] = [functools.partial(reader.get_tensor, k) for k in planned.keys]
        yield from _zip(planned, "data", tensors)


def _from_pickle(file: _File, planned: OutputFile) -> _Pairs:
    with _stream(file) as stream:
        lister = TensorLister(stream)
        lister.load()
    return _zip(planned, "data", lister.tensors)


def _from_archive(file: _File, planned: OutputFile) -> _Pairs:
    with _stream(file) as stream:
        archive = torch._C.PyTorchFileReader(stream)
        for name in planned.tensors:
            record = functools.lru_cache(1)(functools.partial(_record, archive, name))
            lister = TensorLister(io.BytesIO(archive.get_record(f"{name}.pkl")), record)
            lister.load()
            yield from _zip(planned, name, lister.tensors)


_READ_BACK: dict[Format | None, Callable[[_File, OutputFile], _Pairs]] = {
    SAFETENSORS: _from_safetensors,
    PICKLE: _from_pickle,
    ZIP: _from_archive,
    TORCHSCRIPT: _from_archive,
}


def _record(archive: Any, folder: str, key: str, size: int) -> Any:
    data = archive.get_storage_from_record(f"{folder}/{key}", size, torch.uint8)
    return data.storage().untyped()


def _zip(planned: OutputFile, name: str, built: list[LazyTensor]) -> _Pairs:
    if len(built) != len(planned.tensors[name]):
        raise _failure(f"torch finds {len(built)} tensors, not {len(planned.tensors[name])}")
    return zip(planned.tensors[name], built, strict=True)


def _torch_dtype(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, _STORED.get(dtype.name, dtype.name))
    return result


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def _cast(values: torch.Tensor, source: Tensor, clamp: bool) -> torch.Tensor:
    if source.dtype is source.target:
        return _numbers(values)
    through = torch.complex64 if values.is_complex() else torch.float32
    result = _numbers(values.to(through).to(_torch_dtype(source.target)))
    if clamp and source.dtype.size >= source.target.size:
        largest = torch.finfo(result.dtype).max
        wide = result.float()  # old versions of torch cannot clamp float16
        wide = torch.where(_numbers(values).isfinite(), wide.clamp(-largest, largest), wide)
        result = wide.to(result.dtype)
    return result


def _compare(source: Tensor, actual: torch.Tensor, clamp: bool) -> torch.Tensor:
    """Returns `actual` without the repeats that expand() makes."""
    what = f"the tensor {source.path}"
    if tuple(actual.shape) != source.shape or actual.dtype != _torch_dtype(source.target):
        raise _failure(f"{what} is {actual.dtype} {list(actual.shape)}")
    steps = zip(source.shape, source.stride, actual.stride(), strict=True)
    distinct = [size if ours or theirs else min(size, 1) for size, ours, theirs in steps]
    view = source.view
    if isinstance(view.blob.source, Expanded):
        view = view._replace(blob=ExpandedByTorch(view.blob.source.recipe).blob())
    for box in boxes(distinct, max(footprint(view), 16), source.stride):
        raw = torch.frombuffer(read_box(view, box), dtype=torch.uint8)
        expected = _cast(raw.view(_torch_dtype(source.dtype)), source, clamp)
        found = _numbers(actual[tuple(slice(at, at + n) for at, n in box)])
        bits = _BITS[found.element_size()]
        same = found.clone(memory_format=torch.contiguous_format).view(bits) == expected.view(bits)
        if source.target.kind in ("float", "complex") and not bool(same.all()):
            same |= found.float().isnan() & expected.float().isnan()
        if not bool(same.all()):
            raise _failure(f"{what} differs from torch's own cast of the source")
    return actual[tuple(map(slice, distinct))]


def _refusal(tensor: torch.Tensor) -> str | None:
    try:
        tensor.to("mps")
    except (TypeError, RuntimeError) as error:
        return str(error)
    return None


def _fits_mps(source: Tensor, tensor: torch.Tensor) -> bool:
    """A GPU that is full, or that takes nothing as in a virtual Mac, says nothing of the file."""
    if (refusal := _refusal(tensor)) is None:
        return True
    is_full = "out of memory" in refusal or "buffer size" in refusal
    if is_full or _refusal(torch.ones(1)):
        return False
    raise WriteError(
        "verify-failed",
        f"This Mac refuses the tensor {source.path} on MPS ({refusal}). The output was not kept. "
        "Convert with --dtype float32, or update macOS and then torch.",
    )
