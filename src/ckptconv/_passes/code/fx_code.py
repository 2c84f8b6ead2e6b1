"""Rewrites the dtypes and devices in the Python that a torch.fx module is saved with.

The code is parsed and edited as text. It is never compiled or run.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ..._checkpoint.structure import Role, fields, is_graph_module
from ..._checkpoint.walk import Site, Walk
from ..._pickles.nodes import Node, Payload, text_of
from ..._tables import limits
from ..conversion import Conversion, first_sites
from ..portable.remembered import cpu_moves

if TYPE_CHECKING:
    from .fx_literals import Literal

_MAY_MATTER = re.compile(r"(?i)double|float64|complex128|cuda|mps|xla|[chxn]pu")


def rewrite_graph_modules(conversion: Conversion) -> None:
    for site in first_sites(s for s in conversion.inventory.calls if is_graph_module(s.node)):
        body = site.node.args[0]
        slots = fields(body)
        at = slots.get("_code") or slots.get("code")
        if at and _MAY_MATTER.search(code := _text(body[at])):
            conversion.budget.spend(steps=len(code))
            body[at] = _rewritten(conversion, site, code) or body[at]


def _text(node: Node) -> str:
    if type(node) is Payload:
        return node.blob.read_all(limits.SCRIPT_BYTES, "its code").decode("utf-8", "replace")
    return text_of(node) or ""


def _home(conversion: Conversion, module: Site) -> str:
    """Python for the weights' device. Loading traces the code again, which makes it a constant."""
    inside = Walk({"": module.node}, conversion.budget)
    if not conversion.loads and any(site.role is Role.PARAMETER for site in inside):
        return "next(self.parameters()).device"
    return f"torch.device({conversion.home!r})"


def _must_change(conversion: Conversion, literal: Literal, where: str) -> bool:
    if literal.device == "cpu":
        return cpu_moves(conversion, where)
    return literal.device.partition(":")[0] != conversion.home.partition(":")[0]


def _rewritten(conversion: Conversion, module: Site, code: str) -> str | None:
    from .fx_literals import find_literals

    named = conversion.named_casts
    casts = {old: named[old] for old in conversion.target.casts if not old.is_float8}
    literals = find_literals(code, casts, _home(conversion, module))
    conversion.names_gpu |= any(literal.device not in ("", "cpu") for literal in literals)
    edits = []
    for literal in literals:
        where = f"{module.path}:code:{literal.line}".lstrip(":")
        if not _must_change(conversion, literal, where):
            continue
        if literal.new is None:
            message = f"The torch.fx code has {literal.old}, and no edit is certain to be right."
            conversion.find("script-literal", where, message)
        else:
            conversion.change("code", where, literal.old, literal.new)
            edits.append((literal, literal.new.encode()))
    lines = code.encode().split(b"\n")
    for literal, new in reversed(edits):
        line = lines[literal.line - 1]
        lines[literal.line - 1] = line[: literal.start] + new + line[literal.end :]
    return b"\n".join(lines).decode() if edits else None
