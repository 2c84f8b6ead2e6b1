"""Reads the tar format of torch 0.1."""

from __future__ import annotations

import struct

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context, TorchDialect, storage_type
from .._checkpoint.tensors import Storage, Tensor
from .._errors import damaged
from .._pickles.nodes import Global, Node, Tuple, text_of
from .._streaming.blobs import Blob
from .._tables import limits
from .._tables.dtypes import BY_TENSOR_TYPE
from .._tables.formats import TAR
from .storage_ids import count, key_of, window

MEMBERS = {"storages", "tensors", "pickle"}


class _Cursor:
    """A member that mixes pickles with binary fields."""

    def __init__(self, blob: Blob, dialect: TorchDialect, names: set[str]) -> None:
        self._blob = blob
        self._dialect = dialect
        self._names = names
        self._at = 0

    def value(self) -> Node:
        pickle = self._dialect.read(self._blob, self._at)
        self._dialect.budget.spend(steps=50)
        self._names |= pickle.names
        self._at = pickle.end
        return pickle.root

    def take(self, size: int) -> Blob:
        if self._at + size > self._blob.size:
            raise damaged("a member of the tar archive ends early")
        self._at += size
        return self._blob.slice(self._at - size, size)

    def numbers(self, layout: str) -> tuple[int, ...]:
        size = struct.calcsize(layout)
        return struct.unpack(layout, self.take(size).read(0, size))


def _row(node: Node, length: int) -> Tuple:
    if type(node) is not Tuple or len(node) != length:
        raise damaged("a record in the tar archive is not valid")
    return node


def _empty(cls: Node) -> Tensor:
    """A tensor that was never given a size had no storage either."""
    if type(cls) is not Global or cls.name not in BY_TENSOR_TYPE:
        raise damaged("a tensor has no storage")
    location = "cuda" if cls.module == "torch.cuda" else "cpu"
    return Tensor(Storage(BY_TENSOR_TYPE[cls.name], 0, location), 0, (0,), (1,))


def _find(objects: dict[str, Node], key: Node, *kinds: type) -> Node:
    if type(objects.get(key_of(key))) not in kinds:
        raise damaged(f"the storage or tensor {key_of(key)} is missing")
    return objects[key_of(key)]


def _add_storages(objects: dict[str, Node], cursor: _Cursor) -> None:
    for _ in range(count(cursor.value())):
        key, location, cls = _row(cursor.value(), 3)
        dtype = storage_type(cls)[0]
        size = count(cursor.numbers("<q")[0]) * dtype.size
        objects[key_of(key)] = Storage(dtype, size, text_of(location) or "cpu", cursor.take(size))
    views = cursor.value()
    if type(views) is not list:
        raise damaged("a record in the tar archive is not valid")
    for view in views:
        key, base, offset, size = _row(view, 4)
        objects[key_of(key)] = window(_find(objects, base, Storage), offset, size)


def _add_tensors(objects: dict[str, Node], cursor: _Cursor) -> None:
    for _ in range(count(cursor.value())):
        key, storage, cls = _row(cursor.value(), 3)
        rank = cursor.numbers("<i4x")[0]
        if not 0 <= rank <= limits.DIMENSIONS:
            raise damaged("a tensor has no valid shape")
        *geometry, offset = cursor.numbers(f"<{2 * rank + 1}q")
        shape, stride = geometry[:rank], geometry[rank:]
        if storage is None:
            objects[key_of(key)] = _empty(cls)
        else:
            objects[key_of(key)] = Tensor(_find(objects, storage, Storage), offset, shape, stride)


def read(members: dict[str, Blob], context: Context) -> Checkpoint:
    objects: dict[str, Node] = {}
    names: set[str] = set()
    _add_storages(objects, _Cursor(members["storages"], TorchDialect(context), names))
    _add_tensors(objects, _Cursor(members["tensors"], TorchDialect(context), names))

    def resolve(identifier: Node) -> Node:
        if type(identifier) is Tuple and identifier:  # a class with its source code
            return identifier[0]
        return _find(objects, identifier, Storage, Tensor)

    pickle = TorchDialect(context, resolve).read(members["pickle"])
    pickle.names |= names
    return Checkpoint(TAR, {"data": pickle})
