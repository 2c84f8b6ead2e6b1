"""Data that a pickle holds itself: bytes, numpy arrays and lists of numbers."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterator

from .._errors import damaged, unsupported
from .._pickles.nodes import Call, Node, Payload, Py2Str, Tuple, text_of
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._streaming.sections import row_major
from .._tables import limits
from .._tables.dtypes import BY_NUMPY, FLOAT32, FLOAT64, DType
from .structure import state_of
from .tensors import Storage, Tensor, dimensions


def _latin1_text(node: Node) -> Node:
    """Below protocol 3, bytes are pickled as `_codecs.encode(text, "latin1")`."""
    is_encode = type(node) is Call and node.name == "_codecs.encode" and len(node.args) == 2
    return node.args[0] if is_encode and text_of(node.args[1]) in ("latin1", "latin-1") else None


def starts_with(node: Node, prefix: bytes) -> bool:
    """Whether `node` is a bytes value that begins with this ASCII prefix."""
    text = _latin1_text(node)
    if type(text) is str:
        return text.startswith(prefix.decode())
    if type(text) is Payload or (type(node) is Payload and node.type is bytes):
        return bool((text or node).blob.read(0, len(prefix)) == prefix)
    return type(node) is bytes and node.startswith(prefix)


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


def _array_parts(node: Node) -> tuple[Node, Node, bool, Node] | None:
    """The shape, dtype, Fortran order and data of a pickled numpy array."""
    if type(node) is not Call or not node.name.startswith("numpy."):
        return None
    state = state_of(node)
    if node.name.endswith("._reconstruct") and type(state) is Tuple and len(state) == 5:
        return state[1], state[2], state[3] is True, state[4]
    if node.name.endswith("._frombuffer") and len(node.args) == 4:
        return node.args[2], node.args[1], text_of(node.args[3]) == "F", node.args[0]
    return None


def _numpy_dtype(node: Node) -> DType | None:
    if type(node) is Call and node.name == "numpy.dtype" and node.args:
        return BY_NUMPY.get(text_of(node.args[0]) or "")
    return None


def array_dtype(node: Node) -> DType | None:
    """The dtype of a numpy array of numbers, or None for anything else."""
    parts = _array_parts(node)
    return _numpy_dtype(parts[1]) if parts else None


def tensor_from_array(node: Node, dtype: DType, location: str, files: Files) -> Tensor:
    parts, stored = _array_parts(node), array_dtype(node)
    blob = bytes_of(parts[3], files) if parts else None
    if parts is None or stored is None or blob is None:
        raise unsupported("a device tensor's data is not a plain numpy array")
    shape, order = dimensions(parts[0]), state_of(parts[1])
    if blob.size != math.prod(shape) * stored.size:
        raise damaged("a numpy array's data does not match its shape")
    big_endian = type(order) is Tuple and len(order) > 1 and text_of(order[1]) == ">"
    if stored is not dtype:  # numpy has no bfloat16, so torch saves that as float32
        if big_endian or stored.kind != "float" or dtype.kind != "float" or dtype.is_float8:
            raise unsupported(f"a {dtype.name} device tensor is saved as {stored.name}")
        blob = files.spool.append(_recast(blob, stored, dtype))
    storage = Storage(dtype, blob.size, location, blob)
    storage.big_endian = big_endian
    storage.untyped = dtype.storage is None
    return Tensor(storage, 0, shape, row_major(shape[::-1])[::-1] if parts[2] else row_major(shape))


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
