"""Compares `rehearse` with the installed torch's own list of operators that fail on MPS.

Each of torch's OpInfos is run on its float32 samples. Exits 1 if rehearsing flags under 80% of
those listed as unimplemented, or is silent on under 99.5% of those that are not listed at all.
"""

import ast
import sys
import warnings
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import ckptconv

WIDE = (torch.float64, torch.complex128)


def lists_of_failures() -> Iterator[tuple[str, set[str]]]:
    """They are local variables, defined only on a Mac, so they are read and not imported."""
    tree = ast.parse(files("torch.testing._internal").joinpath("common_mps.py").read_text())
    function = next(n for n in ast.walk(tree) if getattr(n, "name", "") == "mps_ops_modifier")
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            pairs = zip(node.value.keys, map(ast.unparse, node.value.values), strict=True)
            yield name, {k.value for k, v in pairs if v == "None" or "torch.float32" in v}
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Set):
            yield ast.unparse(node.targets[0]), ast.literal_eval(node.value)


def has_own_exception(op: Any) -> bool:
    return any(
        getattr(each, "device_type", None) == "mps"
        and torch.float32 in (each.dtypes or [torch.float32])
        for each in op.decorators
    )


def codes_for(op: Any) -> set[str]:
    samples = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", torch.float32)]
    with ckptconv.rehearse() as rehearsal:
        for sample in samples:
            if any(getattr(leaf, "dtype", leaf) in WIDE for leaf in tree_leaves(sample)):
                continue
            first, args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("mps"), sample)
            op(first, *args, **kwargs | ({"device": "mps"} if "device" in kwargs else {}))
    return {finding.code for finding in rehearsal.findings} - {"never-used-mps"}


def main() -> int:
    warnings.simplefilter("ignore")
    lists = {name: keys for name, keys in lists_of_failures() if "COMPLEX" not in name}
    missing = lists.pop("UNIMPLEMENTED_XFAILLIST")
    lists.pop("UNIMPLEMENTED_XFAILLIST_SPARSE")
    unsure = set().union(*lists.values())
    flagged, silent = {}, {}
    for op in (op for op in op_db if op.supports_dtype(torch.float32, "cpu")):
        key = op.name + op.variant_test_name
        if key.startswith("jiterator"):  # these compile CUDA code
            continue
        if key in missing:
            flagged[key] = bool(codes_for(op))
        elif key not in unsure and not has_own_exception(op):
            silent[key] = not codes_for(op)
    print(f"torch {torch.__version__}")
    for title, results in {"Missing kernels flagged": flagged, "Others silent": silent}.items():
        wrong = [key for key, is_right in results.items() if not is_right]
        right = f"{len(results) - len(wrong)} of {len(results)}"
        print(f"{title}: {right}. Not: {', '.join(wrong) or 'none'}")
    return sum(flagged.values()) < 0.8 * len(flagged) or sum(silent.values()) < 0.995 * len(silent)


if __name__ == "__main__":
    sys.exit(int(main()))
