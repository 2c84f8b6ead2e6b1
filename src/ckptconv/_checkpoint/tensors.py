"""The nodes that stand for storages and tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from .._errors import damaged
from .._pickles.nodes import Built, Call, Global, Node, State, Tuple
from .._streaming.blobs import NO_DATA, Blob
from .._streaming.sections import Run, Stats, Stream, View, merge
from .._tables import limits
from .._tables.dtypes import PACKED, DType

Sizes: TypeAlias = tuple[int, ...]
_SEQUENCES = (list, tuple)


class Storage(Built):
    """Raw data in the source. Readers may fill in `blob` after the pickle has been read."""

    __slots__ = ("big_endian", "blob", "dtype", "location", "size", "untyped", "whole", "window")

    def __init__(self, dtype: DType, size: int, location: str, blob: Blob = NO_DATA) -> None:
        self.dtype = dtype
        self.size = size  # in bytes
        self.location = location
        self.blob = blob
        self.untyped = False
        self.big_endian = False
        self.window: tuple[Storage, int] | None = None  # a legacy view: its base and its offset
        self.whole: Tensor | None = None
        self.steps = ()

    def as_tensor(self) -> Tensor:
        """A storage that is saved on its own is converted as a tensor that covers it."""
        if self.whole is None:
            storage = self
            if self.window is not None:  # today a storage cannot be a part of another
                base, offset = self.window
                blob = base.blob.slice(offset * self.dtype.size, self.size)
                storage = Storage(self.dtype, self.size, self.location, blob)
            self.whole = Tensor(storage, 0, (self.size // self.dtype.size,), (1,))
        return self.whole


class OutputStorage(Built):
    """A storage in the output."""

    __slots__ = ("dtype", "location", "shared", "streams", "untyped")

    def __init__(self, dtype: DType, untyped: bool, location: str, streams: list[Stream]) -> None:
        self.dtype = dtype
        self.untyped = untyped
        self.location = location
        self.streams = streams
        self.shared = True  # False where only one tensor can refer to it
        self.steps = ()


class Tensor(Built):
    """A strided view of a storage.

    `storage`, `offset` and `dtype` always describe the source. Passes set `target` and `device`;
    the writer's plan sets `output_storage`, `output_offset` and `streams`. In a Run, the offset is
    its number there. `shard` is the name of the file that it came from, in a sharded model.
    """

    __slots__ = (
        "conj",
        "device",
        "dtype",
        "end",
        "hooks",
        "neg",
        "offset",
        "output_offset",
        "output_storage",
        "path",
        "quantizer",
        "requires_grad",
        "shape",
        "shard",
        "storage",
        "streams",
        "stride",
        "target",
    )
    layout = "strided"
    output_storage: OutputStorage
    output_offset: int

    def __init__(
        self, storage: Node, offset: Node, shape: Node, stride: Node, dtype: DType | None = None
    ) -> None:
        self.requires_grad = self.conj = self.neg = False
        self.hooks: Node = None
        self.quantizer: Node = None
        self.device = "cpu"
        self.path = "."  # the first of its paths, for messages
        self.shard = ""
        self.streams: Sequence[Stream] = ()
        self.steps = ()
        self._place(storage, offset, shape, stride, dtype)

    def alike(self, storage: Storage) -> Tensor:
        """A new, plain tensor with this geometry, over another storage of the same size and dtype.

        Nothing needs checking again, and all such tensors share one shape and stride.
        """
        new = Tensor.__new__(Tensor)
        new.storage, new.offset, new.end = storage, self.offset, self.end
        new.shape, new.stride = self.shape, self.stride
        new.dtype = new.target = self.dtype
        new.requires_grad = new.conj = new.neg = False
        new.hooks = new.quantizer = None
        new.device, new.path, new.shard = "cpu", ".", ""
        new.streams = new.steps = ()
        return new

    def _place(
        self, storage: Node, offset: Node, shape: Node, stride: Node, dtype: DType | None
    ) -> None:
        """Take a geometry from a file, checking it against the storage."""
        if type(storage) is not Storage or type(offset) is not int or not 0 <= offset < 1 << 62:
            raise damaged("a tensor has no valid storage or offset")
        self.shape, self.stride, count, span = _geometry(dimensions(shape), dimensions(stride))
        self.dtype = self.target = dtype = dtype or storage.dtype
        end = offset + span
        if not count:
            end = offset
        elif dtype in PACKED:
            end = storage.size
        elif end * dtype.size > storage.size or count >= 1 << 62:
            raise damaged(f"a tensor of shape {list(self.shape)} reaches outside its storage")
        shift = 0
        if storage.window is not None:
            storage, shift = storage.window
        self.storage: Storage = storage
        self.offset: int = offset + shift
        self.end: int = end + shift  # one past the last element that it spans

    def add(self, step: list[Node]) -> None:
        state = step[0] if type(step) is State else None
        if type(state) is Tuple and len(state) == 4:  # torch 0.1 made it empty, then filled it
            self._place(state[0], state[1], state[2], state[3], None)
        else:
            super().add(step)

    @property
    def location(self) -> str:
        return self.storage.location

    @property
    def view(self) -> View:
        blob, swap = self.storage.blob, self.storage.big_endian
        return View(
            blob, self.dtype, self.offset, self.shape, self.stride, swap, self.conj, self.neg
        )

    @property
    def stats(self) -> Stats:
        """What the cast did to the data that it spans, once that has been written."""
        if len(self.streams) != 1:
            return merge(stream.stats for stream in self.streams)
        stream = self.streams[0]
        return stream.measured[self.output_offset] if type(stream) is Run else stream.stats


class StoragelessTensor(Built):
    """A tensor with no storage of its own: sparse, nested, meta, or a wrapper subclass.

    `components` names the tensors inside it. With none, its dtype is among its arguments.
    """

    __slots__ = (
        "args",
        "components",
        "device",
        "dtype",
        "func",
        "layout",
        "location",
        "shape",
        "shard",
        "target",
    )

    def __init__(
        self, func: Global, args: Tuple, layout: str, dtype: DType, shape: tuple[int, ...]
    ) -> None:
        self.func = func
        self.args = args
        self.layout = layout
        self.dtype = self.target = dtype
        self.shape = shape
        self.location = self.device = "cpu"
        self.shard = ""
        self.components: dict[str, Node] = {}
        self.steps = ()


class Subclassed(Built):
    """A tensor of a subclass, or with attributes. torch pickles its inner call unmade."""

    __slots__ = ("cls", "func", "inner", "state")

    def __init__(self, func: Global, cls: Node, inner: Node, state: Node) -> None:
        self.func = func
        self.cls = cls
        self.inner = inner
        self.state = [state]
        self.steps = ()


AnyTensor: TypeAlias = Tensor | StoragelessTensor


def are_plain(nodes: list[Node]) -> bool:
    """Whether each is a strided tensor with nothing inside it."""
    is_each_a_tensor = set(map(type, nodes)) == {Tensor}
    return is_each_a_tensor and not any(t.steps or t.hooks or t.quantizer for t in nodes)


def dimensions(node: Node) -> tuple[int, ...]:
    """A shape or strides from a file, checked. It may be pickled as a torch.Size."""
    if type(node) is Call and node.name == "torch.Size" and len(node.args) == 1:
        node = node.args[0]
    if not isinstance(node, _SEQUENCES):
        raise damaged("a tensor has no valid shape")
    if len(node) > limits.DIMENSIONS:
        raise limits.exceeded(f"a tensor has more than {limits.DIMENSIONS} dimensions")
    for size in node:
        if type(size) is not int or not 0 <= size < 1 << 62:
            raise damaged("a tensor has a negative or invalid size or stride")
    return tuple(node)


@functools.lru_cache(1024)
def _geometry(shape: Sizes, stride: Sizes) -> tuple[Sizes, Sizes, int, int]:
    """The shape and stride, for like tensors to share; and the elements held, and spanned."""
    if len(shape) != len(stride):
        raise damaged("a tensor's shape and strides differ in length")
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return shape, stride, math.prod(shape), span
