"""Rewrites the dtype and device literals in TorchScript code."""

from __future__ import annotations

from .. import _dtypes as dtypes
from .._checkpoint.model import Checkpoint
from .._checkpoint.structure import attributes, is_script_object, values_of
from .._checkpoint.walk import Walk, join
from .._dtypes import DType
from .._streaming.blobs import Blob
from .._torchscript.classes import code_members
from .plan import Plan

_MOBILE = "bytecode"


def _casts(plan: Plan) -> dict[int, tuple[DType, DType]]:
    casts = dict(plan.target.casts)
    if wanted := plan.options.wanted_dtype:
        casts |= {d: wanted for d in dtypes.ALL if d.kind == "float" and d is not wanted}
    return {old.script: (old, new) for old, new in casts.items() if old.script}


def rewrite_script(plan: Plan, checkpoint: Checkpoint, path: str) -> None:
    from .._torchscript.literals import Literal, Scanner

    def where(literal: Literal) -> str:
        return f"{path}{':' if path else ''}{literal.member}:{literal.line}"

    _leave_out_bytecode(plan, checkpoint, path)
    casts, code = _casts(plan), dict(code_members(checkpoint))
    scanner = Scanner(casts)
    held = _integer_attributes(plan, checkpoint, path, set(casts))
    if not held and not any(map(scanner.may_matter, code.values())):
        return
    for member, text in code.items():
        plan.budget.spend(steps=20 * text.count("\n") + len(text) // 4)
        scanner.scan(member, text)
    found = scanner.result()

    edits: list[tuple[Literal, str]] = []
    for literal in found.dtypes:
        old, new = casts[int(literal.value)]
        edits.append((literal, str(new.script)))
        plan.change("code", where(literal), old.name, new.name)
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
    doubts += [(at, value) for name, at, value in held if name in found.attributes]
    for at, value in doubts:
        meaning = casts[value][0].name if isinstance(value, int) else "a dtype or a device"
        plan.find(
            "script-literal",
            "blocker",
            at,
            f"The {value} here may mean {meaning}, but no operator's signature makes that certain.",
            "Script or trace the model again in float32, or take only its weights with "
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


def _integer_attributes(
    plan: Plan, checkpoint: Checkpoint, path: str, numbers: set[int]
) -> list[tuple[str, str, int]]:
    """TorchScript saves a dtype attribute as a bare number too."""
    return [
        (name, join(site.path, name), value)
        for site in Walk({path: checkpoint.root}, plan.budget)
        if site.first and is_script_object(site.node)
        for name, value in values_of(attributes(site.node)).items()
        if type(value) is int and value in numbers
    ]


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
