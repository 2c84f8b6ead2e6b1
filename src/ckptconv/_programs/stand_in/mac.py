"""Makes torch say what it says on a Mac: MPS is there, and CUDA is not."""

from __future__ import annotations

import copy
import platform
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..._tables.dtypes import BY_TENSOR_TYPE
from .. import calls, internals
from ..cuda_habits import answer_habits, memory_size
from ..findings import faults, places
from ..patches import Patches, answer, class_made_by
from ..streams import Event, Stream
from .marks import on_mps
from .stage import Stage

_Generator = torch.Generator


def pretend(patches: Patches, stage: Stage) -> None:
    _offer_mps(patches, stage)
    _withhold_cuda(patches, stage)
    _check_random_states(patches, stage)
    _keep_types_apart(patches)
    patches.set(torch, "Generator", class_made_by(partial(_generator, stage), _Generator))
    patches.set(platform, "processor", answer("arm"))  # Lightning asks
    patches.enter_context(internals.without_compiling())


def _offer_mps(patches: Patches, stage: Stage) -> None:
    yes, nothing, zero = answer(True), answer(), answer(0)
    both = {
        "is_available": yes,
        "device_count": answer(1),
        "synchronize": nothing,
        "empty_cache": nothing,
    }
    patches.set_all(
        torch.backends.mps, {"get_name": answer("Rehearsal"), "get_core_count": answer(1)}
    )
    for name in ("is_available", "is_built", "is_macos_or_newer", "is_macos13_or_newer"):
        patches.set(torch.backends.mps, name, yes)
    patches.set_all(
        torch.mps,
        {
            **both,
            **dict.fromkeys(("seed", "set_per_process_memory_fraction"), nothing),
            **dict.fromkeys(("current_allocated_memory", "driver_allocated_memory"), zero),
            "recommended_max_memory": memory_size,
            "manual_seed": stage.randomness.manual_seed,
            "get_rng_state": stage.randomness.get_state,
            "set_rng_state": stage.randomness.set_state,
            "Event": Event,
        },
    )
    amounts = [
        f"{most}memory_{what}" for most in ("", "max_") for what in ("allocated", "reserved")
    ]
    patches.set_all(
        torch.accelerator,
        {
            **both,
            **dict.fromkeys(("current_device_index", "current_device_idx", *amounts), zero),
            **dict.fromkeys(
                ("set_device_index", "set_device_idx", "set_stream", "reset_peak_memory_stats"),
                nothing,
            ),
            "current_accelerator": answer(torch.device("mps")),
            "current_stream": Stream,
            "memory_stats": lambda *_: defaultdict(int),
            "device_index": Stream,
            "get_memory_info": lambda *_: (memory_size(), memory_size()),
        },
    )
    patches.set(*internals.ACCELERATOR, answer(torch.device("mps")))
    patches.set(torch, "Event", Event)
    patches.set(torch, "Stream", _stream_class())
    patches.set_all(torch.mps.profiler, dict.fromkeys(("start", "stop"), nothing))


def _stream_class() -> type:
    real = torch.Stream

    def make(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device", args[0] if args else None)
        return real(*args, **kwargs) if calls.device_type(device) == "cpu" else Stream()

    return class_made_by(make, real)


def _check_random_states(patches: Patches, stage: Stage) -> None:
    def set_state(original: Callable[..., None], new_state: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(new_state, torch.Tensor) and on_mps(new_state):
            stage.fault(faults.RANDOM_STATE)
            new_state = new_state.cpu()
        original(new_state, *args, **kwargs)

    patches.wrap_all((torch, torch.random), "set_rng_state", set_state)


def _withhold_cuda(patches: Patches, stage: Stage) -> None:
    def start() -> None:
        """Whatever else needs CUDA cannot be played."""
        if places.direct_caller() is places.Owner.TORCH:
            stage.fault(faults.CUDA_CALL)
        raise faults.CUDA.error(faults.CUDA.message)

    def make_graph(*_: Any, **__: Any) -> None:
        stage.fault(faults.CUDA_CALL)
        raise faults.CUDA.error(faults.CUDA.message)

    def data_parallel(_: object, module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        stage.fault(faults.CUDA_CALL)
        given = inputs if isinstance(inputs, tuple) else (inputs,)
        return module(*given, **(kwargs.get("module_kwargs") or {}))

    graph = type("CUDAGraph", (), {"__init__": make_graph, "__module__": "torch.cuda"})
    patches.set_all(
        torch.cuda,
        {
            "is_available": lambda: stage.is_cuda_available(),
            "device_count": lambda: int(stage.is_cuda_available(is_a_count=True)),
            "CUDAGraph": graph,
            # These do nothing on a Mac, and raise nothing.
            "get_rng_state_all": lambda: [],
            **dict.fromkeys(("set_rng_state", "set_rng_state_all"), answer()),
        },
    )
    patches.set(*internals.CUDA_START, start)
    patches.set(torch.backends.cuda, "is_built", answer(False))
    patches.set(torch.version, "cuda", None)
    patches.wrap(torch.nn.parallel, "data_parallel", data_parallel)
    answer_habits(patches, partial(stage.fault, faults.CUDA_CALL), answer(False))


def _keep_types_apart(patches: Patches) -> None:
    """To torch's own classes, a tensor that is pretended to be on MPS is a torch.FloatTensor."""
    for name in (name for name in BY_TENSOR_TYPE if hasattr(torch.cuda, name)):
        names = {"__module__": "torch", "real": getattr(torch, name)}
        patches.set(torch, name, _CpuType(name, (), names))


class _CpuType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        real = vars(cls)["real"]
        return real(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(vars(cls)["real"], name)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, vars(cls)["real"]) and not on_mps(value)


def _generator(stage: Stage, device: Any = "cpu") -> torch.Generator:
    if calls.device_type(device) == "cuda":
        stage.fault(faults.CUDA)
    made = _OnMps() if calls.device_type(device) in ("mps", "cuda") else _Generator(device)
    stage.witness.made(made)
    return made


class _OnMps(_Generator):
    device = torch.device("mps")

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, (self.device,), super().__reduce__()[2]

    def clone_state(self) -> torch.Generator:
        return copy.copy(self)
