"""How devices are spelled, and the names that programs keep them under."""

from __future__ import annotations

import re

GPU = re.compile(r"(cuda|mps|xla|hpu|xpu|npu)(:\d+)?")
_DEVICE_WORDS = {"device", "devices", "dev", "accelerator", "gpu", "gpus"}
_CHOICES = re.compile(r"label|vocab|class|choice|option|support|allow|avail")


def means_device(path: str) -> bool:
    """Whether a value's name does. An item of a list goes by the list's name."""
    path = re.sub(r"(\.\d+)+$", "", path[-200:])
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.split(r"[.:]", path)[-1]).lower()
    if name == "map_location" or re.search(r"device_map[.\[]", path):
        return True
    return not _DEVICE_WORDS.isdisjoint(re.findall("[a-z]+", name)) and not _CHOICES.search(name)
