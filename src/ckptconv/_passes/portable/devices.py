"""Takes every tensor off the device that saved it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._checkpoint.tensors import AnyTensor, Tensor
from ..._report import Change
from ..._tables.dtypes import UINT8
from ..conversion import Conversion

_RNG_NAME = re.compile(r"(?<![a-z])p?rng|(random|generator)_?states?(?![a-z_])", re.IGNORECASE)
_RNG_HINT = re.compile(r"(random|generator|seed|cuda|mps|xpu)[^.]*(\.\d+)*$", re.IGNORECASE)
_CPU_RNG_BYTES = 5056  # torch.get_rng_state()
_OTHER_RNG_BYTES = (8, 16, 36, 44, 816, 5048)  # of accelerators, and of older versions


def is_rng_state(tensor: AnyTensor, paths: Sequence[str]) -> bool:
    if tensor.dtype is not UINT8 or len(tensor.shape) != 1:
        return False
    if tensor.shape[0] == _CPU_RNG_BYTES or any(map(_RNG_NAME.search, paths)):
        return True
    # A GAN's `generator.mask` is not one; the `cuda` entry of a Trainer's rng_state.pth is.
    return tensor.shape[0] in _OTHER_RNG_BYTES and any(_RNG_HINT.search(p[-100:]) for p in paths)


def move_tensors(conversion: Conversion) -> None:
    for tensor, paths in conversion.inventory.tensors.items():
        if (location := tensor.location) == "meta":
            tensor.device = "meta"
            continue
        if type(tensor) is Tensor and tensor.dtype is UINT8 and is_rng_state(tensor, paths):
            if conversion.target.is_accelerator:
                conversion.find(
                    "rng-state",
                    paths[0],
                    "This looks like a random generator's state, which torch takes only from the "
                    'CPU. map_location="mps" would move it, and set_rng_state would then fail.',
                )
        else:
            tensor.device = conversion.device
        if location != "cpu":
            conversion.names_gpu = True
            if not (conversion.only_checks and is_home(conversion, location)):
                conversion.changes.append(Change("device", paths[0], location, "cpu", paths[1:]))


def is_home(conversion: Conversion, device: str) -> bool:
    return device in (conversion.home, f"{conversion.home}:0")


def home_in_script(conversion: Conversion) -> str:
    """For a device with no index, TorchScript asks the backend, which a rehearsal lacks."""
    return "mps:0" if conversion.home == "mps" else conversion.home
