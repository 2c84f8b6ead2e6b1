"""Python imports this as it starts, because `rehearse` and `run` put its folder on PYTHONPATH.

It hides any other sitecustomize, such as Homebrew's, so it runs that one first. In a Python that
lacks this copy of ckptconv, it does nothing more.
"""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def _run_the_hidden_one() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _has_this_ckptconv() -> bool:
    found = importlib.util.find_spec("ckptconv")
    package = os.path.dirname(os.path.realpath(found.origin)) if found and found.origin else None
    return package == os.path.dirname(os.path.dirname(_HERE))


try:
    _run_the_hidden_one()
finally:
    if _has_this_ckptconv():
        importlib.import_module("ckptconv._programs.startup").begin()
