"""The state of a pickle being read, and its less common opcodes."""

from __future__ import annotations

import codecs
import pickle as op
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from .._errors import unsupported
from .._streaming.blobs import Blob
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
    Pickle,
    Py2Str,
    Set,
    State,
    Tuple,
    Twin,
)

WINDOW = 1 << 16
INLINE = 4096  # longer strings stay in the file
MARGIN = INLINE + 16  # so any opcode with an inline argument fits in the window

_U32 = struct.Struct("<I").unpack_from
_TWO_LINES = re.compile(rb"(.*)\n(.*)\n").match

_SIZED: dict[bytes, tuple[int, type]] = {  # bytes in the length, type of the value
    op.SHORT_BINUNICODE: (1, str),
    op.BINUNICODE: (4, str),
    op.BINUNICODE8: (8, str),
    op.SHORT_BINBYTES: (1, bytes),
    op.BINBYTES: (4, bytes),
    op.BINBYTES8: (8, bytes),
    op.SHORT_BINSTRING: (1, Py2Str),
    op.BINSTRING: (4, Py2Str),
    op.BYTEARRAY8: (8, bytearray),
    op.LONG1: (1, int),
    op.LONG4: (4, int),
}
_BASIC = {op.BINUNICODE, op.SHORT_BINSTRING, op.LONG1, op.PROTO, op.EMPTY_SET}
_BASIC |= {op.APPEND, op.APPENDS, op.SETITEM, op.SETITEMS, op.EMPTY_LIST}
_BY_LINE: dict[bytes, Callable[[bytes], Node]] = {
    op.INT: lambda line: line == b"01" if line in (b"00", b"01") else int(line, 0),
    op.LONG: lambda line: int(line.removesuffix(b"L"), 0),
    op.FLOAT: float,
    op.STRING: lambda line: Py2Str(codecs.escape_decode(line[1:-1])[0]),
    op.UNICODE: lambda line: line.decode("raw-unicode-escape"),
}
_TEXTUAL = {*_BY_LINE, op.GET, op.PUT, op.PERSID}
_FILLERS: dict[bytes, type[list[Node]]] = {op.SETITEMS: Dict, op.APPENDS: list, op.ADDITEMS: Set}
_MARKED: dict[bytes, type[list[Node]]] = {op.LIST: list, op.DICT: Dict, op.FROZENSET: FrozenSet}


# Given the window, a position and the memo, it runs the opcodes of a call's arguments and its
# REDUCE as one, and returns the result and the position after them. It may leave out memo slots
# that are new. If the opcodes are not the usual ones it returns None, and has changed nothing.
Phrase: TypeAlias = Callable[[bytes, int, dict[int, Node]], tuple[Node, int] | None]


class Dialect(Protocol):
    """What the format around a pickle knows about it."""

    @property
    def budget(self) -> limits.Budget: ...

    @property
    def calls(self) -> Mapping[str, Callable[[Global, Tuple], Node]]:
        """By name, functions that give a node to stand for a call, or None to keep the call."""

    def persistent(self, identifier: Node) -> Node: ...

    def phrase_after(self, func: Global) -> Phrase | None:
        """For a function that is called many times over, in nearly the same words."""


class Machine:
    def __init__(self, blob: Blob, start: int, dialect: Dialect) -> None:
        self.blob = blob
        self.dialect = dialect
        self.pickle = Pickle(None, protocol=0)
        self.memo: dict[int, Node] = {}
        self.marks: list[list[Node]] = []
        self.stack: list[Node] = []
        self.data = b""  # the window, which begins at `base`
        self.base = self.position = start
        self.spent = (0, 0)

    def _charged(self, value: Node) -> Node:
        """One wide character makes every character of a string take four bytes."""
        if type(value) is str and not value.isascii():
            self.dialect.budget.spend(text=3 * len(value))
        return value

    def _wide(self, encoded: bytes) -> Node:
        return self._charged(encoded.decode("utf-8", "surrogatepass"))

    def _spend(self, pos: int, steps: int, made: int) -> None:
        objects = made + len(self.memo) + len(self.marks)
        text = min(pos, len(self.data))
        self.dialect.budget.spend(steps - self.spent[0], objects - self.spent[1], text)
        self.spent = steps, objects

    def _refill(self, pos: int, steps: int, made: int) -> bytes:
        self._spend(pos, steps, made)
        self.base += pos
        self.data = self.blob.read(self.base, WINDOW)
        if not self.data:
            raise EOFError
        return self.data

    def _stop(self, stack: list[Node], pos: int) -> Pickle:
        self.pickle.root = stack.pop()
        self.pickle.end = self.base + pos
        for left in (*self.marks, stack):
            self.pickle.discarded += [node for node in left if isinstance(node, Built)]
        return self.pickle

    def _other(self, code: bytes, pos: int, just_called: bool) -> int:
        """Run one opcode and return the position after it."""
        stack = self.stack
        node: Node
        if code == op.BUILD:
            self._fill(State((stack.pop(),)))
            return pos
        if code == op.GLOBAL:
            return self._named(pos)
        if code not in _BASIC:
            self.pickle.basic = False
        if code in _SIZED:
            return self._sized(*_SIZED[code], pos)
        if code in _TEXTUAL:
            return self._textual(code, pos)
        if code in _FILLERS:
            self._fill(_FILLERS[code](self._pop_mark()))
        elif code == op.DUP:
            stack.append(stack[-1])
        elif code == op.APPEND:
            self._fill([stack.pop()])
        elif code == op.SETITEM:
            self._fill(Dict([stack.pop(-2), stack.pop()]))
        elif code == op.EMPTY_LIST:
            stack.append([])
        elif code == op.EMPTY_SET:
            stack.append(Set())
            self.dialect.budget.spend(steps=5)
        elif code == op.INST:
            pos = self._named(pos)
            node = Call(stack.pop(), Tuple(self._pop_mark()), op.OBJ)
            self.stack.append(node)
        elif code == op.STACK_GLOBAL:
            stack.append(self._global(stack.pop(-2), stack.pop()))
        elif code == op.PROTO:
            self.pickle.protocol = self.data[pos]
            if self.pickle.protocol > 5:
                raise ValueError
            return pos + 1
        elif code == op.FRAME:
            return pos + 8
        elif code in _MARKED:
            node = _MARKED[code](self._pop_mark())
            if code == op.DICT and len(node) % 2:
                raise ValueError
            self.stack.append(node)
        elif code == op.OBJ:
            items = self._pop_mark()
            self.stack.append(Call(items[0], Tuple(items[1:]), op.OBJ))
        elif code == op.NEWOBJ_EX:
            kwargs, args = stack.pop(), stack.pop()
            if type(args) is not Tuple or type(kwargs) is not Dict:
                raise ValueError
            stack[-1] = Call(stack[-1], args, op.NEWOBJ_EX, kwargs)
        elif code == op.POP and stack:
            node = stack.pop()
            if isinstance(node, Built):
                self._discard(node, pos, just_called or getattr(node, "kwargs", None) is not None)
        elif code in (op.POP, op.POP_MARK):
            self.pickle.discarded += [n for n in self._pop_mark() if isinstance(n, Built)]
        elif code in (op.EXT1, op.EXT2, op.EXT4, op.NEXT_BUFFER, op.READONLY_BUFFER):
            raise unsupported("its pickle refers to extension codes or buffers outside the file")
        else:
            raise ValueError
        return pos

    def _textual(self, code: bytes, pos: int) -> int:
        line, pos = self._line(pos)
        self.dialect.budget.spend(steps=8)
        if code == op.GET:
            self.stack.append(self.memo[_memo_index(line)])
        elif code == op.PUT:
            self.memo[_memo_index(line)] = self.stack[-1]
        elif code == op.PERSID:
            self.stack.append(self.dialect.persistent(line.decode("ascii")))
        else:
            if code in (op.INT, op.LONG) and len(line) > INLINE:
                raise limits.exceeded("its pickle holds a number with thousands of digits")
            self.stack.append(self._charged(_BY_LINE[code](line)))
        return pos

    def _pop_mark(self) -> list[Node]:
        items, self.stack = self.stack, self.marks.pop()
        return items

    def _fill(self, step: list[Node]) -> None:
        target = self.stack[-1]
        if type(step) is Dict and len(step) % 2:
            raise ValueError
        if type(target) is type(step):
            target.extend(step)
        elif isinstance(target, Built):
            target.add(step)
        elif step:
            raise ValueError

    def _named(self, pos: int) -> int:
        """Push the global that the next two lines name."""
        if lines := _TWO_LINES(self.data, pos):
            (module, name), pos = lines.groups(), lines.end()
        else:
            module, pos = self._line(pos)
            name, pos = self._line(pos)
        self.stack.append(self._global(module.decode(), name.decode()))
        return pos

    def _global(self, module: Node, name: Node) -> Global:
        if type(module) is not str or type(name) is not str or len(module + name) > INLINE:
            raise ValueError
        node = Global(module, name, self.pickle.protocol)
        self.dialect.budget.spend(8, 2, len(node.full))
        self.pickle.names.add(node.full)
        return node

    def _sized(self, width: int, kind: type, pos: int) -> int:
        size = int.from_bytes(self.data[pos : pos + width], "little")
        pos += width
        if self.base + pos + size > self.blob.size:
            raise EOFError
        value: Any = self.data[pos : pos + size] if size < INLINE else None
        if kind is int:
            if value is None:
                raise limits.exceeded("its pickle holds a number with thousands of digits")
            value = int.from_bytes(value, "little", signed=True)
        elif value is None:
            value = Payload(kind, self.blob.slice(self.base + pos, size))
            self.dialect.budget.spend(text=-min(size, len(self.data) - pos))
        else:
            value = value.decode("utf-8", "surrogatepass") if kind is str else kind(value)
        self.stack.append(self._charged(value))
        return pos + size

    def _line(self, pos: int) -> tuple[bytes, int]:
        end = self.data.find(b"\n", pos)
        if end >= 0:
            return self.data[pos:end], end + 1
        pieces, at = [], pos
        while piece := self.blob.read(self.base + at, WINDOW):
            piece, found, _ = piece.partition(b"\n")
            self.dialect.budget.spend(text=len(piece))
            pieces.append(piece)
            at += len(piece)
            if found:
                return b"".join(pieces), at + 1
        raise EOFError

    def _discard(self, node: Built, pos: int, fresh: bool) -> None:
        """Attach a popped call to the object that it was made for."""
        top = self.stack[-1] if self.stack else None
        following = self._fetched_at(pos)
        if fresh and following is not node and _are_twins(node, following, top):
            following.add(Twin([node]))
        elif fresh and isinstance(top, Built):
            top.add(Effect([node]))
        else:
            self.pickle.discarded.append(node)

    def _fetched_at(self, pos: int) -> Node:
        code = self.data[pos : pos + 1]
        if code == op.BINGET:
            return self.memo.get(struct.unpack_from("B", self.data, pos + 1)[0])
        if code == op.LONG_BINGET:
            return self.memo.get(_U32(self.data, pos + 1)[0])
        if code == op.GET:
            return self.memo.get(_memo_index(self._line(pos + 1)[0]))
        return None


def _memo_index(line: bytes) -> int:
    if len(line) > 10:  # larger numbers can be chosen to collide in the memo
        raise ValueError
    return int(line)


def _are_twins(popped: Node, fetched: Node, top: Node) -> bool:
    if type(popped) is not type(fetched):
        return False
    if type(popped) is not Call or popped.func is fetched.func:
        return True
    # A bound method is pickled afresh each time. So is a state setter, which takes `top`.
    computed = type(popped.func) is Call and type(fetched.func) is Call
    return computed and not (popped.args and popped.args[0] is top)
