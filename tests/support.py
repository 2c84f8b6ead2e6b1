"""What the tests share. Real torch is the reference throughout."""

import contextlib
import io
import json
import math
import os
import pickle
import re
import shutil
import struct
import subprocess
import sys
import zipfile
from collections import deque
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.jit import _freeze, _script, _serialization, _trace

import ckptconv
from ckptconv._cli.app import app

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_checkpoints"
MPS_CASTS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
for _name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"):
    if hasattr(torch, f"float8_{_name}"):
        MPS_CASTS[getattr(torch, f"float8_{_name}")] = torch.float16

# From 2.16, torch has only these private names. The product must not be helped by a patched torch.
jit = SimpleNamespace(
    freeze=_freeze.freeze,
    load=_serialization.load,
    save=_serialization.save,
    script=_script.script,
    trace=_trace.trace,
)


def save(value, path, device=None, legacy=False, **options):
    """`torch.save`, optionally with every storage tagged as if it were on `device`."""
    with mock.patch("torch.serialization.location_tag", return_value=device or "cpu"):
        torch.save(value, path, _use_new_zipfile_serialization=not legacy, **options)
    return Path(path)


def load(path, **options):
    """Only for files that the test itself made."""
    return torch.load(path, **{"weights_only": False, **options})


def run(*arguments, **options):
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "ckptconv", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def codes(report, severity=None):
    return [f.code for f in report.findings if severity in (None, f.severity)]


def files_in(folder):
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def assert_sound_zip(path):
    """The CRCs are right, and the storages are stored and aligned."""
    data = Path(path).read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        for info in archive.infolist():
            sizes = struct.unpack_from("<HH", data, info.header_offset + 26)
            assert (info.compress_type, (info.header_offset + 30 + sum(sizes)) % 64) == (0, 0)


def pretend_clone(source, file):
    """In place of the disk's own. Whatever the engine does not write over is the source's."""
    source.seek(0)
    shutil.copyfileobj(source, file)
    return True


def write_zip(path, named, root="archive/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in named.items():
            archive.writestr(root + name, data)
    return Path(path)


def pickle_zip(path, data):
    """A torch archive around a hand-written pickle."""
    return write_zip(path, {"data.pkl": data, "version": b"3\n"})


class Reduces:
    """Pickles as the given call."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def _bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    tensor = torch.view_as_real(tensor).reshape(-1) if tensor.is_complex() else tensor
    raw = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    bits = raw.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[raw.element_size()]
    )
    return bits.masked_fill(raw.float().isnan(), 1) if raw.is_floating_point() else bits


def assert_bits(actual, expected):
    """Equal bit for bit, negative zero included. NaNs match whatever their bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(_bits(actual), _bits(expected))


def assert_converted(actual, source, casts=MPS_CASTS, unpack=None):
    """`actual` is `source` with `casts` applied: the same types, order, sharing and views.

    `unpack` loads a checkpoint that is held as bytes. Without it, bytes must not change.
    """
    _Comparison(casts, unpack).run(actual, source)


class _Comparison:
    def __init__(self, casts, unpack):
        self.unpack = unpack
        self.casts = casts
        self.partners = {}
        self.alive = []
        self.views = {}
        self.todo = deque()

    def run(self, actual, source):
        self.todo.append((actual, source))
        while self.todo:
            self.compare(*self.todo.popleft())
        self.storages()

    def is_new_pair(self, a, b):
        """What is one thing on either side must be one thing on the other."""
        known = ("actual", a) in self.partners
        assert self.partners.setdefault(("actual", a), b) == b
        assert self.partners.setdefault(("source", b), a) == a
        return not known

    def pairs(self, a, b):
        self.todo.extend(zip(a, b, strict=True))

    def compare(self, a, b):
        assert type(a) is type(b)
        self.alive.append((a, b))
        if isinstance(b, float):
            assert repr(a) == repr(b) or (math.isnan(a) and math.isnan(b))
        elif isinstance(b, torch.dtype):
            assert a == (b if "float8" in str(b) else self.casts.get(b, b))
        elif isinstance(b, torch.device):
            assert a == (b if b.type == "cpu" else torch.device("mps" if self.casts else "cpu"))
        elif isinstance(b, np.ndarray | np.generic):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        elif isinstance(b, type | FunctionType | BuiltinFunctionType):
            assert a is b
        elif isinstance(b, bytes) and a != b and self.unpack:
            self.todo.append((self.unpack(a), self.unpack(b)))
        elif isinstance(b, str) and re.fullmatch(r"cuda(:\d+)?", b):
            assert a in (b, "mps" if self.casts else "cpu")
        elif b is None or isinstance(b, int | str | bytes | bytearray | complex | range | Path):
            assert a == b
        elif isinstance(b, tuple):
            self.pairs(a, b)
        elif isinstance(b, frozenset) or self.is_new_pair(id(a), id(b)):
            self.contents(a, b)

    def contents(self, a, b):
        if isinstance(b, torch.Tensor):
            self.tensors(a, b)
        elif isinstance(b, dict):
            self.pairs(a.items(), b.items())
        elif isinstance(b, list | deque):
            self.pairs(a, b)
        elif isinstance(b, set | frozenset):
            self.pairs(*(sorted(s, key=lambda item: repr(item).split(" at ")[0]) for s in (a, b)))
        if hasattr(b, "__dict__") and vars(b) is not b:
            self.pairs(vars(a).items(), vars(b).items())
        for name in getattr(type(b), "__slots__", ()):
            self.todo.append((getattr(a, name, None), getattr(b, name, None)))

    def tensors(self, a, b):
        dtype = self.casts.get(b.dtype, b.dtype)
        assert (a.dtype, a.layout, a.requires_grad) == (dtype, b.layout, b.requires_grad)
        assert a.shape == b.shape
        assert a.device.type == ("meta" if b.is_meta else "cpu")
        if b.is_quantized:
            assert torch.equal(a.int_repr(), b.int_repr())
            assert torch.equal(a.dequantize(), b.dequantize())
        elif b.layout != torch.strided:
            assert_bits(a.to_dense(), b.to(dtype).to_dense())
        elif not b.is_meta:
            a, b = a.as_subclass(torch.Tensor), b.as_subclass(torch.Tensor)
            assert_bits(a, b.to(dtype))
            assert a.stride() == b.stride()
            storage = b.untyped_storage()
            self.views.setdefault(storage.data_ptr() or id(b), []).append((a, b))

    def storages(self):
        """Views keep their places, unless they go to different dtypes and their storage is cut."""
        for views in self.views.values():
            casts = {(a.dtype, b.dtype) if a.dtype != b.dtype else None for a, b in views}
            for a, b in views if len(casts) == 1 else ():
                assert a.storage_offset() == b.storage_offset()
                if b.numel():
                    self.is_new_pair(
                        (a.untyped_storage().data_ptr(),), (b.untyped_storage().data_ptr(),)
                    )


def plain_pickle(value, path, protocol=pickle.DEFAULT_PROTOCOL, device=None):
    buffer = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value=device or "cpu"):
        pickle.dump(value, buffer, protocol)
    Path(path).write_bytes(buffer.getvalue())
    return Path(path)


def write_model(folder, files):
    """A value is saved by its name's suffix, with CUDA tags where the format has them."""
    for name, value in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, bytes):
            path.write_bytes(value)
        elif name.endswith(".json"):
            path.write_text(json.dumps(value))
        elif name.endswith(".safetensors"):
            save_file(value, path)
        else:
            save(value, path, "cuda:0")
    return Path(folder)


def weights_in(path):
    """There is no map_location, so a CUDA tag raises."""
    return load_file(path) if str(path).endswith(".safetensors") else torch.load(path)


def called(*arguments):
    """The command, in this process. Returns its exit code, and all that it printed."""
    screen = io.StringIO()
    with contextlib.redirect_stdout(screen), contextlib.redirect_stderr(screen):
        try:
            app([*map(str, arguments)])
        except SystemExit as stop:
            return stop.code, screen.getvalue()


def result_of(code):
    """What the last of these lines assigns."""
    names = {}
    exec(code, names)
    return names[code.splitlines()[-1].partition(" = ")[0]]


def pasted(*arguments):
    """Converts, and runs the lines that are printed for loading, with cpu for mps."""
    return result_of(printed_code(*arguments).replace('"mps"', '"cpu"'))


def printed_code(*arguments):
    return called("convert", *arguments)[1].partition("Load it with:\n")[2]


def refused(*arguments, **options):
    """The report of a conversion that is blocked, and writes nothing."""
    before = files_in(".")
    with pytest.raises(ckptconv.NotReady) as caught:
        ckptconv.convert(*arguments, **options)
    assert files_in(".") == before
    return caught.value.report


def found_in(report, severity):
    return [(f.code, f.path) for f in report.findings if f.severity == severity]
