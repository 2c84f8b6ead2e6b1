"""Writes the table of torch's own layers, with the attributes that each one's forward reads.

Run it with the newest torch. Attributes that loading fills in by itself are left out.
"""

import ast
import inspect
import json
import sys
import textwrap
from pathlib import Path

from torch import nn

TABLE = Path(__file__).parents[1] / "src/ckptconv/_tables/layers.json"


def methods(cls, name):
    """Its own and those that it overrides, as syntax."""
    bases = cls.__mro__[: cls.__mro__.index(nn.Module)]
    found = (vars(base).get(name) for base in bases)
    sources = (inspect.getsource(f) for f in found if inspect.isfunction(f))
    return [ast.parse(textwrap.dedent(source)).body[0] for source in sources]


def on_self(nodes, context):
    return {
        node.attr
        for top in nodes
        for node in ast.walk(top)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, context)
        and getattr(node.value, "id", "") == "self"
    }


def always_set(statements):
    names = on_self([s for s in statements if not isinstance(s, ast.If)], ast.Store)
    branches = [s for s in statements if isinstance(s, ast.If)]
    return names.union(*(always_set(s.body) & always_set(s.orelse) for s in branches))


def needed(cls):
    if not issubclass(cls, nn.Module):
        return []
    always = always_set([s for method in methods(cls, "__init__") for s in method.body])
    read, waiting, reached = set(), {"forward"}, []
    while waiting:
        read |= waiting
        found = [method for name in waiting for method in methods(cls, name)]
        reached += found
        waiting = on_self(found, ast.Load) - read
    loading = methods(cls, "__setstate__")
    guards = [n for m in reached for n in ast.walk(m) if isinstance(n, ast.Call)]
    guards = [n for n in guards if getattr(n.func, "id", "") in ("hasattr", "getattr")]
    optional = {n.value for m in loading + guards for n in ast.walk(m) if hasattr(n, "kind")}
    optional |= on_self(loading, ast.Store) | set(dir(cls))
    return sorted((always & read) - optional)


def layers():
    modules = [m for name, m in sys.modules.items() if name.startswith("torch.nn.modules.")]
    return {
        f"{module.__name__.rpartition('.')[2]}.{name}": needed(cls)
        for module in sorted(modules, key=lambda module: module.__name__)
        for name, cls in sorted(vars(module).items())
        if inspect.isclass(cls) and cls.__module__ == module.__name__
    }


if __name__ == "__main__":
    rows = (f'  "{name}": {json.dumps(" ".join(names))}' for name, names in layers().items())
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
