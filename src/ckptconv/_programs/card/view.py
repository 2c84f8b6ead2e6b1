"""What the program's own files see: a machine with one CUDA card.

torch and installed libraries see the truth, or they would go on to call CUDA itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from .. import calls
from ..findings import choices, faults, places
from ..findings.ledger import Ledger
from ..findings.places import Owner
from ..patches import Patches

MPS = torch.device("mps")
_device = torch.device
_CUDA_VERSION, _CUDNN_VERSION = "12.4", 90100


class Card:
    def __init__(self, ledger: Ledger) -> None:
        self.note = ledger.add_repair
        self.has_nccl = False  # whether the program takes its process group for NCCL's
        self.has_shared = False  # whether the program has asked to share the card's memory
        self.names_mps = False  # whether the program itself has
        self._was_offered = self._is_used = False

    @property
    def is_shown(self) -> bool:
        """A program that never asked for CUDA, or that chose mps itself, sees mps."""
        return self._is_used or (self._was_offered and not self.names_mps)

    @property
    def is_hidden(self) -> bool:
        return not self._is_used and choices.hides_the_card()

    def is_offered(self) -> bool:
        """To whoever called the function of ours that is running."""
        is_offered = places.direct_caller() is Owner.PROGRAM and not self.is_hidden
        self._was_offered |= is_offered
        return is_offered

    def use(self, fault: faults.Fault = faults.CUDA) -> None:
        if self.is_hidden:
            raise RuntimeError("No CUDA GPUs are available")
        self._is_used = True
        self.note(fault)

    def real_device(self, asked: Any) -> Any:
        """For anything that names a device. To a program for CUDA, a number means its card."""
        if type(asked) is CardDevice:
            if asked.is_asked_for:
                self.use()
            return asked.real
        if type(asked) is int or calls.device_type(asked) == "cuda":
            self.use()
            return MPS
        if type(asked) is str and asked.startswith("mps"):
            frame = places.outside_torch()
            self.names_mps |= frame is not None and places.owner_of(frame) is Owner.PROGRAM
        return asked

    def is_seen_by(self, asker: FrameType) -> bool:
        """A library's `device` property answers for whoever reads it."""
        if not self.is_shown:
            return False
        frame: FrameType | None = asker
        while frame and _only_passes_on(frame):
            frame = frame.f_back
        return frame is not None and places.owner_of(frame) is Owner.PROGRAM


def _only_passes_on(frame: FrameType) -> bool:
    is_property = frame.f_code.co_name in ("device", "is_cuda")
    return is_property and places.owner_of(frame) is not Owner.PROGRAM


class CardDevice(str):
    """The program's torch.device for its card. It equals the mps that a library hands back.

    torch.device cannot be subclassed, but torch takes a string in its place: this one is "mps".
    """

    real: torch.device
    is_asked_for: bool  # whether the program named it, and did not take it from a tensor

    def __new__(cls, index: int | None, is_asked_for: bool = False) -> CardDevice:
        device = super().__new__(cls, "mps" if index is None else "mps:0")
        device.real, device.is_asked_for = _REAL[index is not None], is_asked_for
        vars(device)["index"] = index
        return device

    @property
    def type(self) -> str:
        return _kind_for(sys._getframe(1))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # for isinstance
        return _device

    def _spelled(self, asker: FrameType) -> str:
        index = vars(self)["index"]
        return _kind_for(asker) + ("" if index is None else f":{index}")

    def __str__(self) -> str:
        return self._spelled(sys._getframe(1))

    def __format__(self, spec: str) -> str:
        return format(self._spelled(sys._getframe(1)), spec)

    def __contains__(self, part: Any) -> bool:  # the program may have taken it for a string
        return part in self._spelled(sys._getframe(1))

    def startswith(self, *args: Any) -> bool:
        return self._spelled(sys._getframe(1)).startswith(*args)

    def split(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._spelled(sys._getframe(1)).split(*args, **kwargs)

    def lower(self) -> str:
        return self._spelled(sys._getframe(1))

    def __repr__(self) -> str:
        index = vars(self)["index"]
        return "device(type='cuda'" + (")" if index is None else f", index={index})")

    def __eq__(self, other: object) -> bool:
        is_gpu = isinstance(other, _device) and other.type in ("cuda", "mps")
        return is_gpu and getattr(other, "index", None) == vars(self)["index"]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce_ex__(self, protocol: Any) -> Any:
        index = vars(self)["index"]
        return _device, ("cuda",) if index is None else ("cuda", index)

    def __copy__(self, *_: object) -> CardDevice:
        return self

    __deepcopy__ = __copy__

    def __enter__(self) -> CardDevice:
        default = _device("cuda") if self.is_asked_for else self.real  # so that its use is noted
        default.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        self.real.__exit__(*details)


_REAL = MPS, torch.device("mps", 0)
CARD = CardDevice(0)


def _kind_for(asker: FrameType) -> str:
    """Python's own modules, such as logging, only pass it on."""
    package = str(asker.f_globals.get("__name__")).partition(".")[0]
    sees_truth = package in ("torch", "ckptconv") or places.owner_of(asker) is Owner.LIBRARY
    return "mps" if sees_truth else "cuda"


def offer_cuda(patches: Patches, card: Card) -> None:
    def is_available() -> bool:
        if is_offered := card.is_offered():
            card.note(faults.CUDA_ASKED)
        return is_offered

    def for_the_program(value: object) -> Callable[..., Any]:
        def answer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return value if card.is_offered() else original(*args, **kwargs)

        return answer

    class Version(ModuleType):
        @property
        def cuda(self) -> Any:
            is_program = places.owner_of(sys._getframe(1)) is Owner.PROGRAM
            return _CUDA_VERSION if is_program else vars(self)["cuda"]

    patches.set(torch.cuda, "is_available", is_available)
    patches.set(torch.cuda, "device_count", lambda: int(card.is_offered()))
    patches.wrap(torch.cuda, "is_bf16_supported", for_the_program(True))
    accelerator = CardDevice(None, is_asked_for=True)
    patches.wrap(torch.accelerator, "current_accelerator", for_the_program(accelerator))
    patches.wrap(torch.backends.cuda, "is_built", for_the_program(True))
    patches.wrap(torch.backends.cudnn, "is_available", for_the_program(True))
    patches.wrap(torch.backends.cudnn, "version", for_the_program(_CUDNN_VERSION))
    patches.wrap(torch.distributed, "is_nccl_available", for_the_program(True))
    patches.callback(setattr, torch.version, "__class__", type(torch.version))
    torch.version.__class__ = Version
