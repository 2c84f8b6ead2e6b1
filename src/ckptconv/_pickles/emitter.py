"""Graph to bytes.

Nodes are written depth first, as a pickler writes them, each with the kind of opcode that it was
read from. So loading makes the same calls in the same order, and a pickle that torch's
weights_only reader took stays one that it takes.
"""

from __future__ import annotations

import pickle as op
import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from .._errors import unsupported
from .._streaming.sections import Data, Stream
from .._tables import limits
from .nodes import (
    Built,
    Call,
    Dict,
    Effect,
    FrozenSet,
    Global,
    Node,
    Payload,
    Py2Str,
    Set,
    State,
    Tuple,
    Twin,
)


class Code(bytes):
    """Opcodes, to be written as they are."""

    __slots__ = ()


@dataclass
class Bytes:
    """A bytes value whose content is planned, not yet known."""

    sections: Sequence[Data]


@dataclass
class Emitted:
    sections: list[Data]
    names: set[str]
    basic: bool  # whether it has only the opcodes that torch's weights_only reader takes
    pieces: int  # each is a few opcodes, or one tensor


MARK, TUPLE, REDUCE, POP = Code(op.MARK), Code(op.TUPLE), Code(op.REDUCE), Code(op.POP)
_BATCH = 1000
_EMPTY = {list: op.EMPTY_LIST, Dict: op.EMPTY_DICT, Set: op.EMPTY_SET}
_FILL = {list: Code(op.APPENDS), Dict: Code(op.SETITEMS), Set: Code(op.ADDITEMS)}
_SHORT_TUPLE = {1: op.TUPLE1, 2: op.TUPLE2, 3: op.TUPLE3}
_CONSTANT = {None: op.NONE, True: op.NEWTRUE, False: op.NEWFALSE}
_SMALL = [op.BININT1 + bytes([n]) for n in range(256)]


def integer(value: int) -> bytes:
    if 0 <= value < 256:
        return _SMALL[value]
    if 0 <= value < 1 << 16:
        return op.BININT2 + value.to_bytes(2, "little")
    if -(1 << 31) <= value < 1 << 31:
        return op.BININT + value.to_bytes(4, "little", signed=True)
    size = max(8, value.bit_length() // 8 + 1)  # LibTorch reads only eight-byte longs
    head = op.LONG1 + bytes([size]) if size < 256 else op.LONG4 + size.to_bytes(4, "little")
    return head + value.to_bytes(size, "little", signed=True)


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return op.BINUNICODE + len(data).to_bytes(4, "little") + data


class Speller(Protocol):
    """Knows how to write each Built that is not a Call."""

    def construct(self, node: Built) -> Iterable[Node]:
        """The nodes and Code that build this node."""

    def shortcut(self, node: Built, fetch: Callable[[Node], bytes | None]) -> bytes | None:
        """The node as finished opcodes, if that is easy. `fetch` spells a node written before."""


def emit(root: Node, protocol: int, speller: Speller) -> Emitted:
    """Write a graph that was read at `protocol`."""
    emitter = _Emitter(protocol, speller)
    emitter.run(root)
    # Below protocol 3 loading renames Python 2 modules, and such a source relies on that.
    head = op.PROTO + bytes([emitter.needs if protocol >= 3 else 2])
    sections: list[Data] = []
    run = [head]
    for piece in emitter.out:
        if isinstance(piece, Stream):
            sections += [b"".join(run), piece]
            run = []
        else:
            run.append(piece)
    sections.append(b"".join([*run, op.STOP]))
    return Emitted(sections, emitter.names, emitter.basic, len(emitter.out))


class _Emitter:
    def __init__(self, protocol: int, speller: Speller) -> None:
        self.protocol = protocol
        self.speller = speller
        self.out: list[Node] = []
        self.names: set[str] = set()
        self.basic = True
        self.needs = 2  # the lowest protocol that has every opcode so far
        # By id: the piece of `out` that finishes the node, or once it has a memo slot, its GET.
        self.memo: dict[int, int | bytes] = {}
        self.slots = 0
        self.alive: list[Node] = []  # so that no id is reused
        self.constructing: set[int] = set()
        self.twins: dict[int, list[tuple[int, int]]] = {}
        self.repeats = 0

    def run(self, root: Node) -> None:
        out, memo = self.out, self.memo
        stack: list[Iterator[Node]] = [iter((root,))]
        while stack:
            for node in stack[-1]:
                kind = type(node)
                if kind is Code:
                    out.append(node)
                elif kind is str and id(node) not in memo:
                    memo[id(node)] = len(out)
                    self.alive.append(node)
                    out.append(text(node))
                elif kind is int and node.bit_length() < 64:
                    out.append(integer(node))
                elif kind is float:
                    out.append(op.BINFLOAT + struct.pack(">d", node))
                elif kind is bool or node is None:
                    out.append(_CONSTANT[node])
                elif (known := memo.get(id(node))) is not None:
                    out.append(known if type(known) is bytes else self._share(node))
                elif isinstance(node, Built):
                    code = None if node.steps else self._shortcut(node)
                    if code is None:
                        stack.append(self._built(node))
                        break
                    memo[id(node)] = len(out)
                    self.alive.append(node)
                    out.append(code)
                elif kind in _EMPTY:
                    stack.append(self._mutable(node))
                    break
                elif kind is Tuple or kind is FrozenSet:
                    stack.append(self._immutable(node))
                    break
                else:
                    self._leaf(node)
                    self._finished(node)
            else:
                stack.pop()

    def _finished(self, node: Node) -> None:
        """Note that the node is on top of the stack here, unless it was stored earlier.

        The latest place is best: LibTorch's memo holds a copy of what has been built so far.
        """
        if type(self.memo.get(id(node))) is not bytes:
            self.memo[id(node)] = len(self.out) - 1
            self.alive.append(node)

    def _shortcut(self, node: Built) -> bytes | None:
        if type(node) is not Call:
            return self.speller.shortcut(node, self._fetch)
        func = None if node.args or node.how != op.REDUCE else self._fetch(node.func)
        return func and func + op.EMPTY_TUPLE + op.REDUCE

    def _fetch(self, node: Node) -> bytes | None:
        known = self.memo.get(id(node))
        return self._share(node) if isinstance(known, int) else known

    def _share(self, node: Node) -> bytes:
        """Give a node a memo slot, now that it turns out to be used twice."""
        piece, slot = self.memo[id(node)], self.slots
        assert isinstance(piece, int)
        self.slots += 1
        put, get = (op.BINPUT, op.BINGET) if slot < 256 else (op.LONG_BINPUT, op.LONG_BINGET)
        index = slot.to_bytes(1 if slot < 256 else 4, "little")
        self.out[piece] += put + index
        self.memo[id(node)] = get + index
        return get + index

    def _uses(self, protocol: int) -> None:
        """Note an opcode that is not basic."""
        self.basic = False
        self.needs = max(self.needs, protocol)

    def _leaf(self, node: Node) -> None:
        kind = type(node)
        if kind is Global:
            self._global(node)
        elif kind is int:
            self.out.append(integer(node))
            self.basic &= self.out[-1][:1] == op.LONG1
        elif kind is Payload:
            self._sized(node.type, [Stream(node.blob)])
        elif kind is Bytes:
            self._sized(bytes, node.sections)
        else:
            self._sized(kind, [bytes(node)])

    def _sized(self, kind: type, sections: Sequence[Data]) -> None:
        size = sum(map(len, sections))
        if kind is Py2Str:
            code, width = (op.SHORT_BINSTRING, 1) if size < 256 else (op.BINSTRING, 4)
            self.basic &= size < 256
        elif kind is bytearray:
            code, width = op.BYTEARRAY8, 8
            self._uses(5)
        elif size >= 1 << 32:
            code, width = op.BINUNICODE8 if kind is str else op.BINBYTES8, 8
            self._uses(4)
        elif kind is str:
            code, width = op.BINUNICODE, 4
        else:
            code, width = op.BINBYTES, 4
            self._uses(3)
        self.out += [code + size.to_bytes(width, "little"), *sections, b""]

    def _global(self, node: Global) -> None:
        self.names.add(node.full)
        if node.module in IMPORT_MAPPING or (node.module, node.name) in NAME_MAPPING:
            self.needs = max(self.needs, 3)
        if "." in node.name:
            self.needs = max(self.needs, min(self.protocol, 4))
        spelled = node.module + node.name
        if spelled.isascii() and "\n" not in spelled:
            self.out.append(op.GLOBAL + f"{node.module}\n{node.name}\n".encode())
        else:
            self.out.append(text(node.module) + text(node.name) + op.STACK_GLOBAL)
            self._uses(4)

    def _fill(self, items: list[Node]) -> Iterator[Node]:
        kind = type(items)
        batch = 2 * _BATCH if kind is Dict else _BATCH
        for start in range(0, len(items), batch):
            yield MARK
            yield from items[start : start + batch]
            yield _FILL[kind]
            if kind is Set:
                self._uses(4)

    def _mutable(self, node: list[Node]) -> Iterator[Node]:
        self.out.append(_EMPTY[type(node)])
        self._finished(node)
        yield from self._fill(node)
        self._finished(node)

    def _immutable(self, node: list[Node]) -> Iterator[Node]:
        if type(node) is FrozenSet:
            self._uses(4)
            end = op.FROZENSET
        elif not node:
            self.out.append(op.EMPTY_TUPLE)
            return
        else:
            end = _SHORT_TUPLE.get(len(node), op.TUPLE)
        if id(node) in self.constructing:
            self.repeats += len(node)
            if self.repeats > limits.PICKLE_OBJECTS // 4:
                raise limits.exceeded("its tuples contain themselves in too many ways")
        self.constructing.add(id(node))
        marked = end in (op.TUPLE, op.FROZENSET)
        if marked:
            self.out.append(op.MARK)
        yield from node
        self.constructing.discard(id(node))
        if id(node) in self.memo:  # an item led back to it, so it has been built in there
            self.out.append(op.POP_MARK if marked else op.POP * len(node))
            self._uses(2)
            yield node
        else:
            self.out.append(end)
            self._finished(node)

    def _built(self, node: Built) -> Iterator[Node]:
        steps = node.steps
        if steps:
            spans = self._twin_spans(node)
            start, end = spans.pop() if len(spans) > 1 else spans[0]
            steps = steps[start:end]
            if steps and type(steps[0]) is Twin:
                self._uses(2)
                yield from (steps[0][0], POP, node)
                yield from self._steps(steps[1:])
                return
        if id(node) in self.constructing:
            raise unsupported("an object's constructor arguments contain the object itself")
        self.constructing.add(id(node))
        yield from self._call(node) if type(node) is Call else self.speller.construct(node)
        self.constructing.discard(id(node))
        self._finished(node)
        if steps:
            yield from self._steps(steps)
            self._finished(node)

    def _twin_spans(self, node: Built) -> list[tuple[int, int]]:
        """The node's steps, cut before each Twin. The last span is entered first."""
        if id(node) in self.twins:
            return self.twins[id(node)]
        cuts = [at for at, step in enumerate(node.steps) if type(step) is Twin]
        spans = list(zip([0, *cuts], [*cuts, len(node.steps)], strict=True))
        if cuts:
            self.twins[id(node)] = spans
        return spans

    def _call(self, node: Call) -> Iterable[Node]:
        if node.how == op.OBJ:
            self._uses(2)
            return MARK, node.func, *node.args, Code(op.OBJ)
        if node.how == op.NEWOBJ_EX:
            self._uses(4)
            return node.func, node.args, node.kwargs, Code(node.how)
        return node.func, node.args, Code(node.how)

    def _steps(self, steps: Sequence[list[Node]]) -> Iterator[Node]:
        for step in steps:
            if type(step) is State:
                yield from (step[0], Code(op.BUILD))
            elif type(step) is Effect:
                self._uses(2)
                yield from (step[0], POP)
            else:
                yield from self._fill(step)
