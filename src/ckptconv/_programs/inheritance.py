"""Keeps our orders in a child's environment, though the program gives it another PYTHONPATH."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .imports import AfterImport
from .orders import Orders
from .patches import Patches


def pass_on(orders: Orders) -> None:
    patches = Patches()  # never closed

    def variables(environment: Mapping[str, str]) -> dict[str, str]:
        return (Orders.given(environment) or orders).variables(environment)

    def popen(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = os.environ if kwargs.get("env") is None else kwargs["env"]
        if all(isinstance(name, str) for name in given):
            kwargs["env"] = {**given, **variables(given)}
        original(*args, **kwargs)

    def start(original: Callable[..., None], process: object) -> None:
        os.environ.update(variables(os.environ))
        original(process)

    def once_imported(module: str, kind: str, method: str, wrapper: Callable[..., None]) -> None:
        AfterImport(module, lambda: patches.wrap(vars(sys.modules[module])[kind], method, wrapper))

    once_imported("subprocess", "Popen", "__init__", popen)
    once_imported("multiprocessing.process", "BaseProcess", "start", start)
