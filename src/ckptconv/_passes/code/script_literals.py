"""Rewrites the dtype and device literals in TorchScript code, and reports the doubtful ones."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple, TypeAlias

from ..._checkpoint.checkpoint import Checkpoint
from ..._streaming.blobs import Blob
from ..._torchscript.literals import Literal, Literals, Scanner, is_accelerator_name
from ..conversion import Conversion
from ..portable.devices import home_in_script, is_home
from ..portable.remembered import cpu_moves

_Edit: TypeAlias = tuple[Literal, str]
_NEW_TENSOR = re.compile(r"torch\.(new_)?(zeros|ones|empty|eye|randn?)(_like)?\([^()]*$")


class Held(NamedTuple):
    """An integer or a string in a module's attribute."""

    key: tuple[str, type, bool]  # as in Literals.attributes
    path: str
    value: int | str


def rewrite_literals(
    conversion: Conversion,
    checkpoint: Checkpoint,
    prefix: str,
    code: dict[str, str],
    held: list[Held],
) -> bool:
    """Returns whether a dtype changed."""
    script = _Script(conversion, prefix, code)
    found = script.scan(always=bool(held))
    for member, text in _edited(code, script.dtype_edits(found) + script.device_edits(found)):
        checkpoint.members[member] = Blob.of(text)
    script.report_doubts(found, held)
    return bool(found.dtypes)


class _Script:
    def __init__(self, conversion: Conversion, prefix: str, code: dict[str, str]) -> None:
        self._conversion = conversion
        self._code = code
        self._lines = functools.cache(lambda member: code[member].split("\n"))
        self._prefix = prefix
        self._casts = {a.script: (a, b) for a, b in conversion.named_casts.items() if a.script}

    def _where(self, literal: Literal) -> str:
        self._conversion.budget.spend(text=len(self._prefix) + len(literal.member))
        return f"{self._prefix}{literal.member}:{literal.line}"

    def _before(self, literal: Literal) -> str:
        """The text that leads up to the literal on its line."""
        return str(self._lines(literal.member)[literal.line - 1][: literal.start][-1000:])

    def scan(self, always: bool) -> Literals:
        scanner = Scanner({number: new.script for number, (_, new) in self._casts.items()})
        if always or any(map(scanner.may_matter, self._code.values())):
            for member, text in self._code.items():
                self._conversion.budget.spend(steps=20 * text.count("\n") + len(text) // 4)
                scanner.scan(member, text)
        return scanner.result()

    def dtype_edits(self, found: Literals) -> list[_Edit]:
        edits = []
        for literal in found.dtypes:
            old, new = self._casts[int(literal.value)]
            edits.append((literal, str(new.script)))
            self._conversion.change("code", self._where(literal), old.name, new.name)
            narrows_to_16_bits = new.size == 2 and old.size > 2
            if narrows_to_16_bits and not _NEW_TENSOR.search(self._before(literal)):
                message = (
                    f"The code asks for {old.name} here, and would compute in {new.name}. If it "
                    "widens values on purpose, as norms and losses do, its results would be wrong."
                )
                where = self._where(literal)
                self._conversion.find("script-precision", where, message, dtype=new.name)
        return edits

    def device_edits(self, found: Literals) -> list[_Edit]:
        conversion, home, edits = self._conversion, home_in_script(self._conversion), []
        named = [literal for literal in found.devices if literal.value != "meta"]
        cpus = [literal for literal in named if str(literal.value).startswith("cpu")]
        gpus = [literal for literal in named if not str(literal.value).startswith("cpu")]
        conversion.names_gpu |= bool(gpus or found.cuda_calls)
        moved = [literal for literal in gpus if not is_home(conversion, str(literal.value))]
        moved += [literal for literal in cpus if cpu_moves(conversion, self._where(literal))]
        for literal in moved:
            edits.append((literal, f'"{home}"'))
            conversion.change("code", self._where(literal), str(literal.value), home)
        if not conversion.home.startswith("cuda"):
            for call in found.cuda_calls:
                bracket = call._replace(start=int(call.value) - 1, end=int(call.value))
                edits += (call, "torch.to"), (bracket, f', torch.device("{home}"))')
                conversion.change("code", self._where(call), "cuda()", f"to({home})")
        if conversion.home != "cpu" and not conversion.names_gpu:
            self._check_lengths(cpus)
        return edits

    def _check_lengths(self, cpus: list[Literal]) -> None:
        """A trace on the CPU spells `lengths.cpu()` just as it does `order.to(x.device)`."""
        if any("_pack_padded_sequence(" in text for text in self._code.values()):
            for literal in (each for each in cpus if "torch.to(" in self._before(each)):
                message = "This moves a tensor to the CPU, where a sequence's lengths must stay "
                message += "and nothing else may. The code does not show which it is."
                self._conversion.find("fixed-device", self._where(literal), message)

    def report_doubts(self, found: Literals, held: list[Held]) -> None:
        uncertain = sorted(found.uncertain, key=lambda literal: literal[:3])
        doubts = [(self._where(literal), literal.value) for literal in uncertain]
        doubts += [(at, value) for key, at, value in held if key in found.attributes]
        for at, value in doubts:
            if not isinstance(value, str) or not is_home(self._conversion, value):
                message = f"{self._doubt(value)}, but no operator's signature makes that certain."
                self._conversion.find("script-literal", at, message)

    def _doubt(self, value: int | str) -> str:
        if isinstance(value, int):
            return f"The {value} here may mean {self._casts[value][0].name}"
        if is_accelerator_name(value):
            return f'The "{value}" here may mean a device'
        return f"The {value} here may mean a dtype or a device"


def _edited(code: dict[str, str], edits: list[_Edit]) -> list[tuple[str, bytes]]:
    """Each member that changes. Later edits go first, so that the earlier ones keep their place."""
    members = {literal.member for literal, _ in edits}
    lines = {m: code[m].encode("utf-8", "surrogateescape").split(b"\n") for m in members}
    for literal, text in sorted(edits, key=lambda edit: edit[0][:3], reverse=True):
        line = lines[literal.member][literal.line - 1]
        line = line[: literal.start] + text.encode() + line[literal.end :]
        lines[literal.member][literal.line - 1] = line
    return [(member, b"\n".join(edited)) for member, edited in lines.items()]
