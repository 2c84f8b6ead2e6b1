"""Rewrites the dtypes and devices in the Python that a torch.fx module is saved with.

The code is parsed and edited as text. It is never compiled or run.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .._checkpoint.structure import fields, is_graph_module
from .._pickles.nodes import Payload, text_of
from .._tables import limits
from .conversion import Conversion

if TYPE_CHECKING:
    from .._pickles.nodes import Node

_MAY_MATTER = re.compile(r"(?i)double|float64|complex128|cuda|xla|[hxn]pu")
_AGAIN = (
    "Trace the model again in float32 on the CPU, or take only its weights with --state-dict. "
    "--best-effort writes the file with this left as it is."
)


def rewrite_graph_modules(conversion: Conversion) -> None:
    modules = {
        id(s.node): s for s in reversed(conversion.inventory.calls) if is_graph_module(s.node)
    }
    for site in reversed(modules.values()):
        body = site.node.args[0]
        slots = fields(body)
        at = slots.get("_code") or slots.get("code")
        if at and _MAY_MATTER.search(code := _text(body[at])):
            conversion.budget.spend(steps=len(code))
            body[at] = _rewritten(conversion, f"{site.path}:code".lstrip(":"), code) or body[at]


def _text(node: Node) -> str:
    if type(node) is Payload:
        return node.blob.read_all(limits.SCRIPT_BYTES, "its code").decode("utf-8", "replace")
    return text_of(node) or ""


def _rewritten(conversion: Conversion, path: str, code: str) -> str | None:
    from .fx_literals import find_literals

    named = conversion.named_casts
    casts = {old: named[old] for old in conversion.target.casts if not old.is_float8}
    literals = find_literals(code, casts, conversion.device)
    lines = code.encode().split(b"\n")
    for literal in literals:
        where = f"{path}:{literal.line}"
        if literal.new is None:
            message = (
                f"The torch.fx code has {literal.old}, and no edit to that is certain to be right."
            )
            conversion.find("script-literal", where, message, advice=_AGAIN)
            continue
        conversion.change("code", where, literal.old, literal.new)
        if literal.is_device and conversion.target.is_accelerator:
            message = (
                "The code names a fixed device here: it will use the CPU wherever the model is."
            )
            conversion.find("script-device", where, message)
    for literal in reversed(literals):
        if literal.new is not None:
            line = lines[literal.line - 1]
            lines[literal.line - 1] = (
                line[: literal.start] + literal.new.encode() + line[literal.end :]
            )
    return b"\n".join(lines).decode() if literals else None
