"""The calls to torch behind `load`."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from .._checkpoint.imports import beyond_safe
from .._errors import CheckpointError, ReadError, bad_option
from .._writers.writer import OutputFile


def mps_refusal() -> str | None:
    """Why MPS cannot be used. A virtual Mac says that it is available, and cannot allocate."""
    if not torch.backends.mps.is_built():
        return "this build of torch has no MPS"
    try:
        torch.empty(1, device="mps")
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None if torch.backends.mps.is_available() else "torch finds no GPU that it can use"


def choose_device(wanted: object) -> torch.device:
    if wanted == "auto":
        usable = {"mps": mps_refusal() is None, "cuda": torch.cuda.is_available()}
        wanted = next((name for name, ok in usable.items() if ok), "cpu")
    try:
        device = torch.device(str(wanted))
    except RuntimeError:
        raise bad_option(
            f'{wanted!r} is not a device. Use "mps", "cuda", "cpu" or "auto".'
        ) from None
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        needs = " It needs a Mac with a supported GPU and macOS." if device.type == "mps" else ""
        raise CheckpointError(
            "device-unavailable",
            f'torch cannot use the device "{device}" here.{needs} Use device="auto" or "cpu".',
        ) from None
    return torch.device("cpu") if device.type == "cpu" else device


def check_weights_only(output: OutputFile) -> None:
    """Names that the caller has allowed through torch are torch's to judge."""
    allowed: list[Any] = getattr(torch.serialization, "get_safe_globals", list)()
    names = {
        item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}"
        for item in allowed
    }
    needed = [name for name in beyond_safe(output.imports) if name not in names]
    if output.format and output.format.has_code:
        raise _needs_code("it is TorchScript, which is a program")
    if needed:
        raise _needs_code(f"it needs {', '.join(needed[:5])}{', ...' if len(needed) > 5 else ''}")


def _needs_code(why: str) -> ReadError:
    return ReadError(
        "needs-code",
        f"This file does not load with weights_only=True: {why}. If you trust it, pass "
        "weights_only=False, letting it run code. For only its weights, pass state_dict=True.",
    )


def _script_loader() -> Any:
    """From 2.16, torch keeps only the private function that torch.jit.load stood for."""
    loader = getattr(getattr(torch.jit, "_serialization", None), "load", None)
    if loader is None:
        raise ReadError(
            "unsupported",
            f"torch {torch.__version__} cannot load TorchScript. Install an older one, or pass "
            "state_dict=True for the weights alone.",
        )
    return loader


def torch_load(file: Any, output: OutputFile, device: torch.device, weights_only: bool) -> Any:
    """Each storage is already tagged with its device, so there is no map_location."""
    if output.format and output.format.has_code:
        return _script_loader()(file, map_location=device)
    options: dict[str, Any] = {"encoding": "latin1"} if output.from_python_2 else {}
    try:
        return torch.load(file, weights_only=weights_only, **options)
    except (ImportError, AttributeError) as error:
        raise ReadError(
            "missing-code",
            f"The file needs code that Python cannot find ({error}). Put the code that made it on "
            "sys.path, or pass state_dict=True for its weights alone.",
        ) from error
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        raise _needs_code("its pickle uses more than torch's restricted reader takes") from error
