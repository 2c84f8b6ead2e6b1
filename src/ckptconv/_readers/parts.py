"""Reads one of a model's files as a part."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from .._checkpoint.dialect import Context
from .._checkpoint.model import Model, Part, WeightsName
from .._errors import ReadError
from .._streaming.blobs import Blob
from .._tables import formats, libraries, limits

_SUFFIXES = (*formats.SUFFIXES, *libraries.MEMBER_SUFFIXES)
# How torch.save begins, since 1.6 and before it.
_TORCH = rb"PK\x03\x04.{26}[^/]+/data\.pkl|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46"
_SAFETENSORS = rb'.{4}\0\0\0\0\{"'
_POINTER = b"version https://git-lfs"
ONLY_A_LINK = "This is a link that leads out of the model, or to nothing. `cp -RL` follows links."
ONLY_A_POINTER = "This is only a Git LFS pointer. `git lfs pull` fetches the file."
UNREADABLE = ("not-a-checkpoint", "damaged", "truncated", "unsupported")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which of the model's files an error is about."""
    try:
        yield
    except ReadError as error:
        raise ReadError(error.code, f"{name}: {error.message}") from None


def read_part(blob: Blob, name: str, context: Context, weights: WeightsName | None = None) -> Part:
    """Each part has the limits to itself, and a whole model may have several times those."""
    budget = limits.Budget()
    with naming(name):
        checkpoint = context._replace(budget=budget).open_nested(blob)
    share = limits.MODEL_BUDGETS
    context.budget.spend(steps=budget.steps // share, objects=budget.objects // share)
    return Part(checkpoint, None, name, weights, name.removeprefix("./"), blob, budget)


def is_named_as_checkpoint(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not libraries.is_vocabulary(name)


def is_bare_name(name: str) -> bool:
    """Whether a name from an index can only be that of a file in the index's own folder."""
    return name.isprintable() and bool(name.strip(".")) and set(name).isdisjoint("/\\:")


def is_packed(name: str) -> bool:
    """Whether a file is named as an archive, or as a compressed checkpoint."""
    inner = name.lower().removesuffix(".gz")
    is_gzipped_checkpoint = inner != name.lower() and inner.endswith(_SUFFIXES)
    return is_gzipped_checkpoint or bool(libraries.archive_suffix(name))


def is_pointer(blob: Blob) -> bool:
    """Whether a file is what Git LFS leaves in the place of a file that was not fetched."""
    return blob.size < 1024 and not blob.is_far and blob.read(0, 64).startswith(_POINTER)


def starts_as_checkpoint(blob: Blob) -> bool:
    return re.match(_TORCH + b"|" + _SAFETENSORS, blob.read(0, 512), re.DOTALL) is not None


def add_file(model: Model, name: str, blob: Blob, context: Context) -> None:
    """Add a checkpoint as a part, and any other file as one to copy."""
    is_likely = is_named_as_checkpoint(name) or (not blob.is_far and starts_as_checkpoint(blob))
    part = _part_or_none(blob, name, context) if is_likely else None
    if part is not None and not {"zip", "tar", "gzip"} & set(part.checkpoint.wrapping):
        model.parts.append(part)
        return
    model.files[name] = blob
    if part is not None or is_packed(name):
        model.packed.append(name)


def _part_or_none(blob: Blob, name: str, context: Context) -> Part | None:
    """Any program's data may be called .bin or .pkl, so there only torch's own is insisted on."""
    try:
        return read_part(blob, name, context)
    except ReadError as error:
        is_vague = name.lower().endswith(libraries.VAGUE_SUFFIXES)
        is_sure = is_named_as_checkpoint(name) and not is_vague
        if is_sure or is_pointer(blob) or error.code not in UNREADABLE:
            raise
        head = blob.read(0, 4096)
        if error.code != "not-a-checkpoint" and re.search(_TORCH + b"|torch", head, re.DOTALL):
            raise
        return None
