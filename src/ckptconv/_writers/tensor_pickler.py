"""Pickles a graph whose storages have been planned, spelling its tensors as torch does."""

from __future__ import annotations

import functools
import pickle as op
from collections.abc import Callable, Iterable

from .._checkpoint.checkpoint import Archive
from .._checkpoint.imports import are_allowed
from .._checkpoint.tensors import OutputStorage, Storage, StoragelessTensor, Subclassed, Tensor
from .._errors import unsupported
from .._pickles.emitter import MARK, REDUCE, Bytes, Code, emit, integer, text
from .._pickles.nodes import Built, Call, Dict, Global, Node, Pickle, Tuple
from .._readers import legacy
from .._streaming.sections import Data, size_of
from .._tables import limits
from .._tables.dtypes import DType
from .writer import OutputFile

_STORAGE = "storage"
_PIECE_STEPS, _DIMENSION_STEPS = 20, 4  # the most that the parser charges for each


def _geometry(count: int, shape: tuple[int, ...], stride: tuple[int, ...], grad: bool) -> bytes:
    """The opcodes from a storage's element count to requires_grad, for a tensor at offset zero."""
    sizes = (op.MARK + b"".join(map(integer, values)) + op.TUPLE for values in (shape, stride))
    storage_end = integer(count) + op.TUPLE + op.BINPERSID
    return storage_end + integer(0) + b"".join(sizes) + (op.NEWTRUE if grad else op.NEWFALSE)


class TensorPickler:
    """For one pickle of `file`. A `nested` one holds its storages' data itself."""

    def __init__(
        self, file: OutputFile, name: str, embed: Callable[[Archive], Node], nested: bool
    ) -> None:
        self.storages: list[OutputStorage] = []
        self.is_large = False  # whether what it wrote could be past the limits on reading
        self._file = file
        self._tensors = file.tensors[name] = []
        self._embed = embed
        self._nested = nested
        self._name = functools.cache(Global)
        self._geometry = functools.cache(_geometry)
        self._templates: dict[tuple[DType, str], tuple[bytes, bytes, bytes]] = {}
        self._ordered_dict = self._name("collections", "OrderedDict")
        self._rebuild = self._name("torch._utils", "_rebuild_tensor_v2")

    def write(self, pickle: Pickle) -> list[Data]:
        emitted = emit(pickle.root, pickle.protocol, self)
        self._file.imports |= emitted.names
        dimensions = sum(len(tensor.shape) for tensor in self._tensors)
        most_steps = _PIECE_STEPS * emitted.pieces + _DIMENSION_STEPS * dimensions
        most_text = 4 * sum(len(each) for each in emitted.sections if type(each) is bytes)
        self.is_large = most_steps > limits.PICKLE_STEPS or most_text > limits.PICKLE_TEXT_BYTES
        self._file.weights_only &= emitted.basic and are_allowed(emitted.names)
        return emitted.sections

    def shortcut(self, node: Built, fetch: Callable[[Node], bytes | None]) -> bytes | None:
        """All the opcodes of a plain tensor that has a storage to itself, as nearly all have."""
        if type(node) is not Tensor or self._nested or node.hooks or node.quantizer:
            return None
        storage = _planned(node).output_storage
        if storage.shared or storage.untyped or node.conj or node.neg:
            return None
        if node.target is not storage.dtype:
            return None
        key = storage.dtype, storage.location
        if key not in self._templates:
            names = self._rebuild, _STORAGE, self._class(storage), self._ordered_dict
            func, tag, cls, hooks = map(fetch, names)
            if not (func and tag and cls and hooks):
                return None
            self._templates[key] = (
                func + op.MARK + op.MARK + tag + cls,
                text(storage.location),
                hooks + op.EMPTY_TUPLE + op.REDUCE + op.TUPLE + op.REDUCE,
            )
        head, location, tail = self._templates[key]
        count = storage.streams[0].size // storage.dtype.size
        shape = self._geometry(count, node.shape, node.stride, node.requires_grad)
        self._tensors.append(node)
        self.storages.append(storage)
        return head + text(str(len(self.storages) - 1)) + location + shape + tail

    def construct(self, node: Built) -> Iterable[Node]:
        if type(node) is OutputStorage:
            yield from self._storage(node)
            return
        inner = node.inner if type(node) is Subclassed else node
        if type(node) is Storage:
            yield _planned(node.as_tensor()).output_storage
            yield Code(b"")  # a piece of its own, to take its memo slot
        elif type(node) is Archive:
            yield self._embed(node) if node.changed else node.original
            yield Code(b"")
        elif type(node) is Subclassed:
            func, args = self._call(inner)
            yield from (node.func, Tuple([func, node.cls, args, node.state[0]]), REDUCE)
        else:
            yield from (*self._call(node), REDUCE)
        if type(inner) is Tensor:
            self._tensors.append(inner)

    def _call(self, node: Node) -> tuple[Node, Tuple]:
        if type(node) is Call:
            return node.func, node.args
        if type(node) is StoragelessTensor:
            args, dtype = Tuple(node.args), self._name("torch", node.target.name)
            if node.layout == "meta":
                args[0] = dtype
            elif node.layout == "wrapper":
                args[1], args[6] = dtype, Call(self._name("torch", "device"), Tuple([node.device]))
            return node.func, args
        tensor = _planned(node)
        shape, stride = Tuple(tensor.shape), Tuple(tensor.stride)
        args = Tuple([tensor.output_storage, tensor.output_offset, shape, stride])
        flags = [tensor.requires_grad, tensor.hooks or Call(self._ordered_dict, Tuple())]
        if tensor.quantizer:
            args += [tensor.quantizer, *flags]
            return self._name("torch._utils", "_rebuild_qtensor"), args
        args += flags
        func = self._rebuild
        if tensor.target is not tensor.output_storage.dtype or tensor.target.storage is None:
            func = self._name("torch._utils", "_rebuild_tensor_v3")
            args.append(self._name("torch", tensor.target.name))
        if tensor.conj or tensor.neg:
            args.append(Dict(["conj", True] * tensor.conj + ["neg", True] * tensor.neg))
        return func, args

    def _class(self, storage: OutputStorage) -> Global:
        if not storage.untyped:
            return self._name("torch", f"{storage.dtype.storage}Storage")
        if self._nested:  # torch's legacy reader fails on untyped storages
            return self._name("torch", "ByteStorage")
        return self._name("torch.storage", "UntypedStorage")

    def _storage(self, storage: OutputStorage) -> Iterable[Node]:
        cls = self._class(storage)
        count = size_of(storage.streams) // (1 if storage.untyped else storage.dtype.size)
        if self._nested:
            stream = Bytes([_stream_head(cls, storage.location, count), *storage.streams])
            return self._name("torch.storage", "_load_from_bytes"), Tuple([stream]), REDUCE
        key = Code(text(str(len(self.storages))))
        self.storages.append(storage)
        end = Code(integer(count) + op.TUPLE + op.BINPERSID)
        return MARK, _STORAGE, cls, key, storage.location, end


def _planned(tensor: Node) -> Tensor:
    """Every tensor that the walk reaches is planned. Only a crafted pickle hides one from it."""
    if type(tensor) is not Tensor or not hasattr(tensor, "output_storage"):
        raise unsupported("it holds a tensor in a place where torch puts none")
    return tensor


def _stream_head(cls: Global, location: str, count: int) -> bytes:
    """A legacy stream that holds one storage, up to that storage's bytes."""
    sizes = {"short": 2, "int": 4, "long": 4}
    system = {"protocol_version": legacy.VERSION, "little_endian": True, "type_sizes": sizes}
    identifier = (
        text("storage")
        + op.GLOBAL
        + f"{cls.module}\n{cls.name}\n".encode()
        + text("0")
        + text(location)
        + integer(count)
        + op.NONE
    )
    storage = op.PROTO + b"\x02" + op.MARK + identifier + op.TUPLE + op.BINPERSID + op.STOP
    head = b"".join(op.dumps(value, 2) for value in (legacy.MAGIC, legacy.VERSION, system))
    return head + storage + op.dumps(["0"], 2) + count.to_bytes(8, "little")
