"""What is inside a node, and what kind of object it stands for."""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from .._pickles.nodes import Built, Call, Dict, FrozenSet, Global, Node, Set, State, Tuple, text_of
from .checkpoint import Archive, Checkpoint
from .tensors import AnyTensor, Storage, StoragelessTensor, Subclassed, Tensor

_PARAMETER_CALLS = {
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
    "torch.autograd.variable.Variable",
}
_GRAPH_MODULES = (
    "torch.fx.graph_module.reduce_graph_module",
    "torch.fx.graph_module.deserialize_graphmodule",
)
_SET_CALLS = ("builtins.set", "builtins.frozenset")
_BOOKKEEPING = re.compile(
    r"training|_backend|_non_persistent_buffers_set|_is_full_backward_hook"
    r"|_(forward|backward|state_dict|load_state_dict)_(pre_|post_)?hooks(_\w+)?"
    r"|_flat_weights|_flat_weights_names|_flat_weight_refs|_all_weights"  # an RNN's
)
DICT_CLASSES = ("dict", "collections.OrderedDict")


class Role(Enum):
    ITEM = auto()  # of a list or a tuple, or an argument
    ENTRY = auto()  # of a dict
    ATTRIBUTE = auto()  # of an object that is not a module
    PARAMETER = auto()
    BUFFER = auto()
    SUBMODULE = auto()
    PLAIN = auto()  # a module's attribute that is none of those three
    KEY = auto()  # of a dict, or a member of a set
    INNER = auto()  # adds nothing to a path


TABLES = {"_parameters": Role.PARAMETER, "_buffers": Role.BUFFER, "_modules": Role.SUBMODULE}


class Group(NamedTuple):
    """Slots that share a role. A Dict's values have the role, and are labelled by their keys."""

    holder: list[Node]
    role: Role
    skip: Collection[int] = ()


def fields(items: Dict | None) -> dict[str, int]:
    """For each string key, where its value is."""
    if items is None:
        return {}
    keys = [key if type(key) is str else text_of(key) for key in items[::2]]
    found: dict[Node, int] = dict(zip(keys, range(1, len(items), 2), strict=True))
    found.pop(None, None)
    return found


def values_of(items: Dict | None) -> dict[str, Node]:
    if not items:
        return {}
    keys = [key if type(key) is str else text_of(key) for key in items[::2]]
    found: dict[Node, Node] = dict(zip(keys, items[1::2], strict=True))
    found.pop(None, None)
    return found


def entries(node: Node) -> Dict | None:
    """The items of a dict, or of an object that is filled like one."""
    if type(node) is Dict:
        return node
    if type(node) is Call and node.steps:
        return next((step for step in node.steps if type(step) is Dict), None)
    return None


def remove_entries(items: list[Node], slots: Collection[int]) -> None:
    """From a Dict, each value in one of those slots, with its key."""
    items[:] = [node for at, node in enumerate(items) if at not in slots and at + 1 not in slots]


def is_graph_module(node: Node) -> bool:
    """torch.fx pickles a module's state as an argument."""
    is_call = type(node) is Call and node.name in _GRAPH_MODULES
    return is_call and bool(node.args) and type(node.args[0]) is Dict


def state_of(node: Node) -> Node:
    if is_graph_module(node):
        return node.args[0]
    steps = node.steps if isinstance(node, Built) else ()
    return next((step[0] for step in reversed(steps) if type(step) is State), None)


def _split_state(state: Node) -> list[Dict] | None:
    """The usual forms of state: `__dict__`, or that and the slots."""
    if type(state) is Tuple and len(state) == 2:
        if all(part is None or type(part) is Dict for part in state):
            return [part for part in state if part is not None]
    elif (items := entries(state)) is not None and class_of(state) in DICT_CLASSES:
        return [items]
    return None


def attributes(node: Node) -> Dict | None:
    parts = _split_state(state_of(node))
    return parts[0] if parts else None


def class_of(node: Node) -> str:
    if type(node) is not Call:
        return type(node).__name__.lower()
    if node.name in ("copyreg._reconstructor", "copyreg.__newobj__") and node.args:
        return node.args[0].full if isinstance(node.args[0], Global) else "object"
    return node.func.full if isinstance(node.func, Global) else "object"


def set_class(node: Call, name: str) -> None:
    module, _, own = name.rpartition(".")
    cls = Global(module, own)
    if isinstance(node.func, Global) and node.func.full == class_of(node):
        node.func = cls
    else:
        node.args = Tuple([cls, *node.args[1:]])


def is_script_object(node: Node) -> bool:
    return type(node) is Call and node.name.startswith("__torch__.")


def is_module(node: Node) -> bool:
    return _is_module_state(fields(attributes(node)))


def members(node: Node) -> dict[str, Node]:
    """What a dict or an object holds, by name."""
    return values_of(entries(node)) or values_of(attributes(node))


def is_bookkeeping(name: str) -> bool:
    """An attribute that a module's own methods need, and that is none of the model's content."""
    return _BOOKKEEPING.fullmatch(name) is not None


def module_versions(mapping: Node) -> Dict | None:
    """A state dict's `_metadata`, which is keyed by module prefix."""
    return entries(values_of(attributes(mapping)).get("_metadata"))


def compiled_module(node: Node) -> Node:
    """What torch.compile's wrapper holds as `_orig_mod`. It pickles that as an argument."""
    is_wrapper = type(node) is Call and node.name == "torch._dynamo.eval_frame.OptimizedModule"
    return node.args[0] if is_wrapper and node.args else None


def _is_module_state(names: dict[str, int]) -> bool:
    return "_parameters" in names and "_modules" in names


def set_members(node: Node) -> list[Node]:
    if type(node) in (Set, FrozenSet):
        return list(node)
    if class_of(node) in _SET_CALLS and node.args and isinstance(node.args[0], list):
        return list(node.args[0])
    return []


def device_of(node: Node) -> str | None:
    """A `torch.device` as text."""
    if type(node) is not Call or node.name != "torch.device" or not 1 <= len(node.args) <= 2:
        return None
    kind, index = text_of(node.args[0]), node.args[-1]
    return f"{kind}:{index}" if kind and type(index) is int and abs(index) < 1 << 16 else kind


def _wrapped(node: Node) -> Node:
    if type(node) is Subclassed:
        return node.inner
    if type(node) is not Call or node.name not in _PARAMETER_CALLS:
        return None
    state = state_of(node)
    if type(state) is Tuple and len(state) == 5:  # before 0.2: data, grad, hooks and two flags
        return state[0]
    return node.args[0] if node.args else None


def tensor_in(node: Node) -> AnyTensor | None:
    """The tensor that a node stands for, seen through Parameter and the like."""
    for _ in range(4):
        if type(node) is Tensor or type(node) is StoragelessTensor:
            return node
        node = _wrapped(node)
    return None


def roots(checkpoint: Checkpoint) -> dict[str, Node]:
    """Each pickle's root by its label; the main one has none."""
    return {"" if name == "data" else name: p.root for name, p in checkpoint.pickles.items()}


def groups(node: Node) -> list[Group]:
    """Every slot in a node, in the order of the pickle."""
    kind = type(node)
    if kind is Dict:
        return [Group(node, Role.ENTRY)]
    if kind is list or kind is Tuple:
        return [Group(node, Role.ITEM)]
    if kind is Set or kind is FrozenSet:
        return [Group(node, Role.KEY)]
    if not isinstance(node, Built):
        return []
    found = _call_groups(node) if type(node) is Call else _own_groups(node)
    for step in node.steps:
        if type(step) is State:
            found += _state_groups(node, step)
        elif type(step) in (list, Dict, Set):
            found += groups(step)
        else:
            found.append(Group(step, Role.INNER))
    return found


def _labelled(parts: dict[str, Node]) -> Group:
    return Group(Dict(item for pair in parts.items() for item in pair), Role.ITEM)


def _call_groups(node: Call) -> list[Group]:
    found = [Group([node.func], Role.INNER)] if type(node.func) is not Global else []
    if node.name in _PARAMETER_CALLS:
        found.append(Group(node.args, Role.INNER))
    elif node.args and class_of(node) in _SET_CALLS:
        found += [Group(arg, Role.KEY) for arg in node.args if type(arg) in (list, Tuple)]
    elif (module := compiled_module(node)) is not None:
        found += [_labelled({"_orig_mod": module}), Group(node.args, Role.ITEM, skip=(0,))]
    elif is_graph_module(node):
        found += [*_state_groups(node, node.args), Group(node.args, Role.ITEM, skip=(0,))]
    elif node.args:
        found.append(Group(node.args, Role.ITEM))
    return found + groups(node.kwargs)


def _own_groups(node: Built) -> list[Group]:
    """The slots that a tensor, a storage or an archive has apart from its steps."""
    if type(node) is Tensor:
        parts = {"hooks": node.hooks, "quantizer": node.quantizer}
        return [_labelled(parts)] if node.hooks or node.quantizer else []
    if type(node) is StoragelessTensor:
        return [_labelled(node.components)]
    if type(node) is Subclassed:
        return [Group([node.inner, node.cls], Role.INNER), *_state_groups(node, node.state)]
    if type(node) is Archive:
        others = {label: root for label, root in roots(node.checkpoint).items() if label}
        return [Group(node.top, Role.INNER), _labelled(others)]
    if type(node) is Storage:
        return [Group([node.as_tensor()], Role.INNER)]
    return []


def _state_groups(node: Built, slot: list[Node]) -> list[Group]:
    state = slot[0]
    parts = _split_state(state)
    if parts is None:
        inner = _wrapped(node)
        if inner is not None and type(state) is Tuple and len(state) == 5 and inner is state[0]:
            return [Group(state[:1], Role.INNER), _labelled({"grad": state[1], "hooks": state[2]})]
        return [Group(slot, Role.INNER)]
    found = []
    for part in parts:
        names = fields(part)
        if not _is_module_state(names):
            found.append(Group(part, Role.ATTRIBUTE))
            continue
        tables = {
            names[name]: Group(table, role)
            for name, role in TABLES.items()
            if name in names and (table := entries(part[names[name]])) is not None
        }
        found += [*tables.values(), Group(part, Role.PLAIN, tables)]
    if type(state) is Call:  # an OrderedDict as state may have attributes of its own
        found += [Group(step, Role.INNER) for step in state.steps if step is not parts[0]]
    return found
