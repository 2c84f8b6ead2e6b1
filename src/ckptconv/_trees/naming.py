"""Makes a source of what the user typed: a path, or an address on the Hub."""

from __future__ import annotations

import os
from collections.abc import Callable

from .._options import AnyPath, as_path
from .source import Source


def source_named(given: AnyPath, tell: Callable[[str], None] | None = None) -> Source:
    """`tell` shows the user a message. Without it, downloads are silent."""
    if os.fspath(given).startswith("hf:/"):  # Path("hf://a/b") has lost a slash
        from .hub import HubSource  # huggingface_hub is slow to import

        return HubSource(os.fspath(given), tell)
    return Source(as_path(given))
