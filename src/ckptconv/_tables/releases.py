"""What differs between releases of torch.

Only `weights_only`, advice and load lines may follow the installed one. Casts and repairs never do.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple, TypeAlias

Version: TypeAlias = tuple[int, int]
_NEWEST: Version = (999, 0)


@functools.cache
def installed() -> Version:
    """torch's version, without importing it. That is still slow, so ask only when it matters."""
    from importlib import metadata

    found = (re.match(r"(\d+)\.(\d+)", d.version) for d in metadata.distributions(name="torch"))
    return next(((int(match[1]), int(match[2])) for match in found if match), _NEWEST)


class Releases(NamedTuple):
    """The range of torch's releases that have some feature."""

    since: Version = (0, 0)
    before: Version | None = None

    @property
    def include_installed(self) -> bool:
        if self in (ALWAYS, NEVER):
            return self == ALWAYS
        return self.since <= installed() and (self.before is None or installed() < self.before)


ALWAYS, NEVER = Releases(), Releases(before=(0, 0))
JIT_LOAD = Releases(before=(2, 16))  # have torch.jit.load
LEGACY_BY_DEFAULT = Releases(before=(2, 16))  # read a pre-1.6 stream with weights_only=True
SAFE_NAMES = {  # allow these with weights_only=True
    "torch._utils._rebuild_nested_tensor": Releases(before=(2, 15)),
    "torch.bcomplex32": Releases(since=(2, 14)),
    "torch.float8_e5m3fnu": Releases(since=(2, 16)),
}
MPS_ON_MACOS_14 = Releases(before=(2, 15))  # later ones need macOS 15 for it


def spelled(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
