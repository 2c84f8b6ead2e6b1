"""Makes the devices that a model remembers follow its weights.

A GPU becomes the target. The CPU is never rewritten in a file, which could then run nowhere else:
`load` moves it, unless the source also names a GPU, which shows that the CPU was meant.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..._checkpoint.checkpoint import CPU_IS_MEANT
from ..._checkpoint.structure import device_of
from ..._checkpoint.walk import Site
from ..._pickles.nodes import Call, Tuple, text_of
from ..._streaming.blobs import NO_DATA
from ..._tables.words import GPU, THE_CPU, means_device, words_of
from ..conversion import Conversion
from .devices import home_in_script, is_home
from .values import Values

_CUDA_TYPE = re.compile(r"torch\.cuda\.\w+(Tensor|Storage)")


def _device_objects(conversion: Conversion) -> Iterator[tuple[Site, str]]:
    for site in conversion.inventory.calls:
        if (device := device_of(site.node)) not in (None, "meta"):
            yield site, str(device)


def _device_strings(conversion: Conversion, values: Values) -> Iterator[tuple[Site, str]]:
    for site in conversion.inventory.strings:
        text = text_of(site.node) or ""
        is_device = text == "cpu" or GPU.fullmatch(text) or _CUDA_TYPE.fullmatch(text)
        if is_device and device_of(site.parent) is None and not values.is_fixed(site):
            yield site, text


def _move(conversion: Conversion, values: Values, site: Site, old: str) -> None:
    home = home_in_script(conversion) if conversion.checkpoint.format.has_code else conversion.home
    new = Call(site.node.func, Tuple([home])) if type(site.node) is Call else home
    values.replace(site, "device", old, home, new)


def move_gpus(conversion: Conversion) -> None:
    values = Values(conversion)
    conversion.names_gpu |= CPU_IS_MEANT in conversion.checkpoint.members
    gpus = [(site, old) for site, old in _device_objects(conversion) if not old.startswith("cpu")]
    for site, text in _device_strings(conversion, values):
        if GPU.fullmatch(text) and means_device(site.path):
            gpus.append((site, text))
        elif text != "cpu" and not is_home(conversion, text):
            message = f'This is the string "{text}". Only the code knows its use, so it stays.'
            conversion.find("device-string", site.path, message)
    for site, old in gpus:
        conversion.names_gpu = True
        if not is_home(conversion, old):
            _move(conversion, values, site, old)


def move_cpus(conversion: Conversion) -> None:
    """Runs once every GPU has been found. In plain data, a remembered CPU does no harm."""
    if conversion.home == "cpu":
        return
    values, has_code = Values(conversion), conversion.inventory.has_objects
    cpus = [(site, old) for site, old in _device_objects(conversion) if old.startswith("cpu")]
    if has_code:
        strings = _device_strings(conversion, values)
        cpus += [(site, old) for site, old in strings if old == "cpu" and means_device(site.path)]
    for site, old in cpus:
        if words_of(site.path) & THE_CPU or not values.may_replace(site):
            continue
        if cpu_moves(conversion, site.path, is_noted=has_code):
            _move(conversion, values, site, old)


def cpu_moves(conversion: Conversion, path: str, is_noted: bool = True) -> bool:
    """Whether to rewrite the CPU at `path` now. One that stays is reported, or marked as meant."""
    if conversion.home == "cpu":
        return False
    if conversion.names_gpu:  # the output may no longer show that
        conversion.checkpoint.members[CPU_IS_MEANT] = NO_DATA
        return False
    if is_noted and not conversion.loads:
        message = "This remembers the CPU, where the weights were. map_location does not move it."
        conversion.find("remembered-cpu", path, message)
    return conversion.loads
