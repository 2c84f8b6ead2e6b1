"""Recognises torch's own calls as a pickle is read, and puts tensor nodes in their place."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._errors import damaged, unsupported
from .._pickles.nodes import Call, Dict, Global, Node, Pickle, Tuple, text_of
from .._pickles.parser import parse
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._tables import dtypes, limits
from .._tables.dtypes import DType
from . import inline
from .checkpoint import Checkpoint
from .model import Wanted
from .structure import device_of, fields, tensor_in
from .tensors import StoragelessTensor, Subclassed, Tensor, dimensions

_BUILT_IN_TYPES = (
    *("bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "int"),
    *("list", "object", "range", "set", "slice", "str", "tuple", "type"),
)
_DILL_TYPES = {  # each name that dill has used, and the built-in type that it means
    **{name: name for name in _BUILT_IN_TYPES},
    **{f"{name.title()}Type": name for name in _BUILT_IN_TYPES},
    "FrozenSetType": "frozenset",
    "BooleanType": "bool",
}
_SPARSE_COMPONENTS = {
    "sparse_coo": ("indices", "values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_UNTYPED = ("UntypedStorage", "_UntypedStorage")


class DillType(Global):
    """A built-in type that the source asks dill for."""

    __slots__ = ()


class Context(NamedTuple):
    """What the readers of one source share."""

    files: Files
    budget: limits.Budget
    open: Callable[[Blob, Context], Checkpoint]
    wanted: Wanted
    depth: int = 0

    def open_nested(self, blob: Blob) -> Checkpoint:
        if self.depth >= limits.NESTED_CONTAINERS:
            raise limits.exceeded(f"it has more than {self.depth} containers inside each other")
        self.budget.spend(steps=100)
        return self.open(blob, self._replace(depth=self.depth + 1, wanted=Wanted()))


def storage_type(node: Node) -> tuple[DType, bool]:
    """The dtype of a storage class, and whether it is untyped. Like torch, go by name alone."""
    name = node.name if type(node) is Global else "?"
    if name in _UNTYPED:
        return dtypes.UINT8, True
    if name not in dtypes.BY_STORAGE:
        raise unsupported(f"it has a storage of the unknown type {name}")
    return dtypes.BY_STORAGE[name], False


def _dtype(node: Node) -> DType:
    if type(node) is not Global or node.full not in dtypes.BY_GLOBAL:
        raise unsupported(f"a tensor has the unknown dtype {getattr(node, 'full', '?')}")
    return dtypes.BY_GLOBAL[node.full]


def _expect(func: Global, args: Tuple, *counts: int) -> None:
    if len(args) not in counts:
        raise damaged(f"{func.name} is given {len(args)} arguments")


def _with_flags(tensor: Tensor, requires_grad: Node, hooks: Node, metadata: Node = None) -> Tensor:
    if type(requires_grad) is not bool:
        raise damaged("a tensor's requires_grad is not a bool")
    tensor.requires_grad = requires_grad
    if hooks is not None and (type(hooks) is not Call or hooks.steps or hooks.args):
        tensor.hooks = hooks
    if metadata is not None:
        flags = fields(metadata) if type(metadata) is Dict and len(metadata) <= 4 else None
        if flags is None or set(flags) - {"conj", "neg"}:
            raise unsupported("a tensor has metadata that belongs to another backend")
        tensor.conj, tensor.neg = "conj" in flags, "neg" in flags  # torch ignores the values
    return tensor


def _tensor_v1(func: Global, args: Tuple) -> Node:
    _expect(func, args, 4)
    return Tensor(*args)


def _tensor_v2(func: Global, args: Tuple) -> Node:
    _expect(func, args, 6, 7)
    storage, offset, shape, stride, *flags = args
    return _with_flags(Tensor(storage, offset, shape, stride), *flags)


def _tensor_v3(func: Global, args: Tuple) -> Node:
    _expect(func, args, 7, 8)
    tensor = Tensor(args[0], args[1], args[2], args[3], _dtype(args[6]))
    return _with_flags(tensor, args[4], args[5], *args[7:])


def _quantized(func: Global, args: Tuple) -> Node:
    _expect(func, args, 7)
    tensor = _with_flags(Tensor(*args[:4]), args[5], args[6])
    if type(args[4]) is not Tuple or tensor.dtype.kind != "quantized":
        raise damaged("a quantized tensor has no valid parameters")
    tensor.quantizer = args[4]
    return tensor


def _composite(
    func: Global, args: Tuple, layout: str, components: dict[str, Node], shape: Node
) -> Node:
    values = tensor_in(components["values"])
    if values is None:
        raise damaged(f"a {layout} tensor has no values")
    tensor = StoragelessTensor(func, args, layout, values.dtype, dimensions(shape))
    tensor.components = components
    return tensor


def _sparse(func: Global, args: Tuple) -> Node:
    _expect(func, args, 2)
    layout, data = args
    name = text_of(layout.args[0]) if type(layout) is Call and layout.args else None
    name = (name or getattr(layout, "full", "")).removeprefix("torch.")
    labels = _SPARSE_COMPONENTS.get(name, ())
    if not labels or type(data) is not Tuple or len(data) <= len(labels):
        raise unsupported("a sparse tensor has an unknown layout")
    return _composite(func, args, name, dict(zip(labels, data, strict=False)), data[len(labels)])


def _nested(func: Global, args: Tuple) -> Node:
    _expect(func, args, 4)
    components = dict(zip(("values", "sizes", "strides", "offsets"), args, strict=True))
    return _composite(func, args, "nested", components, ())


def _meta(func: Global, args: Tuple) -> Node:
    _expect(func, args, 4)
    tensor = StoragelessTensor(func, args, "meta", _dtype(args[0]), dimensions(args[1]))
    tensor.location = tensor.device = "meta"
    return tensor


def _wrapper(func: Global, args: Tuple) -> Node:
    _expect(func, args, 8)
    tensor = StoragelessTensor(func, args, "wrapper", _dtype(args[1]), dimensions(args[2]))
    tensor.location = device_of(args[6]) or text_of(args[6]) or "cpu"
    if tensor.location == "meta":
        tensor.device = "meta"
    return tensor


def _from_cpu_tensor(func: Global, args: Tuple) -> Node:
    _expect(func, args, 4)
    data = args[0]
    if type(data) is not Tensor or data.dtype is not _dtype(args[1]):
        raise unsupported("a device tensor's data is not a plain tensor of its own dtype")
    data.storage.location = text_of(args[2]) or device_of(args[2]) or "unknown"
    return _with_flags(data, args[3], None)


def _dill_type(_: Global, args: Tuple) -> Node:
    name = _DILL_TYPES.get(text_of(args[0]) or "") if len(args) == 1 else None
    return DillType("builtins", name) if name else None


class TorchDialect:
    """Reads the pickles of one container. `persistent` resolves that container's ids.

    `members` is the number of files in it, if it is an archive.
    """

    def __init__(
        self, context: Context, persistent: Callable[[Node], Node] | None = None, members: int = 0
    ) -> None:
        self.context = context
        self.budget = context.budget
        self.persistent = persistent or self._no_persistent
        self._nested_names: set[str] = set()
        self._members = members
        self._calls: dict[str, Callable[[Global, Tuple], Node]] = {
            **_PLAIN_CALLS,
            "collections.OrderedDict": self._ordered_dict,
            "torch.storage._load_from_bytes": self._load_from_bytes,
            "torch._utils._rebuild_device_tensor_from_numpy": self._from_numpy,
            "torch._utils._rebuild_xla_tensor": self._from_numpy,
            "torch._tensor._rebuild_from_type": self._from_type,
            "torch._tensor._rebuild_from_type_v2": self._from_type,
            "torch.tensor._rebuild_from_type": self._from_type,
            **dict.fromkeys(_CONSTRUCTORS, self._construct),
        }

    def read(self, blob: Blob, start: int = 0) -> Pickle:
        pickle = parse(blob, start, self)
        pickle.names |= self._nested_names
        return pickle

    def recognise(self, func: Global, args: Tuple) -> Node:
        if (make := self._calls.get(func.full)) is None or (node := make(func, args)) is None:
            return None
        self._members -= 1
        self.budget.spend_on_tensor(has_own_member=self._members >= 0)
        return node

    @staticmethod
    def _no_persistent(_: Node) -> Node:
        raise unsupported(
            "its pickle refers to data that is kept elsewhere. If it is the data.pkl of an "
            "unzipped checkpoint, keep that name and its data folder beside it"
        )

    def _ordered_dict(self, func: Global, args: Tuple) -> Node:
        """Python 2 passed the items as an argument. Make them assignments, as Python 3 does."""
        if len(args) != 1 or type(args[0]) is not list:
            return None
        self.budget.spend(steps=len(args[0]))
        if any(type(pair) not in (list, Tuple) or len(pair) != 2 for pair in args[0]):
            return None
        call = Call(func, Tuple())
        if args[0]:
            call.add(Dict(node for pair in args[0] for node in pair))
        return call

    def _load_from_bytes(self, func: Global, args: Tuple) -> Node:
        """A plain pickle holds each storage as a whole checkpoint."""
        _expect(func, args, 1)
        blob = inline.bytes_of(args[0], self.context.files)
        if blob is None:
            raise damaged("a storage has no data")
        inner = self.context.open_nested(blob)
        if not inner.format.from_torch_save:
            raise damaged("a storage's data is not a torch stream")
        self._nested_names |= inner.names
        return inner.root

    def _from_numpy(self, func: Global, args: Tuple) -> Node:
        _expect(func, args, 4)
        location = text_of(args[2]) or device_of(args[2]) or "unknown"
        tensor = inline.tensor_from_array(args[0], _dtype(args[1]), location, self.context.files)
        return _with_flags(tensor, args[3], None)

    def _from_type(self, func: Global, args: Tuple) -> Node:
        _expect(func, args, 4)
        maker, cls, inner_args, state = args
        if type(maker) is not Global or type(inner_args) is not Tuple or "from_type" in maker.name:
            raise unsupported("a tensor subclass is built in an unknown way")
        inner = self._calls[maker.full](maker, inner_args) if maker.full in self._calls else None
        if inner is None:
            inner = Call(maker, inner_args)
        elif type(inner) not in (Tensor, StoragelessTensor):
            raise unsupported("a tensor subclass is built in an unknown way")
        return Subclassed(func, cls, inner, state)

    def _construct(self, func: Global, args: Tuple) -> Node:
        """Before 0.3, `torch.FloatTensor()` or `torch.FloatStorage([...])` stood in pickles."""
        if len(args) > 1 or (args and type(args[0]) is not list):
            return None
        location = "cuda" if func.module == "torch.cuda" else "cpu"
        values = args[0] if args else []
        tensor = inline.tensor_from_list(values, _CONSTRUCTORS[func.full], location, self.budget)
        return tensor.storage if func.name.endswith("Storage") else tensor


_PLAIN_CALLS = {
    "torch._utils._rebuild_tensor": _tensor_v1,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_cpu_tensor,
    "dill._dill._load_type": _dill_type,
    "dill.dill._load_type": _dill_type,
}
_CONSTRUCTORS = {
    f"{module}.{name}": dtype
    for module in ("torch", "torch.cuda")
    for name, dtype in (dtypes.BY_STORAGE | dtypes.BY_TENSOR_TYPE).items()
    if dtype.numpy
}
