"""What torch's calls do with devices. The stand-in judges by this, and the repairs go by it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._tables.releases import Releases
from . import internals

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]
Function: TypeAlias = Callable[..., Any]

NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_TAKE_NO_NUMBER = frozenset(  # from the CPU, as elementwise calls do
    getattr(torch, name)
    for name in ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "embedding")
)
_FIXED_MOVES: dict[Any, tuple[str | None, torch.dtype | None]] = {
    Tensor.cuda: ("cuda", None),
    Tensor.cpu: ("cpu", None),
    Tensor.double: (None, torch.float64),
}
_PYTHON_TYPES = {
    float: torch.float64,
    int: torch.int64,
    bool: torch.bool,
    complex: torch.complex128,
}
NOT_TENSORS = frozenset([int, float, bool, str, type(None), slice, torch.Size])
_SLICES = frozenset([int, slice, type(None), type(...)])
MOVES = (Tensor.to, Tensor.type, Tensor.type_as, *_FIXED_MOVES)
ATTENTION = torch.nn.functional.scaled_dot_product_attention
NO_ATTENTION_DROPOUT = Releases(before=(2, 16))
FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
SPLITS = (Tensor.tensor_split, torch.tensor_split)
MIXING = frozenset(  # any of these tensors may be on the CPU
    [
        *(getattr(Tensor, f"{name}_as") for name in ("expand", "view", "reshape")),
        *(Tensor.copy_, Tensor.is_same_size, Tensor.is_set_to, Tensor.set_, Tensor.resize_as_),
        *(*SPLITS, Tensor.new, Tensor.new_tensor, Tensor.module_load, Tensor.fill_),
        *(torch.is_same_size, torch.result_type, torch.broadcast_tensors, *FROM_DATA),
        *(
            torch.atleast_1d,
            torch.atleast_2d,
            torch.atleast_3d,
            *internals.MIXING,
            internals.UNPACK,
        ),
    ]
)
WITH_LENGTHS: Mapping[Function, tuple[int, ...]] = {  # where whole numbers may be on the CPU
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), (1,)),
    torch.ctc_loss: (1, 2, 3),
    internals.PACK: (1,),
}
# These run the program's hooks. Each may be given a gradient for each output, by this keyword.
GIVEN_GRADIENTS: Mapping[Function, str] = {
    torch.autograd.backward: "grad_tensors",
    torch.autograd.grad: "grad_outputs",
}


def getter(name: str) -> Any:
    """What a mode is handed when the program reads this attribute of a tensor."""
    return getattr(Tensor, name).__get__


# Neither kind depends on a device, or makes a storage. They are half of all calls.
QUERIES = frozenset(
    [
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride),
        *(Tensor.is_floating_point, Tensor.is_contiguous),
        *map(getter, ("shape", "dtype", "ndim")),
    ]
)
VIEWS = frozenset(
    getattr(Tensor, name)
    for name in ("view", "transpose", "permute", "unsqueeze", "squeeze", "expand", "split", "chunk")
)
PASSIVE = QUERIES | VIEWS
# Most of the other calls of inference. Whatever its arguments, each becomes operators that MPS has
# and that have no limit in kernels.py. Its result is new, or shares the memory of its first
# argument or its `out`. Leaving one out only costs time.
COMMON = frozenset(
    getattr(owner, name)
    for name in (
        *("add", "sub", "mul", "div", "neg", "pow", "rsqrt", "tanh", "sigmoid", "where", "argmax"),
        *("addmm", "bmm", "matmul", "linear", "softmax"),
        *("relu", "gelu", "silu", "layer_norm", "dropout", "cat", "clone", "contiguous", "reshape"),
        *("__or__", "__and__", "__invert__", "__eq__", "__rsub__", "__bool__", "any", "mean"),
        *("embedding", "isin", "max"),
    )
    for owner in (torch, Tensor, torch.nn.functional)
    if hasattr(owner, name) and (owner is Tensor or not name.startswith("__"))
)
# The commonest calls that make a tensor from numbers alone. MPS has them all, with no limit.
COMMON_FACTORIES = frozenset(
    [torch.arange, torch.empty, torch.full, torch.ones, torch.tensor, torch.zeros]
)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        kind = type(value)  # isinstance is slow where it fails
        if kind in NOT_TENSORS:
            continue
        if kind is Tensor or isinstance(value, Tensor):
            found.append(value)
        elif (items := _items_of(value)) and not isinstance(items[0], float | str):
            found += tensors_in(items)
    return found


def _items_of(value: Any) -> Sequence[Any]:
    """Those of a list or a tuple. No method of a subclass is called: it may refuse."""
    kind = type(value)
    if kind is list or kind is tuple:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, tuple):
        return list(tuple.__iter__(value))
    return list(list.__iter__(value)) if issubclass(kind, list) else ()


def replaced(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of some arguments or results, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: replaced(item, change) for key, item in value.items()}
    if not tensors_in(_items_of(value)):
        return value
    kind, items = type(value), [replaced(item, change) for item in _items_of(value)]
    if hasattr(kind, "_fields"):  # a named tuple
        return tuple.__new__(kind, items)
    if kind.__module__ == "torch.return_types":
        return kind(items)
    return tuple(items) if issubclass(kind, tuple) else items


def plain_to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A subclass's own `to` has run by now, and would only lead back to us."""
    func: Callable[..., Tensor] = Tensor.to
    return func(tensor, *args, **kwargs)


def attention_needs_formula(args: Args, kwargs: Keywords) -> bool:
    """Whether MPS's kernel for scaled_dot_product_attention refuses these, for their dropout."""
    if not kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):
        return False
    inputs = [*args[:3], *(kwargs[key] for key in ("query", "key", "value") if key in kwargs)]
    wants_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    return not wants_gradient and NO_ATTENTION_DROPOUT.include_installed


def dtype_of_copy(func: Function, args: Args, kwargs: Keywords) -> torch.dtype | None:
    """What one of FROM_DATA, or `new_tensor`, casts its data to."""
    own = args[0].dtype if func is Tensor.new_tensor else None
    return asked_dtype((), kwargs) or own


def operands(func: Function, args: Args, kwargs: Keywords) -> list[Tensor]:
    """The tensors that must share a device, unless they are only numbers."""
    if func in MIXING:
        return []
    free = [
        at for at in WITH_LENGTHS.get(func, ()) if at < len(args) and isinstance(args[at], Tensor)
    ]
    kept = (arg for at, arg in enumerate(args) if at not in free or arg.is_floating_point())
    return tensors_in((*kept, *kwargs.values()))


def is_number(tensor: Tensor, func: Function) -> bool:
    return tensor.dim() == 0 and func not in _TAKE_NO_NUMBER


def index_tensors(index: Any) -> list[Tensor]:
    """Those that make indexing gather. A whole number in a tensor only selects."""
    return [t for t in tensors_in([index]) if t.dim() or t.dtype in (torch.bool, torch.uint8)]


def only_slices(index: Any) -> bool:
    """If so, indexing gives a view."""
    return _SLICES.issuperset(map(type, index if type(index) is tuple else (index,)))


def gathers(index: Any) -> bool:
    """If not, assigning is a copy, which may cross devices."""
    items = index if isinstance(index, tuple) else (index,)
    is_array = (
        isinstance(i, list) or (getattr(i, "ndim", 0) and not isinstance(i, Tensor)) for i in items
    )
    return any(is_array) or any(t.dim() for t in index_tensors(index))


def widened_for(tensor: Tensor, value: Tensor) -> Tensor:
    """A value that was narrowed for MPS, as it must be to be put into that CPU tensor."""
    return value.to(tensor.dtype) if NARROWER.get(tensor.dtype) is value.dtype else value


def stray_gradients(func: Function, args: Args, kwargs: Keywords) -> list[Tensor]:
    """Those given to one of GIVEN_GRADIENTS that are not on their output's device."""
    outputs, gradients = (
        each if isinstance(each, list | tuple) else [each]
        for each in (args[0], kwargs.get(GIVEN_GRADIENTS[func]))
    )
    return [
        gradient
        for output, gradient in zip(outputs, gradients, strict=False)
        if isinstance(output, Tensor) and isinstance(gradient, Tensor)
        if gradient.dim() and gradient.is_mps != output.is_mps
    ]


def unpinned(kwargs: Keywords | None) -> Keywords:
    """Pinned memory only makes a move faster, and asking for it needs a real GPU."""
    if kwargs and "pin_memory" in kwargs:
        return {key: value for key, value in kwargs.items() if key != "pin_memory"}
    return kwargs or {}


def with_cuda_for_a_number(args: Args, kwargs: Keywords) -> Args:
    """To a program written for CUDA, `model.to(0)` and `torch.device(0)` mean the first card."""
    return (f"cuda:{args[0]}",) if len(args) == 1 and type(args[0]) is int and not kwargs else args


def asked_dtype(args: Args, kwargs: Keywords) -> torch.dtype | None:
    """By keyword, or last, as in x.softmax(0, torch.float64)."""
    asked = kwargs.get("dtype", args[-1] if args else None)
    if isinstance(asked, torch.dtype):
        return asked
    return _PYTHON_TYPES.get(asked) if type(asked) is type else None


def device_type(device: Any) -> str:
    """On a Mac, a bare number means MPS."""
    return "mps" if isinstance(device, int) else str(device).partition(":")[0]


def named_device(func: Function, kwargs: Keywords) -> Any:
    device = kwargs.get("device")
    return internals.default_device() if device is None and func in internals.FACTORIES else device


class Move(NamedTuple):
    """What one of MOVES asks for. None leaves that as it is."""

    device: Any = None
    dtype: torch.dtype | None = None
    options: Mapping[str, Any] = {}


def move_in(
    func: Function, args: Args, kwargs: Keywords, device_of: Callable[[Tensor], Any]
) -> Move:
    options = {key: kwargs[key] for key in ("copy", "memory_format") if kwargs.get(key)}
    given = [*args[1:], *(kwargs[k] for k in ("device", "dtype", "tensor", "other") if k in kwargs)]
    if func is Tensor.type:
        return _move_to_type(given[0])
    if func in _FIXED_MOVES:
        return Move(*_FIXED_MOVES[func], options)
    device = dtype = None
    for value in given:
        if isinstance(value, Tensor):
            device, dtype = device_of(value), value.dtype
        elif isinstance(value, torch.dtype | type):
            dtype = _PYTHON_TYPES[value] if isinstance(value, type) else value
        elif value is not None and not isinstance(value, bool):
            device = value
    if [value for value in given if isinstance(value, bool)][1:] == [True]:  # after non_blocking
        options["copy"] = True
    return Move(device, dtype, options)


def type_asked_for(args: Args, kwargs: Keywords) -> Any:
    """By a call of Tensor.type. None if it only asks for the tensor's own."""
    return args[1] if args[1:] else kwargs.get("dtype")


def names_mps_type(kind: Any) -> bool:
    return isinstance(kind, str) and kind.startswith("torch.mps.")


def _move_to_type(kind: Any) -> Move:
    """Such as torch.cuda.FloatTensor, or its name. torch.FloatTensor is on the CPU."""
    if isinstance(kind, torch.dtype):
        return Move(None, kind)
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    place, _, own = name.removeprefix("torch").rpartition(".")
    return Move(
        place[1:] or "cpu",
        torch.get_default_dtype() if own == "Tensor" else getattr(torch, own).dtype,
    )
