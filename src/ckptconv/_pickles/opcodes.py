"""Each opcode of a pickle: the method of Machine that runs it, and what it costs.

A cost is in steps and in objects, which _tables/limits.py bounds. An opcode counts as more steps
the more time or memory it takes.
"""

from __future__ import annotations

import pickle as op
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from .machine import Machine
from .nodes import Dict, FrozenSet, Py2Str, Set, Tuple

_Run: TypeAlias = Callable[[Machine], None]
_Table: TypeAlias = dict[bytes, tuple[_Run, int, int]]

_BASIC: _Table = {  # torch's weights_only reader takes only these
    op.PROTO: (Machine.set_protocol, 8, 0),
    op.MARK: (Machine.mark, 1, 0),
    # Values
    op.NONE: (lambda m: m.stack.append(None), 2, 0),
    op.NEWTRUE: (lambda m: m.stack.append(True), 1, 0),
    op.NEWFALSE: (lambda m: m.stack.append(False), 1, 0),
    op.BININT1: (lambda m: m.stack.append(m.read(1)[0]), 1, 0),
    op.BININT2: (lambda m: m.push_number("<H", 2), 2, 0),
    op.BININT: (lambda m: m.push_number("<i", 4), 2, 0),
    op.BINFLOAT: (lambda m: m.push_number(">d", 8), 2, 0),
    op.LONG1: (lambda m: m.push_long(1), 8, 1),
    op.BINUNICODE: (Machine.push_text, 3, 0),
    op.SHORT_BINSTRING: (lambda m: m.push_bytes(1, Py2Str), 8, 1),
    # Containers
    op.EMPTY_TUPLE: (lambda m: m.stack.append(Tuple()), 1, 1),
    op.EMPTY_DICT: (lambda m: m.stack.append(Dict()), 1, 1),
    op.EMPTY_LIST: (lambda m: m.stack.append([]), 8, 1),
    op.EMPTY_SET: (lambda m: m.stack.append(Set()), 10, 1),
    op.TUPLE1: (lambda m: m.make_short_tuple(1), 1, 1),
    op.TUPLE2: (lambda m: m.make_short_tuple(2), 1, 1),
    op.TUPLE3: (lambda m: m.make_short_tuple(3), 1, 1),
    op.TUPLE: (Machine.make_tuple, 1, 1),
    op.APPEND: (lambda m: m.fill([m.stack.pop()]), 8, 1),
    op.APPENDS: (lambda m: m.fill(m.pop_mark()), 8, 1),
    op.SETITEM: (lambda m: m.fill(Dict([m.stack.pop(-2), m.stack.pop()])), 8, 1),
    op.SETITEMS: (lambda m: m.fill(Dict(m.pop_mark())), 8, 1),
    # The memo
    op.BINPUT: (Machine.put_short, 2, 0),
    op.LONG_BINPUT: (Machine.put_long, 1, 0),
    op.BINGET: (Machine.get_short, 1, 0),
    op.LONG_BINGET: (Machine.get_long, 1, 0),
    # Objects
    op.GLOBAL: (Machine.push_global, 16, 3),
    op.REDUCE: (Machine.call, 1, 1),
    op.NEWOBJ: (lambda m: m.call(op.NEWOBJ), 1, 1),
    op.BUILD: (Machine.set_state, 8, 1),
    op.BINPERSID: (Machine.resolve_persistent, 5, 0),
}

_OTHER: _Table = {
    op.FRAME: (Machine.skip_frame, 5, 0),
    op.DUP: (lambda m: m.stack.append(m.stack[-1]), 8, 0),
    op.POP: (Machine.pop, 8, 1),
    op.POP_MARK: (Machine.discard_to_mark, 8, 1),
    # Values
    op.LONG4: (lambda m: m.push_long(4), 8, 1),
    op.SHORT_BINUNICODE: (lambda m: m.push_text(1), 5, 1),
    op.BINUNICODE8: (lambda m: m.push_text(8), 5, 1),
    op.SHORT_BINBYTES: (lambda m: m.push_bytes(1, bytes), 8, 1),
    op.BINBYTES: (lambda m: m.push_bytes(4, bytes), 8, 1),
    op.BINBYTES8: (lambda m: m.push_bytes(8, bytes), 5, 1),
    op.BINSTRING: (lambda m: m.push_bytes(4, Py2Str), 8, 1),
    op.BYTEARRAY8: (lambda m: m.push_bytes(8, bytearray), 5, 1),
    # Values that are spelled as a line of text
    op.INT: (Machine.push_int_line, 16, 1),
    op.LONG: (Machine.push_long_line, 16, 1),
    op.FLOAT: (lambda m: m.stack.append(float(m.line())), 16, 1),
    op.STRING: (Machine.push_string_line, 16, 1),
    op.UNICODE: (Machine.push_unicode_line, 16, 1),
    # Containers
    op.LIST: (lambda m: m.make_from_mark(list), 8, 1),
    op.DICT: (Machine.make_dict, 8, 1),
    op.FROZENSET: (lambda m: m.make_from_mark(FrozenSet), 5, 1),
    op.ADDITEMS: (lambda m: m.fill(Set(m.pop_mark())), 5, 1),
    # The memo
    op.MEMOIZE: (Machine.put_next, 1, 0),
    op.PUT: (Machine.put_line, 16, 0),
    op.GET: (Machine.get_line, 16, 0),
    # Objects
    op.STACK_GLOBAL: (Machine.push_stack_global, 13, 3),
    op.INST: (Machine.make_instance, 16, 3),
    op.OBJ: (Machine.make_object, 8, 1),
    op.NEWOBJ_EX: (Machine.call_with_keywords, 5, 1),
    op.PERSID: (Machine.resolve_persistent_line, 16, 1),
    # What only the program that loads it can supply
    op.EXT1: (Machine.refuse, 0, 0),
    op.EXT2: (Machine.refuse, 0, 0),
    op.EXT4: (Machine.refuse, 0, 0),
    op.NEXT_BUFFER: (Machine.refuse, 0, 0),
    op.READONLY_BUFFER: (Machine.refuse, 0, 0),
}


def _not_basic(run: _Run) -> _Run:
    def note_and_run(machine: Machine) -> None:
        machine.pickle.basic = False
        run(machine)

    return note_and_run


_ALL = _BASIC | _OTHER
RUN = {code: run if code in _BASIC else _not_basic(run) for code, (run, _, _) in _ALL.items()}


def cost_of(codes: list[bytes]) -> tuple[int, int]:
    """What these opcodes cost together, in steps and in objects."""
    all_steps = all_objects = 0
    for code, times in Counter(codes).items():
        _, steps, objects = _ALL[code]
        all_steps += times * steps
        all_objects += times * objects
    return all_steps, all_objects
