"""The code members of an archive, and the classes that they define."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .._checkpoint.checkpoint import Checkpoint
from .._tables import limits

_CLASS = re.compile(r"class (\w+)")
_SAVED = ("  __parameters__ = ", "  __buffers__ = ")


def _is_code(member: str) -> bool:
    return member.startswith("code/") and member.endswith(".py")


def code_members(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    if not checkpoint.format.has_code:
        return
    code = {name: blob for name, blob in checkpoint.members.items() if _is_code(name)}
    if sum(blob.size for blob in code.values()) > limits.SCRIPT_BYTES:
        raise limits.exceeded(
            f"its TorchScript code is over {limits.SCRIPT_BYTES // limits.MIB} MiB"
        )
    for name, blob in code.items():
        yield name, blob.read_all(limits.SCRIPT_BYTES, name).decode("utf-8", "surrogateescape")


def saved_fields(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """By class, the attributes that belong in a state dict. The pickle does not mark them."""
    found: dict[str, list[str]] = {}
    for member, code in code_members(checkpoint):
        package = member.removeprefix("code/").removesuffix(".py").replace("/", ".")
        names: list[str] = []
        for line in code.split("\n"):
            if match := _CLASS.match(line):
                names = found[f"{package}.{match[1]}"] = []
            elif line.startswith(_SAVED):
                names += line.split('"')[1::2]
    return found
