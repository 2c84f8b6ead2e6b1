"""Rewrites the pickled names that tie a file to one machine: types and paths."""

from __future__ import annotations

import pickle
from functools import cached_property

from ..._checkpoint.dialect import DillType
from ..._checkpoint.structure import Role, attributes, class_of, device_of, is_module, set_members
from ..._checkpoint.walk import Site
from ..._pickles.nodes import Call, FrozenSet, Global, Node, Tuple, text_of
from ..._tables import dtypes
from ..._tables.findings import NOTE
from ..conversion import Conversion

_TYPE_MODULES = ("torch", "torch.cuda", "torch.sparse", "torch.cuda.sparse")
_GENERATORS = ("torch._C.Generator", "torch.Generator")


class Values:
    """Replaces pickled values, where loading will not notice."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._made: dict[int, Node] = {}  # so that what was one object stays one

    @cached_property
    def _fixed(self) -> set[int]:
        inventory = self._conversion.inventory
        generators = (site.node for site in inventory.calls if class_of(site.node) in _GENERATORS)
        return _hashed_holders(inventory.keys) | {id(node.args) for node in generators}

    @cached_property
    def _enums(self) -> dict[int, Site]:
        calls = reversed(self._conversion.inventory.calls)
        return {id(holder): site for site in calls for holder in _enum_holders(site.node)}

    def is_fixed(self, site: Site) -> bool:
        """Two keys could become equal, and a generator's state fits only its own device."""
        return site.role is Role.KEY or id(site.holder) in self._fixed

    def may_replace(self, site: Site) -> bool:
        return not self.is_fixed(site) and id(site.holder) not in self._enums

    def replace(self, site: Site, kind: str, old: str, new: str, node: Node) -> None:
        if kind == "class" or self.may_replace(site):
            self._conversion.replace(site, self._made.setdefault(id(site.node), node))
            self._conversion.change(kind, site.path, old, new)
        elif not self.is_fixed(site):
            self._report_enum(site, old, new)

    def _report_enum(self, site: Site, old: str, new: str) -> None:
        message = f"This {old} must stay: it may be an Enum's value, which loading looks up."
        if self._enums[id(site.holder)].role is Role.PLAIN:
            self._conversion.find("enum-value", site.path, message, value=new)
        else:  # no module holds it
            advice = f"If the code uses it on tensors, choose the member for {new} after loading."
            self._conversion.find("enum-value", site.path, message, NOTE, advice)


def rewrite_names(conversion: Conversion) -> None:
    values = Values(conversion)
    for site in conversion.inventory.names:
        if site.role is Role.INNER and type(site.parent) is Call and site.node is site.parent.func:
            continue  # what is called is rewritten with its call, below
        if (found := portable_name(site.node, conversion)) is not None:
            kind, new = found
            _check_tensor_type(conversion, site)
            values.replace(site, kind, _spelling(site.node), new.full, new)
    for site in conversion.inventory.calls:
        call = site.node
        if isinstance(call.func, Global) and (found := portable_name(call.func, conversion)):
            kind, new = found
            conversion.change(kind, site.path, _spelling(call.func), new.full)
            if call.func.name == "WindowsPath":
                call.args = Tuple((text_of(part) or "").replace("\\", "/") for part in call.args)
            call.func = new


def _check_tensor_type(conversion: Conversion, site: Site) -> None:
    """`self.Tensor = torch.cuda.FloatTensor` was once the way to make tensors on the GPU."""
    name = site.node.full
    is_cuda_type = name.startswith("torch.cuda.") and name.endswith("Tensor")
    if is_cuda_type and site.role is Role.PLAIN and conversion.target.is_accelerator:
        message = f"This module keeps {name} to make tensors with, and MPS has no such type."
        conversion.find("fixed-device", site.path, message)


def _enum_holders(call: Call) -> list[Node]:
    """A member of an Enum is pickled as its class called on its value, or as getattr of a name."""
    if call.name == "builtins.getattr":
        return [call.args]
    if call.how != pickle.REDUCE or len(call.args) != 1 or call.steps:
        return []
    is_class = call.name.rpartition(".")[2].lstrip("_")[:1].isupper()
    return [call.args, *(v for v in call.args if isinstance(v, list))] if is_class else []


def _spelling(name: Global) -> str:
    return f"dill's {name.name}" if type(name) is DillType else name.full


def portable_name(name: Global, conversion: Conversion) -> tuple[str, Global] | None:
    """The kind of change, and the name to use instead."""
    if type(name) is DillType:
        return "class", Global(name.module, name.name)
    if name.module in ("pathlib", "pathlib._local"):
        new = Global("pathlib", "Path" if name.name == "WindowsPath" else name.name)
        return ("class", new) if new.full != name.full else None
    if name.module not in _TYPE_MODULES:
        return None
    if (dtype := dtypes.BY_GLOBAL.get(name.full)) is not None:
        cast = None if dtype.is_float8 else conversion.target.casts.get(dtype)
        return ("type", Global("torch", cast.name)) if cast else None
    dtype = dtypes.BY_TENSOR_TYPE.get(name.name) or dtypes.BY_STORAGE.get(name.name)
    if dtype is None:
        return None
    stem = conversion.target.casts.get(dtype, dtype).storage
    suffix = "Tensor" if name.name.endswith("Tensor") else "Storage"
    new = Global(name.module.replace(".cuda", ""), f"{stem}{suffix}")
    return ("type", new) if new.full != name.full else None


def _hashed_holders(keys: list[Node]) -> set[int]:
    """The containers whose contents may decide whether two keys are equal."""
    holders: set[int] = set()
    stack = list(keys)
    while stack:
        node = stack.pop()
        if id(node) in holders:
            continue
        if type(node) in (Tuple, FrozenSet):
            holders.add(id(node))
            stack += node
        elif type(node) is Call and not is_module(node):
            holders.add(id(node))
            stack += [node.args, *set_members(node)]
            if (state := attributes(node)) is not None and id(state) not in holders:
                holders.add(id(state))
                stack += state
    return holders


def check_generators(conversion: Conversion) -> None:
    usable = ("cpu", conversion.target.name, conversion.device.partition(":")[0])
    for site in conversion.inventory.calls:
        if site.node.args and class_of(site.node) in _GENERATORS:
            device = device_of(site.node.args[0]) or "cpu"
            if device.partition(":")[0] not in usable:
                message = f"This random generator lives on {device}, and its state fits no other."
                conversion.find("device-generator", site.path, message)
