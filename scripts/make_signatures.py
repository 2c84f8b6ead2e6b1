"""Regenerate the table of TorchScript operators that take a dtype, from the installed torch."""

import json
from pathlib import Path

import torch

TABLE = Path(__file__).parent.parent / "src/ckptconv/_torchscript/signatures.json"
KINDS = {"ScalarType": "dtype", "Tensor": "tensor", "Device": "device", "bool": "bool"}
NUMBERS = ("int", "float", "complex", "number", "Layout", "MemoryFormat")


def parameter(argument: torch.Argument) -> str:
    """`name:kind`, with `*` before a keyword-only one and `=` after one that has a default."""
    name = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    kind = KINDS.get(name, "number" if name in NUMBERS else "other")
    if name.startswith("List["):
        kind = "list"
    if argument.name == "dtype" and name == "int":
        kind = "dtype"
    return f"{'*' * argument.kwarg_only}{argument.name}:{kind}{'=' * argument.has_default_value()}"


def signatures() -> dict[str, list[str]]:
    overloads: dict[str, set[str]] = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::"):
            spelled = " ".join(map(parameter, schema.arguments))
            overloads.setdefault(schema.name.removeprefix("aten::"), set()).add(spelled)
    return {op: sorted(all_) for op, all_ in sorted(overloads.items()) if ":dtype" in "".join(all_)}


if __name__ == "__main__":
    rows = (f"{json.dumps(op)}: {json.dumps(rest)}" for op, rest in signatures().items())
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
