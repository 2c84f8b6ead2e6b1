"""Rewrites the dtype and device literals in TorchScript code, and reports the doubtful ones."""

from __future__ import annotations

from typing import TypeAlias

from .._checkpoint.checkpoint import Checkpoint
from .._streaming.blobs import Blob
from .._torchscript.literals import Literal, Literals, Scanner, is_accelerator_name
from .conversion import Conversion

# An integer or string in an attribute: its key as in Literals.attributes, its path and its value.
Held: TypeAlias = tuple[tuple[str, type, bool], str, int | str]
_Edit: TypeAlias = tuple[Literal, str]


def rewrite_literals(
    conversion: Conversion,
    checkpoint: Checkpoint,
    prefix: str,
    code: dict[str, str],
    held: list[Held],
) -> bool:
    """Returns whether a dtype changed."""
    script = _Script(conversion, prefix)
    found = script.scan(code, always=bool(held))
    for member, text in _edited(code, script.dtype_edits(found) + script.device_edits(found)):
        checkpoint.members[member] = Blob.of(text)
    script.report_doubts(found, held)
    script.note_fixed_devices(found)
    return bool(found.dtypes)


class _Script:
    def __init__(self, conversion: Conversion, prefix: str) -> None:
        self._conversion = conversion
        self._prefix = prefix
        self._casts = {a.script: (a, b) for a, b in conversion.named_casts.items() if a.script}

    def _where(self, literal: Literal) -> str:
        self._conversion.budget.spend(text=len(self._prefix) + len(literal.member))
        return f"{self._prefix}{literal.member}:{literal.line}"

    def scan(self, code: dict[str, str], always: bool) -> Literals:
        scanner = Scanner({number: new.script for number, (_, new) in self._casts.items()})
        if always or any(map(scanner.may_matter, code.values())):
            for member, text in code.items():
                self._conversion.budget.spend(steps=20 * text.count("\n") + len(text) // 4)
                scanner.scan(member, text)
        return scanner.result()

    def dtype_edits(self, found: Literals) -> list[_Edit]:
        edits = []
        for literal in found.dtypes:
            old, new = self._casts[int(literal.value)]
            edits.append((literal, str(new.script)))
            self._conversion.change("code", self._where(literal), old.name, new.name)
            if new.size == 2 < old.size:
                self._conversion.find(
                    "script-precision",
                    self._where(literal),
                    f"The code asked for {old.name} here, and now computes in {new.name}. If it "
                    "widened values on purpose, as norms and losses do, its results may now be "
                    "wrong.",
                )
        return edits

    def device_edits(self, found: Literals) -> list[_Edit]:
        edits, device = [], self._conversion.device
        for literal in found.devices:
            if literal.value not in ("meta", device):
                edits.append((literal, f'"{device}"'))
                self._conversion.change("code", self._where(literal), str(literal.value), device)
        for literal in found.cuda_calls if not device.startswith("cuda") else ():
            edits.append((literal, "torch.cpu"))
            self._conversion.change("code", self._where(literal), "cuda()", "cpu()")
        return edits

    def report_doubts(self, found: Literals, held: list[Held]) -> None:
        uncertain = sorted(found.uncertain, key=lambda literal: literal[:3])
        doubts = [(self._where(literal), literal.value) for literal in uncertain]
        doubts += [(at, value) for key, at, value in held if key in found.attributes]
        for at, value in doubts:
            if not isinstance(value, str) or value.partition(":")[0] != self._conversion.device:
                message = f"{self._doubt(value)}, but no operator's signature makes that certain."
                self._conversion.find("script-literal", at, message)

    def _doubt(self, value: int | str) -> str:
        if isinstance(value, int):
            return f"The {value} here may mean {self._casts[value][0].name}"
        if is_accelerator_name(value):
            return f'The "{value}" here may mean a device'
        return f"The {value} here may mean a dtype or a device"

    def note_fixed_devices(self, found: Literals) -> None:
        message = "The code names a fixed device here: it will use the CPU wherever the model is."
        for literal in found.devices + found.cuda_calls:
            if self._conversion.target.is_accelerator and literal.value != "meta":
                self._conversion.find("script-device", self._where(literal), message)


def _edited(code: dict[str, str], edits: list[_Edit]) -> list[tuple[str, bytes]]:
    """Each member that changes. Later edits go first, so that the earlier ones keep their place."""
    members = {literal.member for literal, _ in edits}
    lines = {m: code[m].encode("utf-8", "surrogateescape").split(b"\n") for m in members}
    for literal, text in sorted(edits, key=lambda edit: edit[0][:3], reverse=True):
        line = lines[literal.member][literal.line - 1]
        line = line[: literal.start] + text.encode() + line[literal.end :]
        lines[literal.member][literal.line - 1] = line
    return [(member, b"\n".join(edited)) for member, edited in lines.items()]
