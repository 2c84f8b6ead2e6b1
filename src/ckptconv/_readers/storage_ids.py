"""The persistent ids by which a pickle names its storages."""

from __future__ import annotations

import re

from .._checkpoint.dialect import storage_type
from .._checkpoint.tensors import Storage
from .._errors import damaged, unsupported
from .._pickles.nodes import Global, Node, Tuple, text_of

_PRINTED = re.compile(
    r"\('storage', <class 'torch\.(?:\w+\.)?(\w+)'>, '(\w+)', '([\w:]+)', (\d{1,18})(, None)?\)"
)


def as_tuple(identifier: Node) -> Node:
    """Protocol 0 can only write an id's printed form, which torch itself cannot read back."""
    if type(identifier) is not str:
        return identifier
    match = _PRINTED.fullmatch(identifier)
    if match is None and identifier.startswith("('module', <class "):
        raise unsupported("it is a whole module in protocol 0, which mangles its class names")
    if match is None:
        return identifier
    name, key, location, size, no_view = match.groups()
    fields = ["storage", Global("torch", name), key, location, int(size)]
    return Tuple([*fields, None] if no_view else fields)


def count(node: Node) -> int:
    if type(node) is not int or not 0 <= node < 1 << 58:
        raise damaged("a storage has a negative or invalid size")
    return node


def key_of(node: Node) -> str:
    key = str(node) if type(node) is int and abs(node) < 1 << 64 else text_of(node)
    if key is None:
        raise damaged("a storage has no valid key")
    return key


def window(base: Storage, offset: Node, size: Node) -> Storage:
    """Old versions of torch could save a storage that was a part of another."""
    if base.window or (count(offset) + count(size)) * base.dtype.size > base.size:
        raise damaged("a view reaches outside its storage")
    view = Storage(base.dtype, size * base.dtype.size, base.location)
    view.window = base, offset
    return view


class StorageTable:
    """Resolves `("storage", class, key, location, count)`. As in torch, a key's first id wins."""

    def __init__(self) -> None:
        self.storages: dict[str, Storage] = {}

    def __call__(self, identifier: Node) -> Storage:
        if type(identifier) is not Tuple:
            identifier = as_tuple(identifier)
        if type(identifier) is not Tuple or len(identifier) != 5:
            raise unsupported("its pickle has a persistent id that is not one of torch's")
        tag, cls, key, location, elements = identifier
        if tag != "storage" and text_of(tag) != "storage":
            raise unsupported("its pickle has a persistent id that is not a storage")
        if type(key) is not str:
            key = key_of(key)
        known = self.storages.get(key)
        if known is not None and known.size:
            return known
        dtype, untyped = storage_type(cls)
        storage = Storage(dtype, count(elements) * dtype.size, text_of(location) or "cpu")
        storage.untyped = untyped
        if known is None:
            self.storages[key] = storage
        elif storage.size:  # only empty storages may be saved under several dtypes
            raise damaged(f"the storage {key} has two different sizes")
        return storage
