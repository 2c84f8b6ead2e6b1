"""Bytes to graph.

The standard unpickler is not safe even with stub classes: it hashes keys, sizes its memo by an
index from the file, and lets a cached EXT code bypass `find_class`.
"""

from __future__ import annotations

import itertools
import pickle as op
import struct

from .._errors import ReadError, damaged, truncated
from .._streaming.blobs import Blob
from .machine import INLINE, MARGIN, WINDOW, Dialect, Machine, Phrase
from .nodes import (
    Call,
    Dict,
    Global,
    Node,
    Pickle,
    Tuple,
)
from .runs import floats_at, strings_at

_U16 = struct.Struct("<H").unpack_from
_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_F64 = struct.Struct(">d").unpack_from
_RUN = 61  # once in so many items, look for a run of like ones
_PHRASE_STEPS = 14
# A window is translated by this: an opcode that `_other` runs becomes 0, and NEWOBJ is as REDUCE.
_INLINE_CODES = b"rhjt\x85\x86\x87\x88\x89q\x94}RXQMNK()GJ."
_CODES = bytes(82 if code == 129 else code if code in _INLINE_CODES else 0 for code in range(256))


def parse(blob: Blob, start: int, dialect: Dialect) -> Pickle:
    """Read the pickle that begins at `start`."""
    parser = _Parser(blob, start, dialect)
    try:
        try:
            return parser.run(by_phrases=True)
        except KeyError:  # it may have asked for a memo slot that a phrase left out
            if not parser.has_phrases:
                raise
        parser = _Parser(blob, start, dialect)
        return parser.run(by_phrases=False)
    except ReadError as error:  # its traceback would keep millions of objects for the collector
        del parser
        raise error.with_traceback(None) from None
    except (struct.error, EOFError):
        raise truncated("inside its pickle") from None
    except (IndexError, KeyError, ValueError):
        raise damaged(f"its pickle is malformed near byte {parser.position:,}") from None


class _Parser(Machine):
    has_phrases = False

    def run(self, by_phrases: bool) -> Pickle:
        """The opcodes of a tensor are inline, in three ranges and there by frequency."""
        memo, marks, stack, calls = self.memo, self.marks, self.stack, self.dialect.calls
        data, codes, text, pos, refill, made, called_at = b"", b"", "", 0, 0, 0, -2
        extra = 0  # steps charged to the opcodes that take more time or memory than the rest
        least = 0  # what the tensors and storages cost, even if made from few opcodes
        frequent: Node = self  # a function whose calls `phrase` may read
        phrase: Phrase | None = None
        value: Node
        try:
            for step in itertools.count():
                if pos >= refill:
                    data, pos = self._refill(pos, max(step + extra, least), made), 0
                    refill = len(data) - (MARGIN if len(data) == WINDOW else 0)
                    codes, text = data.translate(_CODES), data.decode("latin-1")
                code = codes[pos]
                pos += 1
                if code > 100:
                    if code == 114:  # LONG_BINPUT
                        memo[_U32(data, pos)[0]] = stack[-1]
                        pos += 4
                    elif code < 107:  # BINGET, LONG_BINGET
                        value = memo[data[pos] if code == 104 else _U32(data, pos)[0]]
                        pos += 1 if code == 104 else 4
                        if value is frequent and phrase and (found := phrase(data, pos, memo)):
                            (value, pos), called_at, self.has_phrases = found, step, True
                            made += 2
                            extra += _PHRASE_STEPS
                        stack.append(value)
                    elif code == 148:  # MEMOIZE
                        if self.has_phrases:
                            raise KeyError  # its slot depends on how many there are
                        memo[len(memo)] = stack[-1]
                        self.pickle.basic = False
                    elif code == 116:  # TUPLE
                        value, stack = Tuple(stack), marks.pop()
                        stack.append(value)
                        made += 1
                    elif code == 125:  # EMPTY_DICT
                        stack.append(Dict())
                        made += 1
                    elif code == 113:  # BINPUT
                        memo[data[pos]] = stack[-1]
                        pos += 1
                        extra += 1
                    elif code < 136:  # TUPLE1, TUPLE2, TUPLE3
                        value = Tuple(stack[132 - code :])
                        if len(value) != code - 132:
                            raise ValueError
                        stack[132 - code :] = (value,)
                        made += 1
                    else:  # NEWTRUE, NEWFALSE
                        stack.append(code == 136)
                elif code > 76:
                    if code == 88:  # BINUNICODE
                        start = pos + 4
                        if (size := _U32(data, pos)[0]) < INLINE:
                            pos = start + size
                            value = text[start:pos]
                            stack.append(value if value.isascii() else self._wide(data[start:pos]))
                            extra += 2
                            if len(stack) % _RUN == 0:
                                strings, pos = strings_at(text, pos)
                                stack += strings
                                extra += 3 * len(strings)
                        else:
                            self.stack = stack
                            pos = self._sized(4, str, pos)
                            made += 1
                            extra += 7
                    elif code == 82:  # REDUCE, NEWOBJ
                        args, func = stack.pop(), stack[-1]
                        if type(args) is not Tuple:
                            raise ValueError
                        value = None
                        if type(func) is Global and func.full in calls:
                            value = calls[func.full](func, args)
                            least += 4 if value is None else 34
                            if by_phrases and (found_phrase := self.dialect.phrase_after(func)):
                                frequent, phrase = func, found_phrase
                        if value is None:
                            value = Call(
                                func, args, op.REDUCE if data[pos - 1] == 82 else op.NEWOBJ
                            )
                        stack[-1], called_at = value, step
                        made += 1
                    elif code == 78:  # NONE
                        stack.append(None)
                        extra += 1
                    elif code == 81:  # BINPERSID
                        stack[-1] = self.dialect.persistent(stack[-1])
                        least += 8
                    else:  # BININT2
                        stack.append(_U16(data, pos)[0])
                        pos += 2
                        extra += 1
                elif code:
                    if code == 75:  # BININT1
                        stack.append(data[pos])
                        pos += 1
                    elif code == 40:  # MARK
                        marks.append(stack)
                        stack = []
                    elif code == 71:  # BINFLOAT
                        stack.append(_F64(data, pos)[0])
                        pos += 8
                        extra += 1
                        if len(stack) % _RUN == 0:
                            floats, pos = floats_at(data, pos)
                            stack += floats
                            extra += 2 * len(floats)
                    elif code == 41:  # EMPTY_TUPLE
                        stack.append(Tuple())
                        made += 1
                    elif code == 74:  # BININT
                        stack.append(_I32(data, pos)[0])
                        pos += 4
                        extra += 1
                    else:  # STOP
                        self._spend(pos, max(step + extra, least), made)
                        return self._stop(stack, pos)
                else:
                    self.stack, other = stack, data[pos - 1 : pos]
                    pos = self._other(other, pos, called_at == step - 1)
                    stack = self.stack
                    made += 1
                    extra += 4 if other[0] >= 140 else 7  # protocol 4 has those for every string
        except (IndexError, KeyError, ValueError):
            self.position = self.base + pos
            if self.position >= self.blob.size:
                raise EOFError from None
            raise
        raise AssertionError("unreachable")
