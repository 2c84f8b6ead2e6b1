"""Builds the state dict of a distributed checkpoint, whose tensors are joined as they are read."""

from __future__ import annotations

import functools
import math
import re

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context, TorchDialect
from .._checkpoint.structure import tensor_in, values_of
from .._checkpoint.tensors import Storage, Tensor
from .._pickles.nodes import Dict, Node, Pickle
from .._streaming.blobs import Blob
from .._streaming.joined import Piece, joined
from .._streaming.sections import View, row_major
from .._tables import limits
from .._tables.formats import DISTRIBUTED
from .._trees.source import Input
from .._trees.tree import Tree
from . import safetensors
from .distributed_metadata import Item, Place, add_items, check_cover, invalid
from .parts import naming

_Branch = dict[str | int, Node]
_SAFETENSORS_AT_4 = b"\0\0\0\0{"  # the high half of the header's length, and its first byte


def join(folder: Tree, metadata_names: list[str], context: Context) -> Checkpoint:
    pieces, items = _Pieces(folder, context), dict[str, Item]()
    if metadata_names != [".metadata"]:  # each rank has its own, and may have tensors of its own
        ranks = [int(m[1]) for e in folder.top() if (m := re.match(r"__(\d{1,6})[._]", e.name))]
        metadata_names = [f"__{rank}.metadata" for rank in range(max(ranks, default=0) + 1)]
    for name in metadata_names:
        blob = pieces.file(name)
        with naming(name):
            root = TorchDialect(context).read(blob).root
        add_items(items, root)
    top: _Branch = {}
    for name, item in items.items():
        _put(top, name, item.path, pieces.value(name, item))
    pickle = Pickle(_as_nodes(top, context.budget), pieces.protocol, names=pieces.names)
    return Checkpoint(DISTRIBUTED, {"data": pickle}, wrapping=["distributed checkpoint"])


def _put(branch: _Branch, name: str, path: list[str | int], value: Node) -> None:
    for step in path[:-1]:
        branch = branch.setdefault(step, {})
        if type(branch) is not dict:
            raise invalid(f"{name} lies inside another value")
    if path[-1] in branch:
        raise invalid(f"{name} has the place of another value")
    branch[path[-1]] = value


def _as_nodes(value: Node, budget: limits.Budget) -> Node:
    """A step that is a number was an index into a list."""
    if type(value) is not dict:
        return value
    if value and all(type(step) is int and step >= 0 for step in value):
        budget.spend(steps=max(value))
        return [_as_nodes(value.get(at), budget) for at in range(max(value) + 1)]
    return Dict(node for step, held in value.items() for node in (step, _as_nodes(held, budget)))


class _Pieces:
    def __init__(self, folder: Tree, context: Context) -> None:
        self.names: set[str] = set()
        self.protocol = 2
        self._folder = folder
        self._context = context
        self.file = functools.cache(self._file)
        self._safetensors = functools.cache(self._read_safetensors)

    def _file(self, name: str) -> Blob:
        if (entry := self._folder.get(name)) is None:
            raise invalid(f"{name} is missing")
        return entry.open(self._context.files)

    def _bytes(self, name: str, place: Place) -> Blob:
        if place.offset + place.length > self.file(place.file).size:
            raise invalid(f"{place.file} is cut short, inside a piece of {name}")
        return self.file(place.file).slice(place.offset, place.length)

    def value(self, name: str, item: Item) -> Node:
        for place in item.pieces.values():
            self._bytes(name, place)
        if item.dtype is None:
            place = item.pieces[()]
            with naming(f"{name}, in {place.file}"):
                saved = self._context.open_nested(self._bytes(name, place))
            self.names |= saved.names
            self.protocol = max(self.protocol, saved.pickles["data"].protocol)
            return saved.root
        check_cover(name, item, self._context.budget)
        pieces = [
            Piece(box, functools.partial(self._view, name, item, [n for _, n in box], place))
            for box, place in item.pieces.items()
        ]
        size = math.prod(item.shape) * item.dtype.size
        storage = Storage(item.dtype, size, "cpu", joined(item.shape, item.dtype.size, pieces))
        storage.untyped = item.dtype.storage is None
        return Tensor(storage, 0, item.shape, row_major(item.shape))

    def _view(self, name: str, item: Item, shape: list[int], place: Place) -> View:
        """A piece is a whole torch.save, or one tensor of the safetensors that start there."""
        context = self._context._replace(budget=limits.Budget())
        with naming(f"The piece of {name} in {place.file}"):
            if self.file(place.file).read(place.offset + 4, 5) == _SAFETENSORS_AT_4:
                tensor = self._safetensors(place.file, place.offset).get(name)
            else:
                tensor = tensor_in(context.open_nested(self._bytes(name, place)).root)
        if type(tensor) is not Tensor or (tensor.dtype, list(tensor.shape)) != (item.dtype, shape):
            raise invalid(f"the piece of {name} in {place.file} is not as its .metadata says")
        if (checksum := tensor.storage.blob.checksum) is not None:
            checksum.tensor, checksum.label = name, f"its piece in {place.file}"
        return tensor.view

    def _read_safetensors(self, file: str, offset: int) -> dict[str, Node]:
        blob = self.file(file)
        context = self._context._replace(budget=limits.Budget())
        return values_of(safetensors.read(Input(blob.after(offset)), context).root)
