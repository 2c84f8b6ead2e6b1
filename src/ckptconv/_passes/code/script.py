"""Makes TorchScript's code agree with its tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..._checkpoint.checkpoint import Checkpoint
from ..._checkpoint.structure import attributes, is_script_object, values_of
from ..._checkpoint.walk import Walk, join
from ..._pickles.nodes import Call, Dict, Node
from ..._torchscript.classes import code_members
from ..conversion import Conversion, first_sites
from .script_numbers import check_range, floats_in
from .script_operators import check_operators

_MOBILE = "bytecode"
_TRACED_INPUTS = "traced_inputs"

if TYPE_CHECKING:
    from .script_literals import Held


def rewrite_scripts(conversion: Conversion) -> None:
    """The checkpoint's own code, and that of each archive that it holds."""
    archives = first_sites(conversion.inventory.archives)
    held = [(site.node.checkpoint, site.path) for site in archives]
    for checkpoint, path in [(conversion.checkpoint, ""), *held]:
        if checkpoint.format.has_code:
            _rewrite_script(conversion, checkpoint, path)


def _rewrite_script(conversion: Conversion, checkpoint: Checkpoint, path: str) -> None:
    from .script_literals import rewrite_literals  # its scanner is slow to import

    _leave_out_traced_inputs(conversion, checkpoint)
    prefix, code = f"{path}:" if path else "", dict(code_members(checkpoint))
    held, numbers = _suspect_attributes(conversion, checkpoint, path)
    retyped = rewrite_literals(conversion, checkpoint, prefix, code, held)
    for member, text in code.items():
        numbers += floats_in(conversion, prefix + member, text)
        check_operators(conversion, prefix + member, text)
    check_range(conversion, numbers, narrowed=retyped or bool(conversion.casts))


def _suspect_attributes(
    conversion: Conversion, checkpoint: Checkpoint, path: str
) -> tuple[list[Held], list[tuple[str, float]]]:
    """The values that may be dtypes or devices, and each attribute's extreme floats.

    A dtype attribute is saved as a bare number too, and a device may be a string.
    """
    from ..._torchscript.literals import is_accelerator_name
    from .script_literals import Held

    casts = {old.script for old in conversion.named_casts}

    def is_suspect(value: int | str) -> bool:
        return is_accelerator_name(value) if isinstance(value, str) else value in casts

    suspects: list[Held] = []
    extremes: list[tuple[str, float]] = []
    for site in Walk({path: checkpoint.root}, conversion.budget):
        if not (site.first and is_script_object(site.node)):
            continue
        for name, held in values_of(attributes(site.node)).items():
            at, values = join(site.path, name), list(_scalars(conversion, held))
            conversion.budget.spend(text=len(at))
            for value in dict.fromkeys(v for v in values if not isinstance(v, float)):
                if is_suspect(value):
                    suspects.append(Held((name, type(value), value is not held), at, value))
            sizes = [abs(v) for v in values if type(v) is float and 0 < abs(v) < math.inf]
            if sizes:
                extremes += (at, min(sizes)), (at, max(sizes))
    return suspects, extremes


def _scalars(conversion: Conversion, root: Node) -> Iterator[int | float | str]:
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
            conversion.budget.spend(steps=len(node))
            stack += node[1::2] if type(node) is Dict else node


def _leave_out_traced_inputs(conversion: Conversion, checkpoint: Checkpoint) -> None:
    """A trace records its example inputs' shapes, dtypes and devices, but not their values."""
    if _TRACED_INPUTS + ".pkl" in checkpoint.members and checkpoint is conversion.checkpoint:
        conversion.omitted.append(_TRACED_INPUTS + ".pkl")
    for name in [name for name in checkpoint.members if name.startswith(_TRACED_INPUTS)]:
        del checkpoint.members[name]


def check_bytecode(conversion: Conversion) -> None:
    """Mobile bytecode repeats the code and names storages by key, so any rewrite makes it stale."""
    archives = (site.node for site in conversion.inventory.archives)
    rewritten = [conversion.checkpoint, *(each.checkpoint for each in archives if each.changed)]
    for checkpoint in rewritten:
        stale = [name for name in checkpoint.members if name.startswith(_MOBILE)]
        if not stale:
            continue
        is_wanted = not (conversion.loads or conversion.options.format)
        if is_wanted and not conversion.changes and conversion.part.original is not None:
            conversion.is_verbatim = True
            conversion.omitted.clear()
            return
        for name in stale:
            del checkpoint.members[name]
        conversion.omitted += stale
        if is_wanted:
            message = "Its bytecode for torch's mobile interpreter cannot be made to match."
            conversion.find("mobile-bytecode", "", message)
