"""What `state_dict()` would call a checkpoint's weights."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._errors import OptionError
from .._pickles.nodes import Dict, Node, text_of
from .._tables import limits
from .choice import Place, Search, is_whole_module, other_entries
from .structure import (
    attributes,
    class_of,
    compiled_module,
    entries,
    is_module,
    is_script_object,
    module_versions,
    set_members,
    tensor_in,
    values_of,
)
from .tensors import AnyTensor
from .walk import join, key_text

_QUOTED = re.compile(r'\[("(?:[^"\\]|\\.)*")\]')
# Names that come from inside a module or a tensor, where state_dict() would have had one entry.
_INTERNAL = re.compile(
    r"(^|\.)(_(parameters|buffers|modules|extra_state)\.|_packed_params\.\d+$|_values$)"
)
_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
_PACKED_MODULES = ("torch.ao.nn.quantized", "torch.nn.quantized", "torch.ao.nn.intrinsic.quantized")

ScriptFields = Callable[[str], list[str]]  # a TorchScript class's parameters, then its buffers


@dataclass
class Weights:
    path: str  # where they were found
    tensors: dict[str, AnyTensor] = field(default_factory=dict)
    rivals: list[str] = field(default_factory=list)  # other places that could have been meant
    merged: list[str] = field(default_factory=list)  # networks that keep their paths as prefixes
    uncertain: list[str] = field(default_factory=list)  # objects whose code shapes their keys
    packed: list[str] = field(default_factory=list)  # quantized modules, whose weights are missing
    other_values: list[str] = field(default_factory=list)  # passed over, and not tensors

    def add(self, name: str, tensor: AnyTensor) -> None:
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise OptionError(
                "name-collision",
                f"Two different tensors would both be named {name}. Leave one out with --drop, "
                "or choose a part with --select.",
            )


def find_weights(
    root: Node, path: str, search: Search, script: ScriptFields, descend: bool = True
) -> Weights:
    place = search.choose(path) if descend else Place(path, search.opened(root), [], [])
    weights, node = Weights(place.path, rivals=place.rivals), place.node
    weights.other_values += place.passed_over
    items = entries(node)
    if is_whole_module(node):
        _add_module(weights, node, script)
    elif items is not None and all(tensor_in(value) is not None for value in items[1::2]):
        _add_state_dict(weights, items)
    else:
        _add_every_tensor(weights, node, search, leave_optimizers=descend)
        networks = search.networks(node) if descend else []
        weights.merged = [join(place.path, name) for name in networks]
    if module_versions(node) is not None:
        weights.other_values.append(join(place.path, "_metadata"))
    return weights


def _add_state_dict(weights: Weights, items: Dict) -> None:
    for at, value in enumerate(items[1::2]):
        if (tensor := tensor_in(value)) is not None:
            weights.add(key_text(items[2 * at], at), tensor)


def _add_every_tensor(weights: Weights, node: Node, search: Search, leave_optimizers: bool) -> None:
    """Name each tensor by its path. An optimizer's are taken only if there are no others."""
    items, lone_name = entries(node), weights.path.rpartition(".")[2]
    sites = list(search.tensors(node, optimizers=False)) if leave_optimizers else []
    for site, tensor in sites or search.tensors(node):
        if site.holder is items:
            weights.add(key_text(items[site.at - 1], site.at // 2), tensor)
            continue
        weights.add(unquoted(site.path or lone_name) or "tensor", tensor)
        if _INTERNAL.search(site.path):
            weights.uncertain.append(join(weights.path, site.path))
    weights.other_values += other_entries(weights.path, node, node)


def unquoted(path: str) -> str:
    """A path with its quoted keys written like any other."""
    if '["' not in path:
        return path
    plain = _QUOTED.sub(lambda match: "." + _key(match[1]), path)
    return plain[1:] if _QUOTED.match(path) else plain


def _key(quoted: str) -> str:
    try:
        return str(json.loads(quoted))
    except ValueError:
        return quoted[1:-1]


class _Members(NamedTuple):
    saved: dict[str, Node]  # a module's parameters and persistent buffers
    children: dict[str, Node]
    certain: bool  # whether its state_dict() would have just these


def _members(node: Node, script: ScriptFields) -> _Members:
    if (inner := compiled_module(node)) is not None:
        return _Members({}, {"_orig_mod": inner}, True)
    state = values_of(attributes(node))
    if is_script_object(node):
        saved = {name: state.get(name) for name in script(class_of(node))}
        return _Members(saved, {k: v for k, v in state.items() if is_script_object(v)}, bool(state))
    unsaved = {text_of(name) for name in set_members(state.get("_non_persistent_buffers_set"))}
    buffers = values_of(entries(state.get("_buffers")))
    saved = values_of(entries(state.get("_parameters")))
    saved |= {name: buffer for name, buffer in buffers.items() if name not in unsaved}
    hooked = any(entries(state.get(name)) for name in _HOOKS)
    certain = is_module(node) and not hooked and not class_of(node).startswith(_PACKED_MODULES)
    certain &= all(v is None or tensor_in(v) is not None for v in saved.values())  # lazy ones
    return _Members(saved, values_of(entries(state.get("_modules"))), certain)


def _add_module(weights: Weights, root: Node, script: ScriptFields) -> None:
    """Shared modules appear under every name, so this has no visited set, only a budget."""
    members: dict[int, _Members] = {}
    names, characters = limits.STATE_DICT_NAMES, limits.PATH_CHARACTERS
    inside: set[int] = set()
    stack: list[tuple[str | None, Node]] = [("", root)]  # a prefix of None leaves the node
    while stack:
        prefix, node = stack.pop()
        if prefix is None:
            inside.remove(id(node))
            continue
        if id(node) in inside:
            continue
        if id(node) not in members:
            members[id(node)] = _members(node, script)
        saved, children, certain = members[id(node)]
        names -= 1 + len(saved) + len(children)
        characters -= (len(saved) + len(children)) * len(prefix)
        characters -= sum(map(len, saved)) + sum(map(len, children))
        if names < 0 or characters < 0:
            raise limits.exceeded("its shared modules would give a state dict too many names")
        if not certain:
            weights.uncertain.append(join(weights.path, prefix.rstrip(".")))
        if class_of(node).startswith(_PACKED_MODULES) and not saved:
            weights.packed.append(join(weights.path, prefix.rstrip(".")))
        for name, value in saved.items():
            if (tensor := tensor_in(value)) is not None:
                weights.add(prefix + name, tensor)
        inside.add(id(node))
        stack.append((None, node))
        stack += [(f"{prefix}{k}.", v) for k, v in reversed(children.items()) if v is not None]
