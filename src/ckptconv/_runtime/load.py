"""Loads a checkpoint onto a device, through an unnamed temporary file that torch reads."""

from __future__ import annotations

import pickle
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from .._checkpoint.imports import beyond_safe
from .._errors import CheckpointError, NotReady, ReadError, bad_option
from .._options import Options
from .._passes.cast import judge
from .._prepare import Output, make_report, opened, plan_output
from .._streaming.atomic import write_errors
from .._streaming.engine import write_parts

_WARNINGS = ("overflow", "large-integers", "other-weights", "state-dict-uncertain")


def choose_device(wanted: object) -> torch.device:
    if wanted == "auto":
        usable = {"mps": torch.backends.mps.is_available(), "cuda": torch.cuda.is_available()}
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


def _check_weights_only(output: Output) -> None:
    """Names that the caller has allowed through torch are torch's to judge."""
    planned = output.files[""]
    allowed: list[Any] = getattr(torch.serialization, "get_safe_globals", list)()
    names = {
        item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}"
        for item in allowed
    }
    needed = [name for name in beyond_safe(planned.names) if name not in names]
    if output.format == "torchscript":
        raise _needs_code("it is TorchScript, which is a program")
    if needed:
        raise _needs_code(f"it needs {', '.join(needed[:5])}{', ...' if len(needed) > 5 else ''}")


def _needs_code(why: str) -> ReadError:
    return ReadError(
        "needs-code",
        f"This file does not load with weights_only=True: {why}. If you trust it, pass "
        "weights_only=False, letting it run code. For only its weights, pass state_dict=True.",
    )


def load(source: Path, device: torch.device, options: Options, weights_only: bool) -> Any:
    with write_errors(Path(tempfile.gettempdir())):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        with opened(source, options) as (plan, files):
            plan.device = str(device)
            output = plan_output(plan, files, "pt")
            if weights_only:
                _check_weights_only(output)
            if not plan.blocked:
                with write_errors(Path(tempfile.gettempdir())):
                    write_parts(output.files[""].parts, file, options.on_overflow == "clamp")
                    file.seek(0)
                files.confirm_unchanged()
                judge(plan)
            if plan.blocked:
                raise NotReady(make_report(plan, source, output))
        for finding in plan.findings:
            if finding.code in _WARNINGS:
                warnings.warn(f"{finding.path}: {finding.message}", stacklevel=3)
        return _torch_load(file, output.format, device, weights_only)


def _torch_load(file: Any, kind: str, device: torch.device, weights_only: bool) -> Any:
    """Each storage is already tagged with its device, so there is no map_location."""
    try:
        if kind == "torchscript":
            return torch.jit.load(file, map_location=device)  # type: ignore[no-untyped-call]
        return torch.load(file, weights_only=weights_only)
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
