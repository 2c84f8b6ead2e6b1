"""Has Python's unpickler and torch's own functions build a file's tensors, and nothing else."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import torch

from .._tables.dtypes import BY_GLOBAL, BY_STORAGE

LazyTensor = Callable[[], torch.Tensor]
_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")


class _Stub:
    """Stands for every other name, and for whatever is made from it."""


class _Name(str):
    """One of torch's own names. It cannot be called."""


class TensorLister(pickle._Unpickler):
    """Collects `tensors` in the order that loading would build them.

    Containers are never filled, because hashing a crafted key can take for ever.
    """

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    readline: Callable[[], bytes]

    def __init__(self, file: IO[bytes], record: Callable[[str, int], Any] | None = None) -> None:
        super().__init__(file, encoding="bytes")
        self.tensors: list[LazyTensor] = []
        self._record = record

    def find_class(self, module: str, name: str) -> Any:
        return _Name(f"{module}.{name}") if module.partition(".")[0] == "torch" else _Stub()

    def persistent_load(self, identifier: Any) -> Any:
        _, cls, key, _, count = identifier
        known = BY_STORAGE.get(cls.rpartition(".")[2])
        dtype = getattr(torch, known.name) if known else torch.uint8
        assert self._record is not None
        size = count * (known.size if known else 1)
        return partial(_typed, partial(self._record, key, size), dtype)

    def _call(self, func: Any, args: Any) -> Any:
        name = func.rpartition(".")[2] if type(func) is _Name else ""
        if name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            return self._call(args[0], args[2])
        if type(func) is _Name and func == "torch.storage._load_from_bytes":
            return partial(_nested_storage, args[0])
        if name in _REBUILDERS and func == f"torch._utils.{name}":
            self.tensors.append(partial(_rebuild, name, args))
        return _Stub()

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], args)

    def _new_ex(self) -> None:
        self.stack[-3:] = [_Stub()]

    def _marked(self) -> None:
        self.pop_mark()
        self.stack.append(_Stub())

    def _fill(self) -> None:
        items = self.pop_mark()
        if type(self.stack[-1]) is dict:  # a tensor's conj and neg flags
            pairs = zip(items[::2], items[1::2], strict=False)
            self.stack[-1].update(pair for pair in pairs if type(pair[0]) is str)

    def _set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        if type(self.stack[-1]) is dict and type(key) is str:
            self.stack[-1][key] = value

    def _discard(self) -> None:
        self.stack.pop()

    def _instance(self) -> None:
        self.readline()  # its module
        self.readline()  # its class
        self._marked()

    dispatch.update(dict.fromkeys(pickle.REDUCE + pickle.NEWOBJ, _reduce))
    dispatch.update(dict.fromkeys(pickle.FROZENSET + pickle.OBJ, _marked))
    dispatch.update(dict.fromkeys(pickle.APPENDS + pickle.SETITEMS + pickle.ADDITEMS, _fill))
    dispatch.update(dict.fromkeys(pickle.BUILD + pickle.APPEND, _discard))
    dispatch.update({pickle.NEWOBJ_EX[0]: _new_ex, pickle.SETITEM[0]: _set_item})
    dispatch[pickle.INST[0]] = _instance


def _typed(read: Callable[[], Any], dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=read(), dtype=dtype)  # type: ignore[no-untyped-call]


class _OnlyStorages(pickle.Unpickler):
    """Refuses every name. torch supplies its storage classes without asking `find_class`."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"a storage names {module}.{name}")


def _nested_storage(stream: bytes) -> Any:
    """Load a storage that a pickle holds as bytes, which weights_only=True refuses from 2.16."""
    if stream.startswith(b"PK"):  # torch would hand TorchScript to its own loader, which runs it
        raise pickle.UnpicklingError("a storage is a zip archive")
    restricted = SimpleNamespace(
        __name__="restricted",
        Unpickler=_OnlyStorages,
        load=lambda file, **options: _OnlyStorages(file, **options).load(),
    )
    return torch.load(io.BytesIO(stream), pickle_module=restricted, weights_only=False)


def _rebuild(name: str, args: Any) -> torch.Tensor:
    storage, rest = args[0](), list(args[1:])
    if name == "_rebuild_qtensor":  # compared as the integers that it stores
        signed = {torch.qint8: torch.int8, torch.qint32: torch.int32}
        stored = signed.get(storage.dtype, torch.uint8)
        untyped = storage.untyped()
        name, storage, rest = "_rebuild_tensor_v2", _typed(lambda: untyped, stored), rest[:5]
    rest[3:5] = False, None  # requires_grad and hooks
    if name == "_rebuild_tensor_v3" and rest[5] in BY_GLOBAL:
        rest[5] = getattr(torch, BY_GLOBAL[rest[5]].name)
    tensor: torch.Tensor = getattr(torch._utils, name)(storage, *rest)
    return tensor
