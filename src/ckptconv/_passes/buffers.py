"""Tensors that `model.to(device)` leaves behind, and --register-buffers."""

from __future__ import annotations

from .._checkpoint.structure import (
    attributes,
    entries,
    fields,
    is_module,
    set_members,
    tensor_in,
    values_of,
)
from .._checkpoint.tensors import AnyTensor
from .._checkpoint.walk import Site, join
from .._pickles.nodes import Call, Dict, Global, Node, Tuple
from .devices import is_rng_state
from .plan import Plan

_UNSAVED = "_non_persistent_buffers_set"
_ERROR = '"Placeholder storage has not been allocated on MPS device"'


def _modules(plan: Plan) -> list[tuple[Site, Dict]]:
    found = {id(site.node): site for site in reversed(plan.index.calls) if site.node.steps}
    sites = (site for site in reversed(found.values()) if is_module(site.node))
    return [(site, state) for site in sites if (state := attributes(site.node)) is not None]


def unregistered_tensors(plan: Plan) -> None:
    modules = _modules(plan)
    parameters = {
        tensor_in(value)
        for _, state in modules
        for value in values_of(entries(values_of(state).get("_parameters"))).values()
    }

    def is_left_behind(node: Node, path: str) -> bool:
        tensor: AnyTensor | None = tensor_in(node)
        return tensor is not None and tensor not in parameters and not is_rng_state(tensor, [path])

    for site, state in modules:
        movable = []
        for name, value in values_of(state).items():
            path = join(site.path, name)
            if is_left_behind(value, path):
                movable.append(name)
            elif (
                plan.target.is_accelerator
                and name not in ("_parameters", "_buffers")
                and isinstance(value, list)
                and any(is_left_behind(item, path) for item in value[:1000])
            ):
                _note(plan, path, "holds tensors in a list or dict", "Move them in code.")
        if plan.options.register_buffers and movable and _register(state, movable):
            for name in movable:
                plan.change("buffer", join(site.path, name), "attribute", "non-persistent buffer")
        elif plan.target.is_accelerator:
            for name in movable:
                advice = "Convert with --register-buffers."
                _note(plan, join(site.path, name), "is a tensor but not a buffer", advice)


def _note(plan: Plan, path: str, what: str, advice: str) -> None:
    plan.find(
        "unregistered-tensor",
        "note",
        path,
        f'This attribute {what}, so model.to("mps") leaves it on the CPU. If the model uses it, '
        f"that gives {_ERROR}.",
        f'{advice} Or load with map_location="mps", which moves every tensor.',
    )


def _register(state: Dict, names: list[str]) -> bool:
    slots = fields(state)
    table = state[slots["_buffers"]] if "_buffers" in slots else None
    added = Dict(node for name in names for node in (name, state[slots[name]]))
    if type(table) is Dict:
        table += added
    elif type(table) is Call and entries(table) is None:
        table.add(added)
    elif (items := entries(table)) is not None:
        items += added
    else:
        return False
    members = set_members(state[slots[_UNSAVED]]) if _UNSAVED in slots else []
    gone = {slots[name] >> 1 for name in (*names, _UNSAVED) if name in slots}
    state[:] = [node for at, node in enumerate(state) if at >> 1 not in gone]
    state += _UNSAVED, Call(Global("builtins", "set"), Tuple([[*members, *names]]))
    return True
