"""What the names in a pickle mean for whoever loads it."""

from __future__ import annotations

from collections.abc import Iterable, Set

from .._tables import dtypes, releases

_REBUILD = (
    *("parameter", "parameter_with_state", "qtensor", "tensor", "tensor_v2", "tensor_v3"),
    *("sparse_tensor", "meta_tensor_no_storage", "nested_tensor", "wrapper_subclass"),
    *("device_tensor_from_numpy", "device_tensor_from_cpu_tensor"),
)
_TYPES = [d for d in dtypes.ALL if d.storage]
_REAL = [d.storage for d in _TYPES if d.kind in ("float", "int")]

# The names that some torch.load allows with weights_only=True. A test holds this to torch's list.
SAFE = frozenset(
    {
        *("_codecs.encode", "builtins.bytearray", "builtins.complex", "builtins.set"),
        *("collections.Counter", "collections.OrderedDict"),
        *("torch.Size", "torch.Tensor", "torch.device", "torch.nn.parameter.Parameter"),
        *("torch.storage.TypedStorage", "torch.storage.UntypedStorage"),
        *("torch.serialization._get_layout", "torch._tensor._rebuild_from_type_v2"),
        *(f"torch.per_{a}_{b}" for a in ("tensor", "channel") for b in ("affine", "symmetric")),
        "torch.per_channel_affine_float_qparams",
        *(f"torch._utils._rebuild_{name}" for name in _REBUILD),
        *dtypes.BY_GLOBAL,
        *(f"torch.{d.storage}Storage" for d in _TYPES),
        *(f"torch.cuda.{d.storage}Storage" for d in _TYPES if d.kind != "quantized"),
        *(f"{module}.{name}Tensor" for module in ("torch", "torch.cuda") for name in _REAL),
        *(
            f"{module}.sparse.{name}Tensor"
            for module in ("torch", "torch.cuda")
            for name in _REAL
            if name != "Bool"
        ),
    }
)

_DANGEROUS_PACKAGES = {
    *("os", "posix", "nt", "sys", "subprocess", "pty", "shutil", "multiprocessing", "asyncio"),
    *("socket", "ssl", "http", "urllib", "urllib3", "requests", "httpx", "aiohttp", "ftplib"),
    *("smtplib", "webbrowser", "runpy", "importlib", "pkgutil", "pydoc", "code", "codeop", "pdb"),
    *("bdb", "timeit", "profile", "cProfile", "trace", "ctypes", "marshal", "pickle", "_pickle"),
    *("pip", "venv", "ensurepip", "_socket", "_posixsubprocess", "_ctypes", "tempfile"),
}
FUNCTION_MAKERS = {  # how a lambda is pickled. Its code runs only when something calls it
    *("types.CodeType", "types.FunctionType", "cloudpickle.cloudpickle._make_function"),
    *(f"dill._dill.{name}" for name in ("_create_code", "_create_function", "_import_module")),
}
_DANGEROUS_NAMES = {
    *FUNCTION_MAKERS,
    *(f"builtins.{name}" for name in ("eval", "exec", "execfile", "compile", "open", "__import__")),
    *("builtins.breakpoint", "builtins.globals", "builtins.apply", "io.open", "_io.open"),
    *("operator.methodcaller", "_operator.methodcaller", "dill._dill._eval_repr", "joblib.load"),
    *("torch.load", "torch.serialization.load", "torch.hub.load", "numpy.load"),
    *("dill.load", "dill.loads", "dill._dill.load", "dill._dill.loads", "io.FileIO", "_io.FileIO"),
    "numpy.testing._private.utils.runstring",
}
_ONLY_DATA = {  # though their packages are dangerous
    *(f"os.{name}" for name in ("stat_result", "terminal_size", "times_result", "PathLike")),
    *("posix.uname_result", "posix.times_result", "subprocess.CompletedProcess"),
    *("urllib.parse.ParseResult", "urllib.parse.SplitResult", "http.HTTPStatus"),
    *("socket.AddressFamily", "socket.SocketKind"),
}


def are_allowed(names: Set[str]) -> bool:
    """Whether the installed torch takes all these names with weights_only=True."""
    doubtful = (some for name, some in releases.SAFE_NAMES.items() if name in names)
    return names <= SAFE and all(some.include_installed for some in doubtful)


def beyond_safe(names: Iterable[str]) -> list[str]:
    """TorchScript's own classes are defined in the archive, so they are not imports."""
    return sorted(n for n in names if n not in SAFE and not n.startswith("__torch__."))


def is_dangerous(name: str) -> bool:
    """A list of the well-known ways to run code. No list can be complete."""
    parts = name.split(".")
    if parts[0] in _DANGEROUS_PACKAGES or name in _DANGEROUS_NAMES:
        return name not in _ONLY_DATA
    # From protocol 4 a name may reach through a harmless module: torch, "os.system".
    return not {"os", "subprocess", "__builtins__", "__globals__"}.isdisjoint(parts[1:])
