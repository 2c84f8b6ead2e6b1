"""The graph that a pickle describes.

None, bool, int, float, str, bytes, bytearray and list stand for themselves. Every other container
is a list too, so that any value can be replaced in its slot, and so that nothing from a file is
ever hashed: hashing a crafted tuple can take for ever or overflow the stack.
"""

from __future__ import annotations

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .._streaming.blobs import Blob

Node: TypeAlias = Any


class Tuple(list[Node]):
    __slots__ = ()


class Dict(list[Node]):
    """Keys and values, alternating."""

    __slots__ = ()


class Set(list[Node]):
    __slots__ = ()


class FrozenSet(list[Node]):
    __slots__ = ()


class Py2Str(bytes):
    """A Python 2 `str`. It stays one, as only the program that loads it knows its encoding."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Payload:
    """A long str, bytes, bytearray or Py2Str that is left in the file."""

    type: type
    blob: Blob


class Global:
    """A name that loading would import. `full` is its dotted Python 3 spelling."""

    __slots__ = ("full", "module", "name")

    def __init__(self, module: str, name: str, protocol: int = 2) -> None:
        self.module = module
        self.name = name
        if protocol < 3:
            in_renamed_module = IMPORT_MAPPING.get(module, module), name
            module, name = NAME_MAPPING.get((module, name), in_renamed_module)
        self.full = f"{module}.{name}"


class State(list[Node]):
    """One item: the argument of `__setstate__`."""

    __slots__ = ()


class Effect(list[Node]):
    """One item: a call made for its effect on the object, such as a state setter."""

    __slots__ = ()


class Twin(list[Node]):
    """One item: a second construction of the object, which loading makes and throws away.

    Picklers write one when an object's arguments lead back to the object. The real one is built
    inside the twin's arguments, so replaying the twin keeps the order that loading relies on.
    """

    __slots__ = ()


class Built:
    """Something that loading constructs and then fills in by `steps`, in order.

    A step is a list (appends), a Dict (item assignments), a Set (additions), a State, an Effect
    or a Twin.
    """

    __slots__ = ("steps",)
    steps: Sequence[list[Node]]

    def add(self, step: list[Node]) -> None:
        if not isinstance(self.steps, list):
            self.steps = [step]
        elif type(step) is type(self.steps[-1]) and type(step) in (list, Dict, Set):
            self.steps[-1].extend(step)
        else:
            self.steps.append(step)


class Call(Built):
    """`func(*args)`. `how` is the opcode, which may make that `func.__new__(func, *args)`."""

    __slots__ = ("args", "func", "how", "kwargs")

    def __init__(self, func: Node, args: Tuple, how: bytes = b"R", kwargs: Node = None) -> None:
        self.func = func
        self.args = args
        self.how = how
        self.kwargs = kwargs
        self.steps = ()

    @property
    def name(self) -> str:
        """What is called, or "" if that is itself computed."""
        return self.func.full if type(self.func) is Global else ""


@dataclass(eq=False)
class Pickle:
    root: Node
    protocol: int = 2
    end: int = 0  # the offset after its last byte
    names: set[str] = field(default_factory=set)
    basic: bool = True  # whether it has only the opcodes that torch's weights_only reader takes
    discarded: list[Built] = field(default_factory=list)


def text_of(node: Node) -> str | None:
    if type(node) is str:
        return node
    if type(node) is Py2Str:
        return node.decode("utf-8", "surrogateescape")
    if type(node) is Payload and node.type is str and node.blob.size <= 1 << 16:
        return node.blob.read(0, node.blob.size).decode("utf-8", "replace")
    return None
