"""Every private part of torch that rehearsing and repairing rely on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.resources import files
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.distributed.utils import _recursive_to
from torch.jit import _script, _serialization, _trace
from torch.utils import _device, _python_dispatch, checkpoint
from torch.utils.data._utils import worker

_C: Any = torch._C
without_functions = _C.DisableTorchFunction
without_dispatch = _C._DisableTorchDispatch  # quicker, but it silences subclasses too
without_operators = _python_dispatch._disable_current_modes
redispatch_function: Callable[..., Any] = torch.overrides.redispatch_function
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
function_modes: Callable[[], int] = _C._len_torch_function_stack
is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled  # on the CPU, at least
function_mode_at = _C._get_function_stack_at
pop_function_mode = _C._pop_torch_function_stack
push_function_mode = _C._push_on_torch_function_stack
past_modes = _C._skip_one_hop_torch_function  # redispatch_function, less a call
PLAIN = frozenset([Tensor, torch.nn.Parameter])
attention_formula = torch._scaled_dot_product_attention_math
parse_to = _C._nn._parse_to
FACTORIES = frozenset(_device._device_constructors())
# Python methods of Tensor that call the C++ one of the same name, which torch reports as them.
SHADOWING = frozenset(
    method
    for name, method in vars(Tensor).items()
    if type(method) is FunctionType and name in vars(_C.TensorBase)
)
KERNEL_TABLE = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml")

# What to replace, as an object and the name of its attribute.
CUDA_START = torch.cuda, "_lazy_init"
ACCELERATOR = _C, "_get_accelerator"
STORAGE_TAGS = torch.serialization, "_package_registry"
CHECKPOINT_CHECKS = checkpoint, "_allowed_determinism_checks_to_fns"
REENTRANT_CHECKPOINT = checkpoint.CheckpointFunction, "forward"
_GENERATORS = [f"_checkpoint_without_reentrant_generator{end}" for end in ("_impl", "")]
PLAIN_CHECKPOINT = checkpoint, next(name for name in _GENERATORS if hasattr(checkpoint, name))
DISTRIBUTED = torch.distributed, getattr(torch.distributed, "distributed_c10d", None)
AUTOCAST_INPUTS = torch.amp.autocast_mode, "_cast"  # for custom_fwd
AUTOCAST_SWITCH = "_enabled"  # the attribute of torch.autocast
PROCESS_REDUCERS = ForkingPickler, "_extra_reducers"
SHARING = "_share_fd_cpu_", "_share_filename_cpu_"  # the methods of a storage that send it
PYTHON_HANDOVERS = [(m, "handle_torch_function") for m in (torch.nn.functional, torch._tensor)]
FAKING = fake_tensor.FakeTensorConverter, "from_real_tensor"
SCRIPT_MODULES = _script.ScriptModule, _script.RecursiveScriptModule
SCRIPT_FILES = _serialization
SCRIPT_CALLS = (_C.ScriptFunction, "__call__"), (_C.ScriptMethod, "__call__")
TRACERS = (
    (_trace, "_check_trace"),
    (_C, "_create_graph_by_tracing"),
    *((_C, f"_create_function_from_trace{how}") for how in ("", "_with_dict")),
    *((_C.ScriptModule, f"_create_method_from_trace{how}") for how in ("", "_with_dict")),
)
# These take tensors on two devices, besides the public ones in calls.py.
MIXING = torch._has_compatible_shallow_copy_type, torch._foreach_copy_
PACK, UNPACK = torch._pack_padded_sequence, torch._pad_packed_sequence

_IMPLICIT = _C.DispatchKey.CompositeImplicitAutograd
_is_functorch, _unwrap = _C._functorch.is_functorch_wrapped_tensor, _C._functorch.get_unwrapped
_graph_task, _has_storage = _C._current_graph_task_id, _C._has_storage
_push_dispatch, _pop_dispatch = _python_dispatch._push_mode, _python_dispatch._pop_mode


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Entering it changes nothing but this thread's own stack of modes."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and slow every call

    def __enter__(self) -> DispatchMode:
        _push_dispatch(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_dispatch()


class Operator(NamedTuple):
    name: str  # as native_functions.yaml has it, or "" outside aten
    writes: tuple[int | str, ...]  # the positions and keywords of the arguments that it changes
    aliases: bool  # whether it returns an argument, or a view of one
    decompose: Callable[..., Any] | None  # if it is made of other operators
    is_random: bool = False
    is_collective: bool = False


def describe(op: Any) -> Operator:
    schema = getattr(op, "_schema", None)
    if schema is None:
        return Operator("", (), False, None)
    written = [
        (at, a) for at, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write
    ]
    keys = ("CompositeImplicitAutograd", "CPU")
    is_made, has_own = (op.namespace == "aten" and _has_kernel(op, key) for key in keys)
    return Operator(
        op.name().removeprefix("aten::") if op.namespace == "aten" else "",
        tuple(a.name if a.kwarg_only else at for at, a in written),
        any(result.alias_info for result in schema.returns),
        (lambda *a, **k: op._op_dk(_IMPLICIT, *a, **k)) if is_made and not has_own else None,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_collective="c10d" in op.namespace,
    )


def with_constants(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A trace holds numbers as tensors. They reach a mode as numbers, which few operators take."""
    kinds = (str(argument.type) for argument in op._schema.arguments)
    return tuple(
        torch.tensor(arg, dtype=type(arg), device="cpu")  # type: ignore[arg-type]
        if kind == "Tensor" and isinstance(arg, int | float | complex)
        else arg
        for arg, kind in zip(args, kinds, strict=False)
    )


def _has_kernel(op: Any, key: str) -> bool:
    return bool(_C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key))


def overloads_of(name: str) -> list[Operator]:
    """Those of the aten operator with that name, if there is one."""
    return list(map(describe, _overloads(name)))


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in getattr(packet, "overloads", list)()]


def is_autocast_on_mps(name: str) -> bool:
    """Whether autocast casts for the aten operator of that name, or may for those it is made of."""
    return any(_has_kernel(op, "AutocastMPS") or describe(op).decompose for op in _overloads(name))


def storage_of(tensor: Any) -> Any:
    """That of its values. None where there is no telling, as for some subclasses."""
    if type(tensor) not in PLAIN:
        with without_functions():
            inner = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
            return storage_of(getattr(tensor, inner[0])) if inner else _own_storage(tensor)
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return _own_storage(tensor)


def _own_storage(tensor: Tensor) -> Any:
    if _is_functorch(tensor):
        return storage_of(_unwrap(tensor))
    if _has_storage(tensor):
        return tensor.untyped_storage()
    with without_operators(), without_functions(), torch.no_grad():
        if tensor.is_sparse:
            return tensor._values().untyped_storage()
        return None if tensor.is_mkldnn else tensor.values().untyped_storage()


def untyped(storage: Any) -> Any:
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def node_of(function: Any) -> type:
    """The class of the grad_fn that an autograd.Function leaves."""
    kind: type = function._backward_cls
    return kind


def backward_id() -> int:
    """Of the backward pass that is running, or -1."""
    return int(_graph_task())


def is_in_backward() -> bool:
    return backward_id() != -1


def moved_to(inputs: Any, device: torch.device) -> Any:
    """With each tensor in it on that device, as DistributedDataParallel moves its inputs."""
    return _recursive_to(inputs, device, False)[0]


@contextmanager
def as_the_only_worker(dataset: Any) -> Iterator[None]:
    """get_worker_info() answers as it does in a loader's worker."""
    threads = torch.get_num_threads()
    worker._worker_info = worker.WorkerInfo(
        id=0, num_workers=1, seed=torch.initial_seed(), dataset=dataset
    )
    try:
        yield
    finally:
        worker._worker_info = None
        torch.set_num_threads(threads)


def default_device() -> torch.device | None:
    """That of set_default_device or `with torch.device(...)`, whose mode lies beneath ours."""
    if _device.CURRENT_DEVICE is None:
        return None
    modes = map(function_mode_at, range(function_modes()))
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def import_compiler() -> None:
    """It keeps references to torch's functions as it loads, which must not be ours."""
    import torch._dynamo  # noqa: F401


def is_python(func: Any) -> bool:
    """Whether it is made of other calls, which redispatch_function would let a mode see."""
    return type(func) is FunctionType and func not in SHADOWING


def without_compiling() -> AbstractContextManager[Any]:
    """torch.compile would trace our own code in place of the program's."""
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
