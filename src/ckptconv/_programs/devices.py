"""Which device `run` uses, and why if that is the CPU."""

from __future__ import annotations

import platform
from typing import NamedTuple

from .._errors import CheckpointError
from .._options import check_choice
from .._tables import releases


class Choice(NamedTuple):
    device: str  # "auto" until torch has been asked
    reason: str = ""  # why it is not mps


def choose_without_torch(asked: str) -> Choice:
    """What is known before the program starts. torch is left for the program to import."""
    check_choice("--device", asked, ("auto", "mps", "cpu"))
    if asked == "cpu":
        return Choice("cpu", "--device cpu was given")
    macos = platform.mac_ver()[0]
    if not macos:
        return _instead_of(asked, "this is not a Mac")
    major, old = int(macos.partition(".")[0]), releases.MPS_ON_MACOS_14.before
    if major == 14 and not releases.MPS_ON_MACOS_14.include_installed and old:
        reason = (
            f"torch {releases.spelled(releases.installed())} has MPS only from macOS 15, and this "
            f"is macOS {macos}. Update macOS, or run: pip install 'torch<{releases.spelled(old)}'"
        )
        return _instead_of(asked, reason)
    return Choice(asked)


def choose_with_torch(asked: str) -> Choice:
    from .._runtime.loading import mps_refusal

    refusal = mps_refusal()
    return Choice("mps") if refusal is None else _instead_of(asked, refusal)


def _instead_of(asked: str, reason: str) -> Choice:
    if asked == "mps":
        raise CheckpointError(
            "device-unavailable",
            f"torch cannot use mps here: {reason.rstrip('.')}. Use --device cpu, or see what would "
            "happen on a Mac with `ckptconv rehearse --repair`.",
        )
    return Choice("cpu", reason)
