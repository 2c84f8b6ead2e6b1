"""Reads the thirty opcodes of a plain tensor as one, as torch and ckptconv spell them.

They are `_rebuild_tensor_v2(storage, offset, shape, stride, requires_grad, OrderedDict())`, less
the function. Like tensors differ only in their storage's key and in their memo slots.
"""

from __future__ import annotations

import functools
import re
from array import array
from collections.abc import Callable

from .._pickles.nodes import Global, Node, Tuple
from .._tables.limits import Budget
from .tensors import Storage, Tensor

_GET = rb"h.|j...."
_PUT = rb"(?:r(....)|)"  # quicker than with a question mark
_NUMBER = rb"(?:K.|M..|J....)"
_NUMBERS = rb"\)|N\x85|NN\x86|NNN\x87|\(N{0,32}t".replace(b"N", _NUMBER)
_PARTS = (
    rb"\(\(((?:%b)(?:%b))" % (_GET, _GET),  # "storage" and its class
    rb"X(.)\0\0\0(\d{1,9})" + _PUT,  # its key
    rb"(%b|X\x03\0\0\0cpu|X\x06\0\0\0cuda:\d)" % _GET + _PUT,
    rb"(%b)t" % _NUMBER + _PUT + b"Q",  # its size
    rb"(%b(?:%b))" % (_NUMBER, _NUMBERS) + _PUT,  # offset and shape
    rb"(%b)" % _NUMBERS + _PUT,  # stride
    rb"([\x88\x89](?:%b))\)R" % _GET + _PUT,  # requires_grad and the hooks
    b"t" + _PUT + b"R",
)
_SHARED, _SLOTS = (1, 5, 7, 9, 11, 13), (4, 6, 8, 10, 12, 14, 15)  # numbers of groups
_KINDS = 4096


@functools.cache
def _pattern() -> re.Pattern[bytes]:
    return re.compile(b"".join(_PARTS), re.DOTALL)


def _operands(pattern: bytes, code: bytes) -> list[int]:
    """Those of each opcode in `code` that fits the pattern."""
    found = re.findall(pattern, code, re.DOTALL)
    return [int.from_bytes(each[1:], "little", signed=each[:1] == b"J") for each in found]


class _Kind:
    """What like tensors share. A slot is a number in the memo."""

    def __init__(self, *spelled: bytes) -> None:
        names, location, count, view, stride, flags = spelled
        self.tag_slot, self.class_slot = _operands(_GET, names)
        self.location = location[5:].decode() if location[:1] == b"X" else None
        self.location_slot = None if self.location else _operands(_GET, location)[0]
        (self.count,) = _operands(_NUMBER, count)
        self.offset, *self.shape = _operands(_NUMBER, view)
        self.stride = _operands(_NUMBER, stride)
        self.requires_grad = flags[:1] == b"\x88"
        (self.hooks_slot,) = _operands(_GET, flags)
        self._first: Tensor | None = None

    def over(self, storage: Node) -> Tensor:
        is_whole = type(storage) is Storage and storage.window is None
        first = self._first if is_whole else None
        if first and storage.size == first.storage.size and storage.dtype is first.dtype:
            tensor = first.alike(storage)
        else:
            tensor = Tensor(storage, self.offset, self.shape, self.stride)
            self._first = tensor.alike(storage) if is_whole else None
        tensor.requires_grad = self.requires_grad
        return tensor


class TensorPhrase:
    """A Phrase for the pickles of one container, which has at `most` so many storages.

    A writer spells each one's key once. More phrases than that are charged dearly, and not read.
    """

    def __init__(self, persistent: Callable[[Node], Node], budget: Budget, most: int) -> None:
        self._left = most
        self._persistent = persistent
        self._budget = budget
        self._kinds: dict[object, _Kind] = {}

    def read(self, data: bytes, pos: int, memo: dict[int, Node]) -> tuple[Node, int] | None:
        if (match := _pattern().match(data, pos)) is None or match[2][0] != len(match[3]):
            return None
        self._left -= 1
        if self._left < 0:
            self._budget.spend(steps=100)
            return None
        kind = self._kinds.get(spelled := match.group(*_SHARED)) or self._new_kind(spelled)
        slots = array("I", b"".join(filter(None, match.group(*_SLOTS))))
        if len(set(slots)) < len(slots) or not memo.keys().isdisjoint(slots):
            return None
        try:
            tag, cls, hooks = memo[kind.tag_slot], memo[kind.class_slot], memo[kind.hooks_slot]
            location = kind.location if kind.location_slot is None else memo[kind.location_slot]
        except KeyError:
            return None
        if type(hooks) is not Global or hooks.full != "collections.OrderedDict":
            return None
        key = match[3].decode()
        if match[4]:  # the other tensors of this storage will ask for it
            memo[slots[0]] = key
        storage = self._persistent(Tuple((tag, cls, key, location, kind.count)))
        return kind.over(storage), match.end()

    def _new_kind(self, spelled: tuple[bytes, ...]) -> _Kind:
        self._budget.spend(steps=40)
        if len(self._kinds) >= _KINDS:
            self._kinds.clear()
        kind = self._kinds[spelled] = _Kind(*spelled)
        return kind
