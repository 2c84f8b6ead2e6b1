"""Rewrites the dtype and device literals in TorchScript code."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from .. import _dtypes as dtypes
from .._checkpoint.model import Checkpoint
from .._checkpoint.structure import attributes, is_script_object, values_of
from .._checkpoint.walk import Walk, join
from .._dtypes import DType
from .._pickles.nodes import Call, Dict, Node
from .._streaming.blobs import Blob
from .._torchscript.classes import code_members
from .plan import Plan

_MOBILE = "bytecode"
_TRACED_INPUTS = "traced_inputs"


def _casts(plan: Plan) -> dict[int, tuple[DType, DType]]:
    casts = dict(plan.target.casts)
    if wanted := plan.options.wanted_dtype:
        casts |= {d: wanted for d in dtypes.ALL if d.kind == "float" and d is not wanted}
    return {old.script: (old, new) for old, new in casts.items() if old.script}


def rewrite_script(plan: Plan, checkpoint: Checkpoint, path: str) -> None:
    from .._torchscript.literals import Literal, Scanner, is_accelerator_name

    def where(literal: Literal) -> str:
        return f"{path}{':' if path else ''}{literal.member}:{literal.line}"

    _leave_out_bytecode(plan, checkpoint, path)
    _leave_out_traced_inputs(plan, checkpoint)
    casts, code = _casts(plan), dict(code_members(checkpoint))
    scanner = Scanner({number: new.script for number, (_, new) in casts.items()})
    held = list(_suspect_attributes(plan, checkpoint, path, casts))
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


def _suspect_attributes(
    plan: Plan, checkpoint: Checkpoint, path: str, numbers: Collection[int]
) -> Iterator[tuple[tuple[str, type, bool], str, int | str]]:
    """TorchScript saves a dtype attribute as a bare number too, and a device may be a string."""
    from .._torchscript.literals import is_accelerator_name

    for site in Walk({path: checkpoint.root}, plan.budget):
        if site.first and is_script_object(site.node):
            for name, held in values_of(attributes(site.node)).items():
                for value in dict.fromkeys(_scalars(plan, held)):
                    if is_accelerator_name(value) if isinstance(value, str) else value in numbers:
                        yield (name, type(value), value is not held), join(site.path, name), value


def _scalars(plan: Plan, root: Node) -> Iterator[int | str]:
    """The integers and strings in a value, through lists, tuples and dicts."""
    stack, seen = [root], set()
    while stack:
        node = stack.pop()
        if type(node) is int or type(node) is str:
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
