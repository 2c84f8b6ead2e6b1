"""Where a tensor is pretended to be. Its data is always on the CPU.

The mark is on the storage, so views, `.data` and Parameters agree with each other for nothing.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from torch import Tensor

from ..findings.places import Place
from ..internals import storage_of

MPS = "mps"
UNSETTLED = "unsettled"  # made by torch's own code, on whichever device it thinks that it is on
Mark: TypeAlias = str | Place | None  # on the CPU, it is the place that made it, if that is known


def mark_of(tensor: Any) -> Mark:
    storage = storage_of(tensor)
    return UNSETTLED if storage is None else storage.__dict__.get("ckptconv_mark")


def mark(tensor: Any, where: Mark) -> None:
    if (storage := storage_of(tensor)) is not None:
        mark_storage(storage, where)


def mark_storage(storage: Any, where: Mark) -> None:
    storage.ckptconv_mark = where


def mark_of_storage(storage: Any) -> Mark:
    found: Mark = getattr(storage, "ckptconv_mark", None)
    return found


def on_mps(tensor: Any) -> bool:
    return mark_of(tensor) is MPS


def on_cpu(tensor: Tensor) -> bool:
    return type(mark_of(tensor)) is not str and not tensor.is_meta


def made_at(tensor: Tensor) -> Place | None:
    found = mark_of(tensor)
    return found if type(found) is Place else None
