"""One file of the program, and how an edit is spliced into it. Every other byte stays."""

from __future__ import annotations

import ast
import io
import re
import tokenize
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from string import Template
from typing import Any, NamedTuple

from ..findings.clues import span_of
from .notes import Note

_LINE_END = re.compile(r"\r\n|\r|\n")  # a form feed ends no line of Python


class Splice(NamedTuple):
    start: int
    end: int
    text: str  # with $torch and $NAME for helpers, double quotes, and \n for a line's end


class Edit(NamedTuple):
    note: Note
    node: Any
    splices: list[Splice]


@dataclass(frozen=True, eq=False)
class Source:
    path: str
    text: str
    encoding: str
    origins: tuple[int, ...]  # for each line, the one of the unedited file that it comes from
    notes: frozenset[tuple[int, Note]] = frozenset()  # the edits so far, by such lines

    @staticmethod
    def decode(path: str, content: bytes) -> Source | None:
        """None unless it is Python, and could be written back byte for byte."""
        try:
            encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
            text = content.decode(encoding)
        except (SyntaxError, UnicodeError):
            return None
        source = Source(path, text, encoding, tuple(range(1, len(_LINE_END.split(text)) + 1)))
        return source if source.is_sound and source.content == content else None

    @property
    def content(self) -> bytes:
        return self.text.encode(self.encoding)

    @property
    def is_sound(self) -> bool:
        try:
            return bool(self.tree and self.content)
        except (SyntaxError, ValueError):
            return False

    @cached_property
    def tree(self) -> ast.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those for a stray backslash
            return ast.parse(self.text)

    @cached_property
    def nodes(self) -> list[Any]:
        """Each before those inside it."""
        return list(ast.walk(self.tree))

    @cached_property
    def parents(self) -> dict[Any, Any]:
        return {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def around(self, node: Any) -> Iterator[Any]:
        """That node and those that hold it, from the innermost out."""
        while node is not None:
            yield node
            node = self.parents.get(node)

    def statement(self, node: Any) -> Any:
        return next(outer for outer in self.around(node) if isinstance(outer, ast.stmt))

    def next_call(self, node: Any) -> Any:
        """The whole of `node.method()`, if that is how it is used. Callers check."""
        return self.parents.get(self.parents[node])

    def block(self, statement: Any) -> list[Any]:
        """The list of statements that holds it."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    @cached_property
    def by_span(self) -> dict[object, Any]:
        kinds = ast.expr | ast.AugAssign
        return {span_of(node): node for node in self.nodes if isinstance(node, kinds)}

    @cached_property
    def line_starts(self) -> list[int]:
        """The text's end comes last."""
        return [0, *(end.end() for end in _LINE_END.finditer(self.text)), len(self.text)]

    def lines(self, first: int, last: int) -> str:
        return self.text[self.line_starts[first - 1] : self.line_starts[last]]

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        """ast counts columns in bytes of UTF-8."""
        return self.line_starts[line - 1] + len(self.lines(line, line).encode()[:column].decode())

    def text_of(self, node: Any) -> str:
        return self.text[self.start(node) : self.end(node)]

    def origin(self, line: int) -> int:
        return self.origins[max(min(line, len(self.origins)), 1) - 1]

    @cached_property
    def imported(self) -> dict[str, str]:
        """From each name that an import binds, to what it is."""
        found: dict[str, str] = {}
        for node in self.nodes:
            if isinstance(node, ast.Import):
                found |= {each.asname: each.name for each in node.names if each.asname}
            elif isinstance(node, ast.ImportFrom):
                owner = "." * node.level + (node.module or "")
                found |= {each.asname or each.name: f"{owner}.{each.name}" for each in node.names}
        return found

    def dotted(self, node: Any) -> str:
        """Its full name, such as "torch.cuda.synchronize", under whatever alias it is spelled."""
        if isinstance(node, ast.Attribute):
            return f"{self.dotted(node.value)}.{node.attr}"
        return self.imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def called(self, node: Any) -> str:
        return self.dotted(node.func) if isinstance(node, ast.Call) else ""

    @cached_property
    def torch(self) -> str:
        """This file's name for it."""
        return next((name for name, full in self.imported.items() if full == "torch"), "torch")

    def edited(self, edits: Iterable[Edit], names: Mapping[str, str]) -> Source:
        """An edit is left out if it touches an earlier one, or would not parse."""
        chosen: list[Edit] = []
        for edit in edits:
            taken = (splice for earlier in chosen for splice in earlier.splices)
            if not any(a.start <= b.end and b.start <= a.end for a in taken for b in edit.splices):
                chosen.append(edit)
        if chosen and not (whole := self._with(chosen, names)).is_sound:
            whole = self._with([e for e in chosen if self._with([e], names).is_sound], names)
        return whole if chosen and whole.text != self.text else self

    def _with(self, edits: list[Edit], names: Mapping[str, str]) -> Source:
        splices = [
            splice._replace(text=self._spelled(splice.text, edit.node, names))
            for edit in edits
            for splice in edit.splices
        ]
        text, origins, at = "", [self.origins[0]], 0
        for start, end, new in [*sorted(splices), Splice(len(self.text), len(self.text), "")]:
            origins += (
                self._origin_at(kept.end()) for kept in _LINE_END.finditer(self.text, at, start)
            )
            origins += [origins[-1]] * len(_LINE_END.findall(new))
            text, at = text + self.text[at:start] + new, end
            if not text or text[-1] in "\r\n":
                origins[-1] = self._origin_at(end)
        notes = {(self.origin(edit.node.lineno), edit.note) for edit in edits}
        return replace(self, text=text, origins=tuple(origins), notes=self.notes | notes)

    def _origin_at(self, offset: int) -> int:
        return self.origin(bisect_right(self.line_starts, offset))

    def _spelled(self, text: str, node: Any, names: Mapping[str, str]) -> str:
        """In the file's own manner."""
        text = Template(text).safe_substitute(names, torch=self.torch)
        strings = [outer for outer in self.around(node) if isinstance(outer, ast.JoinedStr)]
        if strings and strings[-1] is not node:  # before Python 3.12, its quote cannot recur
            is_single = self.text_of(strings[-1]).endswith('"')
        else:
            is_single = self._prefers_single_quotes
        if is_single and "'" not in text:
            text = re.sub('(?<!")"(?!")', "'", text)
        ending = _LINE_END.search(self.text)
        return text.replace("\n", ending[0]) if ending else text

    @cached_property
    def _prefers_single_quotes(self) -> bool:
        strings = (n for n in self.nodes if isinstance(n, ast.Constant) and type(n.value) is str)
        ends = [self.text_of(string)[-2:] for string in strings]
        singles = sum(end.endswith("'") for end in ends)
        return singles > sum(end.endswith('"') and end != '""' for end in ends)
