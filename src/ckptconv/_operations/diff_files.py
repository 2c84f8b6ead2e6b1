"""Compares the files of two models that are not checkpoints."""

from __future__ import annotations

from typing import Any

from .._checkpoint.model import Model
from .._readers.json_file import json_or_none
from .._streaming.blobs import Blob
from .._tables.words import means_device


def different_files(a: Model, b: Model, is_tolerant: bool) -> list[str]:
    """With a tolerance, dtypes and devices may differ in a config as they may in the tensors."""
    if not (a.is_whole and b.is_whole):
        return []
    left, right = ({n.removeprefix("./"): blob for n, blob in m.files.items()} for m in (a, b))
    return [
        name
        for name in sorted(left | right)
        if name not in left
        or name not in right
        or _differ(name, left[name], right[name], is_tolerant)
    ]


def _differ(name: str, a: Blob, b: Blob, is_tolerant: bool) -> bool:
    if a.size == b.size and all(x == y for x, y in zip(a.chunks(), b.chunks(), strict=True)):
        return False
    if not name.lower().endswith(".json"):
        return True
    left, right = json_or_none(a), json_or_none(b)
    if is_tolerant:
        left, right = _without_dtypes(left), _without_dtypes(right)
    return left is None or left != right


def _without_dtypes(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_dtypes(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if key not in ("dtype", "torch_dtype") and not means_device(key))
    return {key: _without_dtypes(value[key]) for key in kept}
