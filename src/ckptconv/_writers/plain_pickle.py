"""A pickle that holds its own storages, as `pickle.dump` writes one."""

from __future__ import annotations

from .._report import Snippet
from .._tables.formats import PICKLE
from .pickled import plan_pickle
from .storages import plan_storages
from .writer import Contents, Loading, OutputFile, Writer, call, quoted


def _plan(contents: Contents) -> list[OutputFile]:
    plan_storages(contents.tensors, contents.reshaped)
    return [plan_pickle(contents.checkpoint, contents)]


def _snippet(loading: Loading) -> Snippet:
    file = f'open({quoted(loading.path)}, "rb")'
    encoding = "latin1" if loading.from_python_2 else None
    return Snippet(("import pickle", call("pickle.load", file, encoding=encoding)))


WRITER = Writer(PICKLE, _plan, _snippet)
