"""A pickle that holds its own storages, as `pickle.dump` writes one."""

from __future__ import annotations

from .._tables.formats import PICKLE
from .storages import plan_storages
from .tensor_pickler import TensorPickler
from .torch_zip import embed
from .writer import Contents, OutputFile, Writer


def _plan(contents: Contents) -> list[OutputFile]:
    plan_storages(contents.tensors, contents.reshaped)
    file, clamp = OutputFile(format=PICKLE, weights_only=False), contents.options.clamps
    pickler = TensorPickler(file, "data", lambda inner: embed(inner, file, clamp), nested=True)
    file.sections = pickler.write(contents.checkpoint.pickles["data"])
    return [file]


WRITER = Writer(PICKLE, _plan, lambda loading: f'pickle.load(open({loading.path}, "rb"))')
