"""What a patch may define at the top of a file, and the names that it gives them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from string import Template
from typing import Any

from . import notes
from .scopes import FUNCTIONS, bindings, bound_name, scope_of
from .source import Edit, Source, Splice
from .splices import one_level

HAS_CUDA = "$torch.cuda.is_available()"
MPS_OR_CPU = '"mps" if $torch.backends.mps.is_available() else "cpu"'
DTYPES = {  # of torch.cuda.FloatTensor and its kin
    **{"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
}

_MAKER = '''
def ${{{name}}}(*args):
    """What torch.cuda.{kind}Tensor makes, on any device."""
    return $torch.empty(0, dtype=$torch.{dtype}, device=$DEVICE).new(*args)
'''
_DEFINITIONS = {
    "CONSTANT": f'\n$CONSTANT = "cuda" if {HAS_CUDA} else {MPS_OR_CPU}\n',
    "best_device": '''
def $best_device():
    """A function, as asking for CUDA at import would freeze CUDA_VISIBLE_DEVICES."""
    if $torch.cuda.is_available():
        return "cuda"
    return "mps" if $torch.backends.mps.is_available() else "cpu"
''',
    "gpu_or_best": '''
def $gpu_or_best(gpu):
    """That CUDA device where there is CUDA, and otherwise the best one."""
    return gpu if gpu is not None and $torch.cuda.is_available() else $DEVICE
''',
    "synchronize": '''
def $synchronize(device=None):
    """Waits for whichever GPU there is."""
    if $torch.cuda.is_available():
        $torch.cuda.synchronize(device)
    elif $torch.backends.mps.is_available():
        $torch.mps.synchronize()
''',
    "no_float64": '''
def $no_float64(tensor):
    """MPS has no float64. Any other dtype stays."""
    return tensor.float() if tensor.dtype == $torch.float64 else tensor
''',
    "move_loaded": '''
def $move_loaded(value, device):
    """Moves a checkpoint in place, with float32 for float64, which MPS lacks."""
    if isinstance(value, $torch.Tensor):
        dtype = $torch.float32 if value.dtype == $torch.float64 else value.dtype
        value.data = value.data.to(dtype).to(device)
    elif isinstance(value, $torch.nn.Module):
        $move_loaded(vars(value), device)
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            $move_loaded(item, device)
    return value
''',
    **{
        f"{kind.lower()}_tensor": _MAKER.format(name=f"{kind.lower()}_tensor", kind=kind, dtype=to)
        for kind, to in DTYPES.items()
    },
}


def choose_names(files: Iterable[Source], asks_late: bool) -> dict[str, str]:
    """Each is free in every file, so no `import *` can confuse it with the program's own."""
    taken = set()
    for file in files:
        ours = set(map(_defined_name, filter(_is_ours, file.tree.body)))
        taken |= {_name_in(node) for node in file.nodes} - ours
    names = {}
    for key in _DEFINITIONS:
        choices = ("DEVICE", "BEST_DEVICE") if key == "CONSTANT" else (key, f"portable_{key}")
        numbered = (f"{choices[1]}_{number}" for number in range(2, len(taken) + 3))
        names[key] = next(name for name in (*choices, *numbered) if name not in taken)
    return names | {"DEVICE": f"{names['best_device']}()" if asks_late else names["CONSTANT"]}


def _name_in(node: Any) -> str:
    return node.id if isinstance(node, ast.Name) else bound_name(node)


def _defined_name(statement: Any) -> str:
    return bound_name(statement.targets[0] if isinstance(statement, ast.Assign) else statement)


def _is_ours(statement: Any) -> bool:
    """Whether a patch has put it there."""
    if isinstance(statement, ast.FunctionDef):
        about = ast.get_docstring(statement)
        return any(f'"""{about}"""' in text for text in _DEFINITIONS.values())
    choice = r"\w*DEVICE\w* = 'cuda' if \S+ else 'mps' if \S+ else 'cpu'"
    return isinstance(statement, ast.Assign) and bool(re.fullmatch(choice, ast.unparse(statement)))


def with_definitions(file: Source, names: Mapping[str, str]) -> Source:
    """Of the helpers that its edits use, and of torch."""
    if not file.notes:
        return file
    opening = _opening(file, names)
    wanted = {node.id for node in file.nodes if isinstance(node, ast.Name)}
    for key in _DEFINITIONS:
        if names[key] in wanted:
            wanted |= set(
                re.findall(r"\w+", Template(_DEFINITIONS[key]).substitute(names, torch=file.torch))
            )
    bound = set(map(bound_name, file.nodes))
    texts = [text for key, text in _DEFINITIONS.items() if names[key] in wanted - bound]
    early = {bound_name(node) for statement in opening for node in ast.walk(statement)}
    lacks_torch = file.torch not in early and (bool(texts) or _lacks_torch_somewhere(file))
    if not texts and not lacks_torch:
        return file
    alias = "" if file.torch == "torch" else " as $torch"
    line = opening[-1].end_lineno if opening else _heading_lines(file)
    text = _laid_out(file, line, f"import torch{alias}\n" * lacks_torch, texts)
    at = file.line_starts[line]
    return file.edited([Edit(notes.DEFINITION, file.tree.body[0], [Splice(at, at, text)])], names)


def _lacks_torch_somewhere(file: Source) -> bool:
    for use in (n for n in file.nodes if isinstance(n, ast.Name) and n.id == file.torch):
        runs_later = scope_of(file, use) is not file.tree
        if not any(runs_later or b.lineno <= use.lineno for b in bindings(file, file.torch, use)):
            return True
    return False


def _opening(file: Source, names: Mapping[str, str]) -> list[Any]:
    """The statements up to the last import that comes before any edit could be needed."""
    body, length, has_torch = file.tree.body, 0, False
    helpers = "|".join(names[key] for key in _DEFINITIONS)
    for at, statement in enumerate(body):
        inside = list(ast.walk(statement))
        is_import = isinstance(statement, ast.Import | ast.ImportFrom)
        may_need = any(isinstance(node, (*FUNCTIONS, ast.ClassDef)) for node in inside)
        may_need |= any(
            re.fullmatch(f"cuda|{helpers}", _name_in(n) or getattr(n, "attr", "")) for n in inside
        )
        is_helper = has_torch and _is_ours(statement)
        if may_need and not is_import and not is_helper:
            break
        has_torch |= file.torch in map(bound_name, inside)
        is_opening = is_helper or any(isinstance(node, ast.alias) for node in inside)
        is_opening |= at == 0 and ast.get_docstring(file.tree) is not None
        if is_opening and not any(later.lineno == statement.end_lineno for later in body[at + 1 :]):
            length = at + 1
    return body[:length]


def _heading_lines(file: Source) -> int:
    """The comments at the very top, such as a shebang, an encoding or a licence."""
    lines = range(1, len(file.origins) + 1)
    return next(line for line in lines if not file.lines(line, line).startswith("#")) - 1


def _laid_out(file: Source, line: int, imports: str, definitions: list[str]) -> str:
    """With the blank lines that PEP 8 asks for, to go after that line."""
    text = imports + "".join("\n" * each.startswith("\ndef") + each for each in definitions)
    rest = file.text[file.line_starts[line] :]
    blank = rest[: len(rest) - len(rest.lstrip())].count("\n")
    wanted = 2 if "\ndef" in text or rest.lstrip().startswith(("def ", "class ")) else 1
    text += "\n" * max(wanted - blank, 0) * bool(definitions)
    return text.replace("    ", one_level(file))
