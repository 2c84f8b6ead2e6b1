"""What the name of a value says about it."""

from __future__ import annotations

import re

GPU = re.compile(r"(cuda|mps|xla|hpu|xpu|npu)(:\d+)?")
_DEVICES = {"device", "devices", "dev", "accelerator", "gpu", "gpus"}
_CHOICES = {"labels", "vocab", "classes", "choices", "options", "supported", "allowed", "available"}
THE_CPU = {"cpu", "host", "offload"}

TIMES = {"time", "times", "timestamp", "timestamps", "date", "dates", "jd", "mjd"}
IDS = {"id", "ids", "idx", "index", "indices"}
FLOORS = {"eps", "epsilon", "tiny", "floor"}
STATISTICS = {
    *("count", "counts", "counter", "total", "sum", "mean", "var", "variance", "std", "norm"),
    *("scale", "loss", "fitness", "elapsed"),
}
COUNTED = {"n", "num", "step", "steps", "iter", "iteration", "samples", "tokens", "ops", "params"}


def words_of(path: str) -> set[str]:
    """The words in the last name of a path. An item of a list goes by the list's name."""
    name = re.split("[.:]", re.sub(r"(\.\d+)+$", "", path[-200:]))[-1]
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def means_device(path: str) -> bool:
    words = words_of(path)
    is_mapped = words == {"map", "location"} or re.search(r"device_map[.\[]", path[-200:])
    return bool(is_mapped or (words & _DEVICES and not words & _CHOICES))
