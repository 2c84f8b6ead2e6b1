"""All of the program's files, and what can be told only from them together."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..findings.clues import last_name
from ..findings.places import Place
from .helpers import choose_names
from .scopes import bound_name, scope_of
from .source import Edit, Source

_SETTING = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Program:
    files: Mapping[str, Source]  # by real path
    names: Mapping[str, str]  # of the helpers
    frozen: frozenset[Place] = frozenset()  # lines of the unedited files that must stay

    @staticmethod
    def of(files: Mapping[str, Source]) -> Program:
        asks_late = Program(files, {}).sets_visible_cards
        return Program(files, choose_names(files.values(), asks_late))

    def nodes(self) -> Iterator[tuple[Source, Any]]:
        return ((file, node) for file in self.files.values() for node in file.nodes)

    def edited(self, edits: Mapping[str, list[Edit]]) -> Program:
        """This very one, if nothing changes."""
        files = {
            path: file.edited(self._allowed(file, edits.get(path, [])), self.names)
            for path, file in self.files.items()
        }
        return self if files == self.files else replace(self, files=files)

    def _allowed(self, file: Source, edits: list[Edit]) -> Iterator[Edit]:
        for edit in edits:
            lines = range(edit.node.lineno, edit.node.end_lineno + 1)
            if self.frozen.isdisjoint(Place(file.path, file.origin(line)) for line in lines):
                yield edit

    @cached_property
    def sets_visible_cards(self) -> bool:
        """If so, asking for CUDA any earlier than the program did would undo that."""
        return any(is_card_setting(node) for _, node in self.nodes())

    @cached_property
    def switches_cards(self) -> bool:
        """If not, "cuda" is card 0."""
        switches = ("torch.cuda.set_device", "torch.cuda.device")
        return any(
            file.called(node) in switches and not re.search(r"\(0\b", ast.unparse(node))
            for file, node in self.nodes()
        )

    @cached_property
    def has_own_cuda(self) -> bool:
        """Whether one of its classes has a method of that name."""
        named = ((file, node) for file, node in self.nodes() if bound_name(node) == "cuda")
        return any(isinstance(file.parents[node], ast.ClassDef) for file, node in named)

    @cached_property
    def scripts_a_module(self) -> bool:
        calls = (node for file, node in self.nodes() if file.called(node) == "torch.jit.script")
        return any(last_name(each) not in self._own_functions for c in calls for each in c.args[:1])

    @cached_property
    def _own_functions(self) -> set[str]:
        return {node.name for _, node in self.nodes() if isinstance(node, ast.FunctionDef)}

    def may_be_scripted(self, file: Source, node: Any) -> bool:
        """TorchScript reads no global variable, so a helper would not compile there."""
        function = scope_of(file, node)
        decorators = map(file.dotted, getattr(function, "decorator_list", ()))
        is_forward = getattr(function, "name", "") == "forward"
        return "torch.jit.script" in decorators or (is_forward and self.scripts_a_module)

    @cached_property
    def defaults_to_the_gpu(self) -> bool:
        """Whether it has a flag called --device, and that does."""
        defaults = [
            ast.unparse(node.value)
            for file, node in self.nodes()
            if isinstance(node, ast.keyword) and node.arg == "default"
            if re.search(r"'-*device'", " ".join(map(ast.unparse, file.parents[node].args)))
        ]
        gpu = rf"'cuda(:\d)?'.*|{re.escape(self.names['DEVICE'])}"
        return bool(defaults) and all(re.fullmatch(gpu, each) for each in defaults)

    @cached_property
    def functions(self) -> dict[str, list[ast.FunctionDef]]:
        """By the name under which each is called."""
        found: dict[str, list[ast.FunctionDef]] = {}
        for file, node in self.nodes():
            if isinstance(node, ast.FunctionDef):
                owner = getattr(file.parents[node], "name", "")
                found.setdefault(owner if node.name == "__init__" else node.name, []).append(node)
        return found

    def parameter(self, call: ast.Call, argument: Any) -> str:
        """The name that it gets in the program's own function, if that is certain."""
        names = set()
        for function in self.functions.get(last_name(call), []):
            given = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
            names.add(dict(zip(call.args, given, strict=False)).get(argument, ""))
        return names.pop() if len(names) == 1 else ""

    @cached_property
    def device_names(self) -> set[str]:
        """Of the variables that are given to torch as a device."""
        found = set()
        for file, node in self.nodes():
            if isinstance(node, ast.keyword) and node.arg in ("device", "map_location"):
                found.add(node.value)
            elif file.called(node).endswith((".to", "torch.device")):
                found.update(node.args[:1])
        names = {last_name(node) for node in found if not isinstance(node, ast.Call)}
        return {name for name in names if name and "type" not in name}


def is_card_setting(node: Any) -> bool:
    return isinstance(node, ast.Constant) and node.value == _SETTING
