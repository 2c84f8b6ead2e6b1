"""Reads a model's configs and indexes."""

from __future__ import annotations

import json
from typing import Any

from .._errors import ReadError
from .._streaming.blobs import Blob
from .._tables import limits
from .._trees.source import HEAD_BYTES
from . import foreign


def read_json(blob: Blob, name: str, limit: int = limits.DIRECTORY_BYTES) -> dict[str, Any]:
    value = _parsed(blob, name, limit)
    if not isinstance(value, dict):
        raise ReadError("damaged", f"{name} does not hold a JSON object. Download it again.")
    return value


def json_or_none(blob: Blob | None) -> Any:
    """For a file that only informs the conversion, and is the model's own affair if it is bad."""
    try:
        return blob and _parsed(blob, "", limits.DIRECTORY_BYTES)
    except ReadError as error:
        if error.code in ("damaged", "not-a-checkpoint", "limit"):
            return None
        raise


def object_or_empty(blob: Blob | None) -> dict[str, Any]:
    value = json_or_none(blob)
    return value if isinstance(value, dict) else {}


def _count_containers(blob: Blob, name: str) -> int:
    """A piece at a time, so that a file with too many entries is never in memory."""
    containers = commas = 0
    for chunk in blob.chunks():
        containers += chunk.count(b"[") + chunk.count(b"{")
        commas += chunk.count(b",")
        if containers > limits.PICKLE_OBJECTS // 2 or commas >= limits.MODEL_TENSORS:
            raise limits.exceeded(f"{name} has too many entries")
    return containers


def _parsed(blob: Blob, name: str, limit: int) -> Any:
    containers = _count_containers(blob, name) if blob.size <= limit else 0
    data = blob.read_all(limit, name)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        if data and (refusal := foreign.refusal_by_head(data[:HEAD_BYTES])) is not None:
            raise ReadError(refusal.code, f"{name}: {refusal.message}") from None
        raise ReadError(
            "damaged", f"{name} is not valid JSON ({error}). Correct it, or download it again."
        ) from None
    if containers > limits.JSON_DEPTH and _nests_too_deep(value):
        raise limits.exceeded(f"{name} nests more than {limits.JSON_DEPTH} levels deep")
    return value


def _nests_too_deep(value: Any) -> bool:
    """The json module can read deeper values than it can write again."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.JSON_DEPTH):
        contents = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list)]
    return bool(level)
