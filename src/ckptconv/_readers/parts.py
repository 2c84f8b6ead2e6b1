"""Reads one of a model's files as a part."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._checkpoint.dialect import Context
from .._checkpoint.model import Part, WeightsName
from .._errors import ReadError
from .._streaming.blobs import Blob
from .._tables import formats, libraries, limits

_SUFFIXES = (*formats.SUFFIXES, *libraries.MEMBER_SUFFIXES)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which of the model's files an error is about."""
    try:
        yield
    except ReadError as error:
        raise ReadError(error.code, f"{name}: {error.message}") from None


def read_part(blob: Blob, name: str, context: Context, weights: WeightsName | None = None) -> Part:
    """Each has the limits to itself, and a whole model may have several times those."""
    budget = limits.Budget()
    with naming(name):
        checkpoint = context._replace(budget=budget).open_nested(blob)
    share = limits.MODEL_BUDGETS
    context.budget.spend(steps=budget.steps // share, objects=budget.objects // share)
    return Part(checkpoint, None, name, weights, name.removeprefix("./"), blob, budget)


def is_named_as_checkpoint(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not libraries.is_vocabulary(name)


def part_or_none(blob: Blob, name: str, context: Context) -> Part | None:
    """For a file that only its name or its first bytes suggest is a checkpoint."""
    try:
        return read_part(blob, name, context)
    except ReadError as error:
        is_vague = name.lower().endswith(libraries.VAGUE_SUFFIXES) or not is_named_as_checkpoint(
            name
        )
        if error.code == "not-a-checkpoint" and is_vague and "Git LFS" not in error.message:
            return None
        raise
