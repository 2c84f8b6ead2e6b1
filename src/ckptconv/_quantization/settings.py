"""What a model's configs and metadata say of its quantization."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from .._tables.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, FLOAT64, DType

SECTIONS = ("quantization_config", "compression_config", "quantization")
_MARKERS, _MODELOPT = "_quantization_metadata", "quantization_config"
METADATA_KEYS = (_MARKERS, _MODELOPT, "scaled_fp8")
_OTHER_NAMES = {"compressed_tensors": "compressed-tensors", "sparseml": "compressed-tensors"}


def sections(value: Any) -> Iterator[dict[str, Any]]:
    """A config and every object inside it, the outer ones first."""
    level = [value]
    while level:
        yield from (item for item in level if isinstance(item, dict))
        containers = (item for item in level if isinstance(item, dict | list))
        inside = (item.values() if isinstance(item, dict) else item for item in containers)
        level = [item for items in inside for item in items]


class Settings:
    def __init__(self, configs: list[dict[str, Any]], metadata: dict[str, str]) -> None:
        everything = [section for config in configs for section in sections(config)]
        found = [s[key] for s in everything for key in SECTIONS if isinstance(s.get(key), dict)]
        self._own = [section for top in found for section in sections(top)]
        own = set(map(id, self._own))
        named = (s.get("dtype") or s.get("torch_dtype") for s in everything if id(s) not in own)
        self.dtype = next(filter(None, map(_float, named)), BFLOAT16)
        self.model_types = {str(s["model_type"]) for s in everything if "model_type" in s}
        self.algorithm = str(self.first("quant_algo") or "").upper()
        method = str(self.first("quant_method") or ("modelopt" if self.algorithm else "")).lower()
        self.method = _OTHER_NAMES.get(method, method)
        self.says_quantized = bool(self.method or self.first("qformat_weight"))
        self.markers = _markers(metadata.get(_MARKERS))
        self.has_config_in_metadata = _MODELOPT in metadata
        self.doubt = self._doubt()

    def _doubt(self) -> str:
        """Why scales alone would not give any layer's plain weight."""
        if re.search("AWQ|SVD|_SQ", self.algorithm):
            return f"its config says {self.algorithm}, which is smoothed"
        return "it is rotated" if any(self.every("transform_config")) else ""

    def every(self, key: str) -> list[Any]:
        """The key's values, anywhere in the quantization's settings."""
        return [section[key] for section in self._own if section.get(key) is not None]

    def first(self, key: str) -> Any:
        return next(iter(self.every(key)), None)

    @property
    def weight_groups(self) -> list[dict[str, Any]]:
        """compressed-tensors may quantize each group of layers in its own way."""
        return [group for group in self.every("weights") if isinstance(group, dict)]

    @property
    def blocks(self) -> set[tuple[int, int]]:
        """The sizes of the blocks that share a scale."""
        sizes = self.every("weight_block_size")
        for group in self.weight_groups:
            sizes += [group.get("block_structure"), [1, group.get("group_size")]]
        valid = [s for s in sizes if isinstance(s, list) and len(s) == 2]
        valid = [s for s in valid if all(type(n) is int and 0 < n < 1 << 31 for n in s)]
        is_default = not valid and self.method in ("fp8", "finegrained_fp8")
        return {(128, 128)} if is_default else {(height, width) for height, width in valid}


def _float(name: object) -> DType | None:
    dtype = BY_NAME.get(str(name).removeprefix("torch."))
    if dtype is FLOAT64:
        return FLOAT32
    return dtype if dtype in (FLOAT32, FLOAT16, BFLOAT16) else None


def parsed(text: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _markers(text: str | None) -> dict[str, Any] | None:
    """ComfyUI's markers, by layer. None if they are there and cannot be read."""
    layers = {} if text is None else (parsed(text) or {}).get("layers")
    return layers if isinstance(layers, dict) else None
