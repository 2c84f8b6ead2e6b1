"""Rewrites the pickled values that tie a file to one machine: devices, types and paths."""

from __future__ import annotations

import pickle
import re

from .._checkpoint.dialect import DillType
from .._checkpoint.structure import (
    Role,
    attributes,
    class_of,
    device_of,
    is_module,
    set_members,
)
from .._checkpoint.walk import Site
from .._pickles.nodes import Call, FrozenSet, Global, Node, Tuple, text_of
from .._tables import dtypes
from .conversion import Conversion

_DEVICE_TEXT = re.compile(r"(cuda|xla|hpu|xpu|npu)(:\d+)?|torch\.cuda\.\w+(Tensor|Storage)")
_TYPE_MODULES = ("torch", "torch.cuda", "torch.sparse", "torch.cuda.sparse")
_GENERATORS = ("torch._C.Generator", "torch.Generator")


def rewrite_values(conversion: Conversion) -> None:
    frozen = _hashed_holders(conversion.inventory.keys) | _check_generators(conversion)
    looked_up = {
        id(holder) for site in conversion.inventory.calls for holder in _enum_holders(site.node)
    }
    made: dict[int, Node] = {}  # so that what was one object stays one

    def replace(site: Site, kind: str, old: str, new: str, node: Node) -> None:
        if kind != "class" and (site.role is Role.KEY or id(site.holder) in frozen):
            return  # two keys could become equal, and one entry would be lost
        if kind != "class" and id(site.holder) in looked_up:
            conversion.find(
                "enum-value",
                site.path,
                f"This {old} was left alone: it may be an Enum's value, which loading looks up.",
                value=new,
            )
            return
        conversion.replace(site, made.setdefault(id(site.node), node))
        conversion.change(kind, site.path, old, new)

    for site in conversion.inventory.names:
        if site.role is Role.INNER and type(site.parent) is Call and site.node is site.parent.func:
            continue  # what is called is rewritten with its call, below
        if (found := portable_name(site.node, conversion)) is not None:
            replace(site, found[0], _spelling(site.node), found[1].full, found[1])
    for site in conversion.inventory.calls:
        call = site.node
        device = device_of(call)
        if device is not None and device != "meta" and device != conversion.device:
            new = Call(call.func, Tuple([conversion.device]))
            replace(site, "device", device, conversion.device, new)
        elif isinstance(call.func, Global) and (found := portable_name(call.func, conversion)):
            conversion.change(found[0], site.path, _spelling(call.func), found[1].full)
            if call.func.name == "WindowsPath":
                call.args = Tuple((text_of(part) or "").replace("\\", "/") for part in call.args)
            call.func = found[1]
    for site in conversion.inventory.strings:
        if device_of(site.parent) is not None:
            continue
        text = text_of(site.node) if len(site.path) < 1000 else None
        if text and site.role is not Role.KEY and _DEVICE_TEXT.fullmatch(text):
            conversion.find(
                "device-string",
                site.path,
                f'This is the string "{text}". It was left alone, as only the code knows its use.',
            )


def _enum_holders(call: Call) -> list[Node]:
    """A member of an Enum is pickled as its class called on its value, and nothing more."""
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


def _check_generators(conversion: Conversion) -> set[int]:
    """A generator's state fits only its own device, so that device must not be rewritten."""
    holders = set()
    for site in conversion.inventory.calls:
        if site.node.args and class_of(site.node) in _GENERATORS:
            holders.add(id(site.node.args))
            device = device_of(site.node.args[0]) or "cpu"
            if device.partition(":")[0] not in (
                "cpu",
                conversion.target.name,
                conversion.device.split(":")[0],
            ):
                conversion.find(
                    "device-generator",
                    site.path,
                    f"This random generator lives on {device}, and its state fits no other device.",
                )
    return holders
