"""Rewrites the dtype and device literals in TorchScript code."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

from .._checkpoint.model import Checkpoint
from .._checkpoint.structure import attributes, is_script_object, values_of
from .._checkpoint.walk import Walk, join
from .._dtypes import DType
from .._pickles.nodes import Call, Dict, Node
from .._streaming.blobs import Blob
from .._torchscript.classes import code_members
from .plan import Plan
from .script_numbers import check_range, floats_in

_MOBILE = "bytecode"
_TRACED_INPUTS = "traced_inputs"

# An integer or string in an attribute: its key as in Literals.attributes, its path and its value.
_Held: TypeAlias = tuple[tuple[str, type, bool], str, int | str]


def _casts(plan: Plan) -> dict[int, tuple[DType, DType]]:
    return {old.script: (old, new) for old, new in plan.named_casts.items() if old.script}


def rewrite_script(plan: Plan, checkpoint: Checkpoint, path: str) -> None:
    _leave_out_bytecode(plan, checkpoint, path)
    _leave_out_traced_inputs(plan, checkpoint)
    prefix, code = f"{path}:" if path else "", dict(code_members(checkpoint))
    held, numbers = _suspect_attributes(plan, checkpoint, path)
    retyped = _rewrite_literals(plan, checkpoint, prefix, code, held)
    for member, text in code.items():
        numbers += floats_in(plan, prefix + member, text)
    check_range(plan, numbers, narrowed=retyped or bool(plan.casts))


def _rewrite_literals(
    plan: Plan, checkpoint: Checkpoint, prefix: str, code: dict[str, str], held: list[_Held]
) -> bool:
    """Returns whether a dtype changed."""
    from .._torchscript.literals import Literal, Scanner, is_accelerator_name

    def where(literal: Literal) -> str:
        plan.budget.spend(text=len(prefix) + len(literal.member))
        return f"{prefix}{literal.member}:{literal.line}"

    casts = _casts(plan)
    scanner = Scanner({number: new.script for number, (_, new) in casts.items()})
    if not held and not any(map(scanner.may_matter, code.values())):
        return False
    for member, text in code.items():
        plan.budget.spend(steps=20 * text.count("\n") + len(text) // 4)
        scanner.scan(member, text)
    found = scanner.result()

    edits: list[tuple[Literal, str]] = []
    for literal in found.dtypes:
        old, new = casts[int(literal.value)]
        edits.append((literal, str(new.script)))
        plan.change("code", where(literal), old.name, new.name)
        if new.size == 2 < old.size:
            plan.find(
                "script-precision",
                "warning",
                where(literal),
                f"The code asked for {old.name} here, and now computes in {new.name}. If it "
                "widened values on purpose, as norms and losses do, its results may now be wrong.",
                "Compare its outputs with the source's. To leave the code alone, convert without "
                "--dtype and cast the module after loading it.",
            )
    for literal in found.devices:
        if literal.value not in ("meta", plan.device):
            edits.append((literal, f'"{plan.device}"'))
            plan.change("code", where(literal), str(literal.value), plan.device)
    for literal in found.cuda_calls if not plan.device.startswith("cuda") else ():
        edits.append((literal, "torch.cpu"))
        plan.change("code", where(literal), "cuda()", "cpu()")
    lines = {
        m: code[m].encode("utf-8", "surrogateescape").split(b"\n")
        for m in {e[0].member for e in edits}
    }
    for literal, text in sorted(edits, key=lambda edit: edit[0][:3], reverse=True):
        line = lines[literal.member][literal.line - 1]
        line = line[: literal.start] + text.encode() + line[literal.end :]
        lines[literal.member][literal.line - 1] = line
    for member, edited in lines.items():
        checkpoint.members[member] = Blob.of(b"\n".join(edited))

    doubts = [
        (where(literal), literal.value) for literal in sorted(found.uncertain, key=lambda u: u[:3])
    ]
    doubts += [(at, value) for key, at, value in held if key in found.attributes]
    for at, value in doubts:
        if isinstance(value, str) and value.partition(":")[0] == plan.device:
            continue
        meaning = casts[value][0].name if isinstance(value, int) else "a dtype or a device"
        if isinstance(value, str) and is_accelerator_name(value):
            value, meaning = f'"{value}"', "a device"
        plan.find(
            "script-literal",
            "blocker",
            at,
            f"The {value} here may mean {meaning}, but no operator's signature makes that certain.",
            "Script or trace the model again in float32 on the CPU, or take only its weights with "
            "--state-dict. --best-effort writes the file with this left as it is.",
        )
    for literal in found.devices + found.cuda_calls if plan.target.is_accelerator else ():
        if literal.value != "meta":
            plan.find(
                "script-device",
                "note",
                where(literal),
                "The code names a fixed device here: it will use the CPU wherever the model is.",
                'If that mixes devices, use ckptconv.load(path, "mps", weights_only=False), '
                "which writes the device into the code.",
            )
    return bool(found.dtypes)


def _suspect_attributes(
    plan: Plan, checkpoint: Checkpoint, path: str
) -> tuple[list[_Held], list[tuple[str, float]]]:
    """The values that may be dtypes or devices, and each attribute's extreme floats.

    A dtype attribute is saved as a bare number too, and a device may be a string.
    """
    from .._torchscript.literals import is_accelerator_name

    casts = _casts(plan)
    suspects: list[_Held] = []
    extremes: list[tuple[str, float]] = []
    for site in Walk({path: checkpoint.root}, plan.budget):
        if site.first and is_script_object(site.node):
            for name, held in values_of(attributes(site.node)).items():
                at, values = join(site.path, name), list(_scalars(plan, held))
                plan.budget.spend(text=len(at))
                for value in dict.fromkeys(v for v in values if not isinstance(v, float)):
                    if is_accelerator_name(value) if isinstance(value, str) else value in casts:
                        suspects.append(((name, type(value), value is not held), at, value))
                sizes = [abs(v) for v in values if type(v) is float and 0 < abs(v) < math.inf]
                if sizes:
                    extremes += (at, min(sizes)), (at, max(sizes))
    return suspects, extremes


def _scalars(plan: Plan, root: Node) -> Iterator[int | float | str]:
    """The numbers and strings in a value, through lists, tuples and dicts."""
    stack, seen = [root], set()
    while stack:
        node = stack.pop()
        if type(node) in (int, float, str):
            yield node
        elif type(node) is Call and node.name.startswith("torch.jit._pickle."):  # a typed container
            stack += [arg for arg in node.args[:1] if isinstance(arg, list)]
        elif isinstance(node, list) and id(node) not in seen:
            seen.add(id(node))
            plan.budget.spend(steps=len(node))
            stack += node[1::2] if type(node) is Dict else node


def _leave_out_traced_inputs(plan: Plan, checkpoint: Checkpoint) -> None:
    """A trace records its example inputs' shapes, dtypes and devices, but not their values."""
    if _TRACED_INPUTS + ".pkl" in checkpoint.members and checkpoint is plan.checkpoint:
        plan.omitted.append(_TRACED_INPUTS + ".pkl")
    for name in [name for name in checkpoint.members if name.startswith(_TRACED_INPUTS)]:
        del checkpoint.members[name]


def _leave_out_bytecode(plan: Plan, checkpoint: Checkpoint, path: str) -> None:
    stale = [name for name in checkpoint.members if name.startswith(_MOBILE)]
    for name in stale:
        del checkpoint.members[name]
    if stale:
        plan.omitted += stale
        plan.find(
            "mobile-bytecode",
            "warning",
            path,
            "The bytecode for torch's mobile interpreter cannot be rewritten, and is left out.",
            "Load the output with torch.jit.load; _save_for_lite_interpreter makes it again.",
        )
