"""The state of a pickle that is being read, and what its opcodes do to that.

A malformed pickle raises IndexError, KeyError or ValueError here. The parser words the error.
"""

from __future__ import annotations

import codecs
import pickle as op
import struct
from typing import Protocol

from .._errors import unsupported
from .._streaming.blobs import Blob
from .._tables import limits
from .nodes import (
    Built,
    Call,
    Dict,
    Effect,
    Global,
    Node,
    Payload,
    Pickle,
    Py2Str,
    State,
    Tuple,
    Twin,
)

_INLINE = 4096  # longer strings stay in the file, and longer names and numbers are refused
_LAST_PROTOCOL = 5
_INDEX_DIGITS = 10  # larger numbers can be chosen to collide in the memo
_CALLS = (op.REDUCE, op.NEWOBJ, op.NEWOBJ_EX)
_LONG_INDEX = struct.Struct("<I").unpack


class Dialect(Protocol):
    """What the format around a pickle knows about it."""

    @property
    def budget(self) -> limits.Budget: ...

    def recognise(self, func: Global, args: Tuple) -> Node:
        """A node to stand for that call, or None to keep the call."""

    def persistent(self, identifier: Node) -> Node:
        """The node for something that is stored outside the pickle."""


class Machine:
    def __init__(self, blob: Blob, start: int, dialect: Dialect) -> None:
        self.file = blob.as_file()
        self.file.seek(start)
        self.read = self.file.read
        self.pickle = Pickle(None, protocol=0)
        self.stack: list[Node] = []  # what lies above the last mark
        self.previous = b""  # the opcode before the one that is running
        self._blob = blob
        self._dialect = dialect
        self._memo: dict[int, Node] = {}
        self._marks: list[list[Node]] = []  # what lies beneath each mark
        self._charged_bytes = start
        self._charged_objects = 0

    def charge(self, steps: int = 0, objects: int = 0) -> None:
        """Spend the given cost, and what was read, memoized or marked since the last charge."""
        position, held = self.file.tell(), len(self._memo) + len(self._marks)
        objects += held - self._charged_objects
        self._dialect.budget.spend(steps, objects, text=position - self._charged_bytes)
        self._charged_bytes, self._charged_objects = position, held

    def stop(self) -> Pickle:
        self.pickle.root = self.stack.pop()
        self.pickle.end = self.file.tell()
        for left in (*self._marks, self.stack):
            self._note_discarded(left)
        return self.pickle

    def set_protocol(self) -> None:
        self.pickle.protocol = self.read(1)[0]
        if self.pickle.protocol > _LAST_PROTOCOL:
            raise ValueError

    def skip_frame(self) -> None:
        self.read(8)

    def refuse(self) -> None:
        raise unsupported("its pickle refers to extension codes or buffers outside the file")

    # Values. `width` is the number of bytes that give a value's length.

    def push_number(self, layout: str, size: int) -> None:
        self.stack.append(struct.unpack(layout, self.read(size))[0])

    def push_long(self, width: int) -> None:
        data = self._sized(width)
        if isinstance(data, Blob):
            raise _too_many_digits()
        self.stack.append(int.from_bytes(data, "little", signed=True))

    def push_text(self, width: int = 4) -> None:
        data = self._sized(width)
        if isinstance(data, Blob):
            self.stack.append(Payload(str, data))
        elif data.isascii():
            self.stack.append(data.decode())
        else:
            self._push_wide(data.decode("utf-8", "surrogatepass"))

    def push_bytes(self, width: int, kind: type) -> None:
        data = self._sized(width)
        self.stack.append(Payload(kind, data) if isinstance(data, Blob) else kind(data))

    def _sized(self, width: int) -> bytes | Blob:
        """A long value is passed over, and given as its place in the file."""
        size = int.from_bytes(self.read(width), "little")
        if size < _INLINE:
            if len(data := self.read(size)) < size:
                raise EOFError
            return data
        start = self.file.tell()
        if start + size > self._blob.size:
            raise EOFError
        self.file.seek(start + size)
        self._charged_bytes += size
        self._dialect.budget.spend(steps=5, objects=1)
        return self._blob.slice(start, size)

    def _push_wide(self, text: str) -> None:
        if not text.isascii():  # one wide character makes each character take four bytes
            self._dialect.budget.spend(text=3 * len(text))
        self.stack.append(text)

    # Values in protocol 0, which spells each as a line

    def line(self) -> bytes:
        line = self.file.readline(limits.PICKLE_TEXT_BYTES + 1)
        self.charge()
        if not line.endswith(b"\n"):
            raise EOFError
        return line[:-1]

    def push_int_line(self) -> None:
        digits = self._digits()
        self.stack.append(digits == b"01" if digits in (b"00", b"01") else int(digits, 0))

    def push_long_line(self) -> None:
        self.stack.append(int(self._digits().removesuffix(b"L"), 0))

    def push_string_line(self) -> None:
        self.stack.append(Py2Str(codecs.escape_decode(self.line()[1:-1])[0]))

    def push_unicode_line(self) -> None:
        self._push_wide(self.line().decode("raw-unicode-escape"))

    def _digits(self) -> bytes:
        if len(line := self.line()) > _INLINE:
            raise _too_many_digits()
        return line

    # Containers

    def mark(self) -> None:
        self._marks.append(self.stack)
        self.stack = []

    def pop_mark(self) -> list[Node]:
        items, self.stack = self.stack, self._marks.pop()
        return items

    def make_from_mark(self, kind: type[list[Node]]) -> None:
        container = kind(self.pop_mark())
        self.stack.append(container)

    def make_tuple(self) -> None:
        items, self.stack = self.stack, self._marks.pop()
        self.stack.append(Tuple(items))

    def make_dict(self) -> None:
        if len(self.stack) % 2:
            raise ValueError
        self.make_from_mark(Dict)

    def make_short_tuple(self, length: int) -> None:
        if len(self.stack) < length:
            raise ValueError
        self.stack[-length:] = [Tuple(self.stack[-length:])]

    def fill(self, step: list[Node]) -> None:
        """Add to the container on top of the stack, or record what is done to an object there."""
        target = self.stack[-1]
        if type(step) is Dict and len(step) % 2:
            raise ValueError
        if type(target) is type(step):
            target.extend(step)
        elif isinstance(target, Built):
            target.add(step)
        elif step:
            raise ValueError

    # The memo

    def put_short(self) -> None:
        self._memo[self.read(1)[0]] = self.stack[-1]

    def put_long(self) -> None:
        self._memo[_LONG_INDEX(self.read(4))[0]] = self.stack[-1]

    def put_line(self) -> None:
        self._memo[self._index_line()] = self.stack[-1]

    def put_next(self) -> None:
        self._memo[len(self._memo)] = self.stack[-1]

    def get_short(self) -> None:
        self.stack.append(self._memo[self.read(1)[0]])

    def get_long(self) -> None:
        self.stack.append(self._memo[_LONG_INDEX(self.read(4))[0]])

    def get_line(self) -> None:
        self.stack.append(self._memo[self._index_line()])

    def _index_line(self) -> int:
        if len(line := self.line()) > _INDEX_DIGITS:
            raise ValueError
        return int(line)

    # Objects. Nothing is imported or called: a node records what loading would do.

    def push_global(self) -> None:
        self._push_name(self.line().decode(), self.line().decode())

    def push_stack_global(self) -> None:
        self._push_name(self.stack.pop(-2), self.stack.pop())

    def _push_name(self, module: Node, name: Node) -> None:
        if type(module) is not str or type(name) is not str or len(module + name) > _INLINE:
            raise ValueError
        node = Global(module, name, self.pickle.protocol)
        self._dialect.budget.spend(text=len(node.full))
        self.pickle.names.add(node.full)
        self.stack.append(node)

    def call(self, how: bytes = op.REDUCE) -> None:
        args, func = self.stack.pop(), self.stack[-1]
        if type(args) is not Tuple:
            raise ValueError
        known = self._dialect.recognise(func, args) if type(func) is Global else None
        self.stack[-1] = Call(func, args, how) if known is None else known

    def call_with_keywords(self) -> None:
        kwargs, args = self.stack.pop(), self.stack.pop()
        if type(args) is not Tuple or type(kwargs) is not Dict:
            raise ValueError
        self.stack[-1] = Call(self.stack[-1], args, op.NEWOBJ_EX, kwargs)

    def make_instance(self) -> None:
        self.push_global()
        cls, args = self.stack.pop(), self.pop_mark()
        self.stack.append(Call(cls, Tuple(args), op.OBJ))

    def make_object(self) -> None:
        cls, *args = self.pop_mark()
        self.stack.append(Call(cls, Tuple(args), op.OBJ))

    def set_state(self) -> None:
        self.fill(State([self.stack.pop()]))

    def resolve_persistent(self) -> None:
        self.stack[-1] = self._dialect.persistent(self.stack[-1])

    def resolve_persistent_line(self) -> None:
        self.stack.append(self._dialect.persistent(self.line().decode("ascii")))

    # What a pickle throws away. Loading would still have made its calls.

    def discard_to_mark(self) -> None:
        self._note_discarded(self.pop_mark())

    def _note_discarded(self, nodes: list[Node]) -> None:
        self.pickle.discarded += [node for node in nodes if isinstance(node, Built)]

    def pop(self) -> None:
        if not self.stack:
            self.discard_to_mark()
        elif self.previous in _CALLS and isinstance(self.stack[-1], Built):
            self._keep_for_its_effect(self.stack.pop())
        else:
            self._note_discarded([self.stack.pop()])

    def _keep_for_its_effect(self, node: Built) -> None:
        """A call that is popped as soon as it is made belongs to the object that it was for."""
        top = self.stack[-1] if self.stack else None
        following = self._fetched_next()
        if following is not node and _are_twins(node, following, top):
            following.add(Twin([node]))
        elif isinstance(top, Built):
            top.add(Effect([node]))
        else:
            self.pickle.discarded.append(node)

    def _fetched_next(self) -> Node:
        """What the next opcode takes from the memo, if that is what it does."""
        ahead = self._blob.read(self.file.tell(), len(op.GET) + _INDEX_DIGITS + 1)
        code, operand = ahead[:1], ahead[1:]
        if code in (op.BINGET, op.LONG_BINGET):
            width = 1 if code == op.BINGET else 4
            return self._memo.get(int.from_bytes(operand[:width], "little"))
        digits, newline, _ = operand.partition(b"\n")
        return self._memo.get(int(digits)) if code == op.GET and newline else None


def _too_many_digits() -> Exception:
    return limits.exceeded("its pickle holds a number with thousands of digits")


def _are_twins(popped: Node, fetched: Node, top: Node) -> bool:
    """Whether the popped call made a second copy of the object that is fetched in its place."""
    if type(popped) is not type(fetched):
        return False
    if type(popped) is not Call or popped.func is fetched.func:
        return True
    # A bound method is pickled afresh each time. So is a state setter, which takes `top`.
    computed = type(popped.func) is Call and type(fetched.func) is Call
    return computed and not (popped.args and popped.args[0] is top)
