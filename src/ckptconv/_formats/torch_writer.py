"""Plans torch zip archives and plain pickles from a graph whose records have been planned."""

from __future__ import annotations

import functools
import io
import pickle as op
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from .. import _limits as limits
from .._checkpoint.imports import SAFE
from .._checkpoint.model import Archive, Checkpoint
from .._checkpoint.tensors import Record, Shell, Storage, Subclassed, Tensor
from .._dtypes import DType
from .._errors import unsupported
from .._pickles.emitter import MARK, REDUCE, Bytes, Code, emit, integer, text
from .._pickles.nodes import Built, Call, Dict, Global, Node, Pickle, Tuple
from .._streaming.engine import write_parts
from .._streaming.parts import Data, Part, Stream, size_of
from . import legacy
from .zip_writer import plan_zip

_EMBEDDED_BYTES = 128 * limits.MIB  # these are rewritten in memory
_STORAGE = "storage"


@dataclass
class Planned:
    """One output file."""

    parts: Sequence[Part] = ()
    names: set[str] = field(default_factory=set)
    weights_only: bool = True
    # For --verify: by pickle, its tensors in the order that loading builds them.
    tensors: dict[str, list[Tensor]] = field(default_factory=dict)
    keys: Sequence[str] = ()  # their names, in safetensors
    embedded: list[tuple[bytes, Planned]] = field(default_factory=list)


def plan_archive(checkpoint: Checkpoint, clamp: bool) -> Planned:
    planned = Planned(weights_only=checkpoint.format != "torchscript")
    members: list[tuple[str, Sequence[Data]]] = []
    for name, pickle in checkpoint.pickles.items():
        writer = _Writer(planned, name, clamp, nested=False)
        members.append((f"{name}.pkl", writer.write(pickle)))
        members += [(f"{name}/{key}", record.streams) for key, record in enumerate(writer.records)]
    members += [(name, [Stream(blob)]) for name, blob in checkpoint.members.items()]
    members.append(("byteorder", [b"little"]))
    if checkpoint.format != "torchscript":  # there, the version says what the operators mean
        members.append(("version", [b"3\n"]))
    planned.parts = plan_zip(members)
    return planned


def plan_pickle(checkpoint: Checkpoint, clamp: bool) -> Planned:
    planned = Planned(weights_only=False)
    planned.parts = _Writer(planned, "data", clamp, nested=True).write(checkpoint.pickles["data"])
    return planned


def _geometry(count: int, shape: tuple[int, ...], stride: tuple[int, ...], grad: bool) -> bytes:
    """From a storage's element count to requires_grad, for a tensor at offset zero."""
    sizes = (op.MARK + b"".join(map(integer, values)) + op.TUPLE for values in (shape, stride))
    storage_end = integer(count) + op.TUPLE + op.BINPERSID
    return storage_end + integer(0) + b"".join(sizes) + (op.NEWTRUE if grad else op.NEWFALSE)


class _Writer:
    """Spells one pickle's tensors as torch does."""

    def __init__(self, planned: Planned, name: str, clamp: bool, nested: bool) -> None:
        self.records: list[Record] = []
        self._planned = planned
        self._tensors = planned.tensors[name] = []
        self._clamp = clamp
        self._nested = nested
        self._name = functools.cache(Global)
        self._geometry = functools.cache(_geometry)
        self._templates: dict[tuple[DType, str], tuple[bytes, bytes, bytes]] = {}
        self._ordered_dict = self._name("collections", "OrderedDict")
        self._rebuild = self._name("torch._utils", "_rebuild_tensor_v2")

    def write(self, pickle: Pickle) -> list[Data]:
        emitted = emit(pickle.root, pickle.protocol, self)
        self._planned.names |= emitted.names
        self._planned.weights_only &= emitted.basic and emitted.names <= SAFE
        return emitted.parts

    def shortcut(self, node: Built, fetch: Callable[[Node], bytes | None]) -> bytes | None:
        """Nearly every tensor is plain and has a record to itself."""
        if type(node) is not Tensor or self._nested or node.hooks or node.quantizer:
            return None
        record = _planned(node).record
        if record.shared or record.untyped or node.conj or node.neg:
            return None
        if node.target is not record.dtype:
            return None
        key = record.dtype, record.location
        if key not in self._templates:
            names = self._rebuild, _STORAGE, self._class(record), self._ordered_dict
            func, tag, cls, hooks = map(fetch, names)
            if not (func and tag and cls and hooks):
                return None
            self._templates[key] = (
                func + op.MARK + op.MARK + tag + cls,
                text(record.location),
                hooks + op.EMPTY_TUPLE + op.REDUCE + op.TUPLE + op.REDUCE,
            )
        head, location, tail = self._templates[key]
        count = record.streams[0].size // record.dtype.size
        shape = self._geometry(count, node.shape, node.stride, node.requires_grad)
        self._tensors.append(node)
        self.records.append(record)
        return head + text(str(len(self.records) - 1)) + location + shape + tail

    def construct(self, node: Built) -> Iterable[Node]:
        if type(node) is Record:
            yield from self._record(node)
            return
        inner = node.inner if type(node) is Subclassed else node
        if type(node) is Storage:
            yield _planned(node.as_tensor()).record
            yield Code(b"")  # a piece of its own, to take its memo slot
        elif type(node) is Archive:
            yield self._archive(node) if node.changed else node.original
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
        if type(node) is Shell:
            args, dtype = Tuple(node.args), self._name("torch", node.target.name)
            if node.layout == "meta":
                args[0] = dtype
            elif node.layout == "wrapper":
                args[1], args[6] = dtype, Call(self._name("torch", "device"), Tuple([node.device]))
            return node.func, args
        tensor = _planned(node)
        args = Tuple(
            [tensor.record, tensor.record_offset, Tuple(tensor.shape), Tuple(tensor.stride)]
        )
        flags = [tensor.requires_grad, tensor.hooks or Call(self._ordered_dict, Tuple())]
        if tensor.quantizer:
            args += [tensor.quantizer, *flags]
            return self._name("torch._utils", "_rebuild_qtensor"), args
        args += flags
        func = self._rebuild
        if tensor.target is not tensor.record.dtype or tensor.target.storage is None:
            func = self._name("torch._utils", "_rebuild_tensor_v3")
            args.append(self._name("torch", tensor.target.name))
        if tensor.conj or tensor.neg:
            args.append(Dict(["conj", True] * tensor.conj + ["neg", True] * tensor.neg))
        return func, args

    def _class(self, record: Record) -> Global:
        if not record.untyped:
            return self._name("torch", f"{record.dtype.storage}Storage")
        if self._nested:  # torch's legacy reader fails on untyped storages
            return self._name("torch", "ByteStorage")
        return self._name("torch.storage", "UntypedStorage")

    def _record(self, record: Record) -> Iterable[Node]:
        cls = self._class(record)
        count = size_of(record.streams) // (1 if record.untyped else record.dtype.size)
        if self._nested:
            stream = Bytes([_stream_head(cls, record.location, count), *record.streams])
            return self._name("torch.storage", "_load_from_bytes"), Tuple([stream]), REDUCE
        key = Code(text(str(len(self.records))))
        self.records.append(record)
        end = Code(integer(count) + op.TUPLE + op.BINPERSID)
        return MARK, _STORAGE, cls, key, record.location, end

    def _archive(self, archive: Archive) -> Node:
        planned, buffer = plan_archive(archive.checkpoint, self._clamp), io.BytesIO()
        held = sum(len(data) for data, _ in self._planned.embedded)
        if held + size_of(planned.parts) > _EMBEDDED_BYTES:
            raise limits.exceeded("the archives inside its pickle come to more than 128 MiB")
        write_parts(planned.parts, buffer, self._clamp)
        data = buffer.getvalue()
        self._planned.embedded.append((data, planned))
        if type(archive.original) is Call:
            return Call(archive.original.func, Tuple([data.decode("latin1"), "latin1"]))
        return data


def _planned(tensor: Node) -> Tensor:
    """Every tensor that the walk reaches has a record. Only a crafted pickle hides one from it."""
    if type(tensor) is not Tensor or not hasattr(tensor, "record"):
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
