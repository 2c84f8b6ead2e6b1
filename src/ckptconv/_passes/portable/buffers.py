"""Tensors that `model.to(device)` leaves behind, and --register-buffers."""

from __future__ import annotations

from collections import Counter

from ..._checkpoint.structure import (
    TABLES,
    attributes,
    class_of,
    entries,
    fields,
    is_module,
    remove_entries,
    set_members,
    tensor_in,
    values_of,
)
from ..._checkpoint.tensors import AnyTensor, Tensor
from ..._checkpoint.walk import Site, is_container, join
from ..._pickles.nodes import Call, Dict, Global, Node, Tuple
from ..conversion import Conversion, first_sites
from .devices import is_rng_state

_UNSAVED = "_non_persistent_buffers_set"
_YOLO_MODULES = ("models.yolo.", "ultralytics.nn.modules.")
_IN_CODE = "move it in code"
_IN_CONTAINER = "move the tensors of this list or dict in code"
_HIDDEN = "move it in code, as its class keeps it from being a buffer"
_BY_FLAG = "convert with --register-buffers"
_ERROR = '"Placeholder storage has not been allocated on MPS device"'
_ITEMS_SEARCHED = 1000  # for tensors, in each list or dict


def _modules(conversion: Conversion) -> list[tuple[Site, Dict]]:
    with_state = (site for site in conversion.inventory.calls if site.node.steps)
    sites = (site for site in first_sites(with_state) if is_module(site.node))
    return [(site, state) for site in sites if (state := attributes(site.node)) is not None]


def unregistered_tensors(conversion: Conversion) -> None:
    modules = _modules(conversion)
    parameters = {
        tensor_in(value)
        for _, state in modules
        for value in values_of(entries(values_of(state).get("_parameters"))).values()
    }
    tables = Counter(id(values_of(state).get("_buffers")) for _, state in modules)
    for site, state in modules:
        if not (movable := _movable_attributes(conversion, site, state, parameters)):
            continue
        paths = [join(site.path, name) for name in movable]
        # Shallow copies of a module share one table, where their attributes would collide.
        alone = tables[id(values_of(state).get("_buffers"))] == 1
        if conversion.options.register_buffers and alone and _register(state, movable):
            for path in paths:
                conversion.change("buffer", path, "attribute", "non-persistent buffer")
                _note_new_buffer(conversion, path, class_of(site.node))
        else:
            advice = _IN_CODE if conversion.options.register_buffers else _BY_FLAG
            for path in paths:
                _note(conversion, path, advice)


def _movable_attributes(
    conversion: Conversion, module: Site, state: Dict, parameters: set[AnyTensor | None]
) -> list[str]:
    """The names of the tensors that could become buffers. Any that could not are reported."""

    def is_left_behind(node: Node, path: str) -> bool:
        tensor = tensor_in(node)
        return tensor is not None and tensor not in parameters and not is_rng_state(tensor, [path])

    movable = []
    for name, value in values_of(state).items():
        if name in TABLES or (not is_container(value) and type(value) is not Tensor):
            continue
        path = join(module.path, name)
        if not is_left_behind(value, path):
            items = value if isinstance(value, list) else entries(value) or []
            if any(is_left_behind(item, path) for item in items[:_ITEMS_SEARCHED]):
                _note(conversion, path, _IN_CONTAINER)
        elif _is_hidden_by_class(class_of(module.node), name):
            _note(conversion, path, _HIDDEN)
        else:
            movable.append(name)
    return movable


def _is_hidden_by_class(cls: str, name: str) -> bool:
    """Python finds a class's own attribute before a buffer. YOLO's heads set `stride = None`."""
    is_head = cls.startswith(_YOLO_MODULES) and not cls.endswith("Model")
    return is_head and name in ("stride", "strides", "anchors")


def _note_new_buffer(conversion: Conversion, path: str, cls: str) -> None:
    if not cls.startswith("torch.nn."):
        conversion.find(
            "buffer-may-be-hidden",
            path,
            "This is now a buffer. If the module's class body sets an attribute of the same name, "
            "Python will find that one instead.",
        )


def _note(conversion: Conversion, path: str, advice: str) -> None:
    if not conversion.target.is_accelerator:
        return
    conversion.find(
        "unregistered-tensor",
        path,
        'This attribute is not a buffer, so model.to("mps") leaves it on the CPU. If the model '
        f"uses it, that gives {_ERROR}.",
        then=advice,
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
    remove_entries(state, {slots[name] for name in (*names, _UNSAVED) if name in slots})
    state += _UNSAVED, Call(Global("builtins", "set"), Tuple([[*members, *names]]))
    return True
