"""Data that a pickle holds itself: bytes, numpy arrays and lists of numbers."""

from __future__ import annotations

import codecs
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .._errors import damaged, unsupported
from .._pickles.nodes import Call, Node, Payload, Py2Str, Tuple, text_of
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._streaming.sections import row_major
from .._tables import limits
from .._tables.dtypes import BY_NUMPY, FLOAT32, FLOAT64, DType
from .structure import state_of
from .tensors import Storage, Tensor, dimensions

_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_STRUCT_CODES = {
    **{"float64": "d", "float32": "f", "float16": "e", "bool": "?"},
    **{"int64": "q", "int32": "i", "int16": "h", "int8": "b"},
    **{"uint64": "Q", "uint32": "I", "uint16": "H", "uint8": "B"},
}


class _Array(NamedTuple):
    """The parts of a pickled numpy array."""

    shape: Node
    dtype: Node
    is_fortran: bool
    data: Node


def _latin1_text(node: Node) -> Node:
    """Below protocol 3, bytes are pickled as `_codecs.encode(text, "latin1")`."""
    is_encode = type(node) is Call and node.name == "_codecs.encode" and len(node.args) == 2
    return node.args[0] if is_encode and text_of(node.args[1]) in ("latin1", "latin-1") else None


def first_bytes(node: Node, size: int) -> bytes:
    """The start of a bytes value. Anything else has none."""
    if type(node) in (bytes, bytearray, Py2Str):
        return bytes(node[:size])
    if type(node) is Payload:
        return b"" if node.type is str else node.blob.read(0, size)
    text = _latin1_text(node)
    if type(text) is Payload:
        text = text.blob.read(0, 2 * size).decode("utf-8", "ignore")
    return text[:size].encode("latin1", "replace") if type(text) is str else b""


def bytes_of(node: Node, files: Files) -> Blob | None:
    if type(node) in (bytes, bytearray, Py2Str):
        return Blob.of(bytes(node))
    if type(node) is Payload and node.type is not str:
        return node.blob
    if type(node) is Call and node.name == "builtins.bytes" and not node.args:
        return Blob.of(b"")
    text = _latin1_text(node)
    try:
        if type(text) is str:
            return Blob.of(text.encode("latin1"))
        if type(text) is Payload and text.type is str:
            text.blob.verify()
            decoded = codecs.iterdecode(text.blob.chunks(), "utf-8")
            return files.spool.append(piece.encode("latin1") for piece in decoded)
    except UnicodeError:
        raise damaged("a bytes value in its pickle is not valid") from None
    return None


def bytes_like(original: Node, blob: Blob, files: Files) -> Node:
    """Other bytes, spelled as `original` is."""
    if type(original) is not Call:
        return Payload(original.type if type(original) is Payload else type(original), blob)
    text = files.spool.append(chunk.decode("latin1").encode() for chunk in blob.chunks())
    return Call(original.func, Tuple([Payload(str, text), "latin1"]))


def _array_parts(node: Node) -> _Array | None:
    if type(node) is not Call or not node.name.startswith("numpy."):
        return None
    state = state_of(node)
    if node.name.endswith("._reconstruct") and type(state) is Tuple and len(state) == 5:
        return _Array(state[1], state[2], state[3] is True, state[4])
    if node.name.endswith("._frombuffer") and len(node.args) in (4, 5):
        data, dtype, shape, order = node.args[:4]
        return _Array(shape, dtype, text_of(order) == "F", data)
    return None


def _numpy_dtype(node: Node) -> DType | None:
    if type(node) is Call and node.name == "numpy.dtype" and node.args:
        return BY_NUMPY.get(text_of(node.args[0]) or "")
    return None


def array_dtype(node: Node) -> DType | None:
    """The dtype of a numpy array of numbers, or None for anything else."""
    parts = _array_parts(node)
    return _numpy_dtype(parts.dtype) if parts else None


def numpy_data(node: Node) -> Node:
    """The bytes of a numpy array or scalar."""
    if parts := _array_parts(node):
        return parts.data
    return node.args[1] if is_numpy_scalar(node) else None


def refill_array(node: Call, dtype: DType, data: Blob, files: Files) -> None:
    """Give a numpy array another dtype, and little-endian data in the order that it had."""
    is_buffer = node.name.endswith("._frombuffer")
    slots, dtype_at, data_at = (node.args, 1, 0) if is_buffer else (state_of(node), 2, 4)
    old = slots[dtype_at]  # other arrays may share it
    slots[dtype_at] = Call(old.func, Tuple([str(dtype.numpy)[1:], False, True]))
    slots[data_at] = bytes_like(slots[data_at], data, files)


def is_numpy_scalar(node: Node) -> bool:
    return type(node) is Call and node.name in _NUMPY_SCALARS and len(node.args) == 2


def python_number(node: Node, files: Files) -> tuple[DType, Node] | None:
    """The dtype and the exact value of a numpy scalar, if it is a real number."""
    dtype = _numpy_dtype(node.args[0]) if is_numpy_scalar(node) else None
    blob = bytes_of(node.args[1], files) if dtype else None
    if dtype is None or dtype.kind == "complex" or blob is None or blob.size != dtype.size:
        return None
    order = ">" if _is_big_endian(node.args[0]) else "<"
    return dtype, struct.unpack(order + _STRUCT_CODES[dtype.name], blob.read(0, blob.size))[0]


def _is_big_endian(numpy_dtype: Node) -> bool:
    state = state_of(numpy_dtype)
    return type(state) is Tuple and len(state) > 1 and text_of(state[1]) == ">"


def tensor_from_array(node: Node, dtype: DType, location: str, files: Files) -> Tensor:
    parts, stored = _array_parts(node), array_dtype(node)
    blob = bytes_of(parts.data, files) if parts else None
    if parts is None or stored is None or blob is None:
        raise unsupported("a tensor's data is not a plain numpy array")
    shape, big_endian = dimensions(parts.shape), _is_big_endian(parts.dtype)
    if blob.size != math.prod(shape) * stored.size:
        raise damaged("a numpy array's data does not match its shape")
    if stored is not dtype:  # numpy has no bfloat16, so torch saves that as float32
        if big_endian or stored.kind != "float" or dtype.kind != "float" or dtype.is_float8:
            raise unsupported(f"a {dtype.name} device tensor is saved as {stored.name}")
        blob = files.spool.append(_recast(blob, stored, dtype))
    storage = Storage(dtype, blob.size, location, blob)
    storage.big_endian = big_endian
    storage.untyped = dtype.storage is None
    stride = row_major(shape[::-1])[::-1] if parts.is_fortran else row_major(shape)
    axes = _axis_order(node, len(shape))
    return Tensor(storage, 0, [shape[axis] for axis in axes], [stride[axis] for axis in axes])


def _axis_order(node: Node, count: int) -> tuple[int, ...]:
    """From numpy 2.3, protocol 5 saves a transposed array as it lies in memory."""
    has_axes = len(node.args) == 5 and text_of(node.args[3]) == "K" and node.args[4] is not None
    axes = dimensions(node.args[4]) if has_axes else tuple(range(count))
    if sorted(axes) != list(range(count)):
        raise damaged("a numpy array's axes do not match its shape")
    return axes


def _recast(blob: Blob, source: DType, target: DType) -> Iterator[bytes]:
    from .._streaming.kernels import Caster, decode

    for chunk in blob.chunks():
        if target is FLOAT64:
            yield decode(chunk, source).astype("<f8").tobytes()
        else:
            yield bytes(Caster().cast(chunk, source, target)[0])


def tensor_from_list(values: Node, dtype: DType, location: str, budget: limits.Budget) -> Tensor:
    """What `torch.DoubleTensor([[...], ...])` or `torch.DoubleStorage([...])` would make."""
    import numpy as np

    shape, level = [len(values)], values
    while level and type(level[0]) is list and len(shape) <= limits.DIMENSIONS:
        size = len(level[0])
        budget.spend(steps=len(level) * (size + 1) // 4, objects=len(level))
        if any(type(row) is not list or len(row) != size for row in level):
            raise damaged("a tensor's rows differ in length")
        shape.append(size)
        level = [value for row in level for value in row]
    budget.spend(steps=len(level) // 4)
    allowed = {int, bool, float} if dtype.kind == "float" else {int, bool}
    if dtype.numpy is None or not set(map(type, level)) <= allowed:
        raise unsupported(f"a {dtype.name} tensor is saved as a list that holds other things")
    try:
        with np.errstate(all="ignore"):
            array = np.array(level, FLOAT32.numpy if dtype.name == "float16" else dtype.numpy)
            data = array.astype(dtype.numpy).tobytes()
    except OverflowError:
        raise damaged(f"a {dtype.name} tensor holds a number that does not fit") from None
    storage = Storage(dtype, len(data), location, Blob.of(data))
    return Tensor(storage, 0, shape, row_major(dimensions(shape)))
