"""What every scheme works with."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._checkpoint.tensors import AnyTensor, Tensor
from .._streaming.joined import in_order
from .._streaming.recipe import Numbers, Recipe
from .._tables.dtypes import BY_NAME, UINT8, DType
from .settings import Settings, parsed

E4M3 = BY_NAME["float8_e4m3fn"]
POWERS_OF_TWO = (*(2.0 ** (code - 127) for code in range(255)), math.nan)  # float8_e8m0fnu
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FLOAT4_VALUES = (*_E2M1, *(-value for value in _E2M1))
ROW = 4096  # where one scale serves a whole tensor, any length of row will do
_SMALL = 1 << 16


class NotUnderstood(Exception):
    """A layer that cannot be converted. The text says why, as a clause."""


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotUnderstood(otherwise)


class Catalogue(NamedTuple):
    """A part's tensors by path, with its settings."""

    tensors: dict[str, AnyTensor]
    settings: Settings


@dataclass
class Candidate:
    """A tensor that may be a quantized weight. Its `stem` is how its companions' paths start."""

    path: str
    weight: Tensor
    catalogue: Catalogue
    stem: str = ""
    name: str = ""
    taken: list[str] = field(default_factory=list)  # the companions that belong to the scheme

    def __post_init__(self) -> None:
        self.name = self.path.rpartition(".")[2]
        self.stem = self.path.removesuffix(self.name)

    @property
    def settings(self) -> Settings:
        return self.catalogue.settings

    def peek(self, *names: str) -> Tensor | None:
        """The first of these companions that exists."""
        found = (self.catalogue.tensors.get(self.stem + name) for name in names)
        return next((tensor for tensor in found if type(tensor) is Tensor), None)

    def take(self, *names: str) -> Tensor | None:
        """As `peek`, but the companion is also noted as belonging to this layer."""
        for name in names:
            if (tensor := self.peek(name)) is not None:
                self.taken.append(self.stem + name)
                return tensor
        return None


class Scheme(NamedTuple):
    """What a recogniser returns. Recognising reads no tensor data; `recipe` may read a little."""

    name: str
    recipe: Callable[[], Recipe] | None = None  # None if it is never converted
    output: str = ""  # the plain weight's name, if that is another
    runs_with: str = ""  # the library through which it runs on MPS as it is, if there is one


def numbers(
    tensor: Tensor,
    width: int | None = None,
    dtype: DType | None = None,
    table: tuple[float, ...] | None = None,
    **packing: bool,
) -> Numbers:
    """By default its rows are its last dimension. `dtype` is what its bytes really hold."""
    dtype = dtype or tensor.dtype
    need(table or dtype.kind in ("float", "int"), f"it holds {dtype.name} where numbers should be")
    last = math.prod(tensor.shape[-1:]) * tensor.dtype.size // dtype.size
    return Numbers(in_order(tensor.view), dtype, width or last, table, **packing)


def scales_in(tensor: Tensor, width: int | None = None) -> Numbers:
    """A scale in one byte is a power of two, unless its dtype says otherwise."""
    if tensor.dtype is UINT8 or tensor.dtype.name == "float8_e8m0fnu":
        return numbers(tensor, width, UINT8, POWERS_OF_TWO)
    need(tensor.dtype.kind == "float", f"its scale is {tensor.dtype.name}")
    return numbers(tensor, width)


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def ceil_div(total: int, each: int) -> int:
    return -(-total // each)


def data_of(tensor: Tensor) -> bytes:
    need(size_of(tensor) <= _SMALL, "a tensor that describes it is too large")
    return in_order(tensor.view).read_all(8 * _SMALL, "a layer's description")


def values_in(tensor: Tensor) -> tuple[Any, ...]:
    """The numbers in a small tensor of floats, of integers of 32 or 64 bits, or of bytes."""
    codes = {"float32": "f", "float64": "d", "int32": "i", "int64": "q", "uint8": "B"}
    if tensor.dtype.kind == "float" and tensor.dtype.name not in codes:
        from .._streaming.kernels import decode

        return tuple(decode(data_of(tensor), tensor.dtype).tolist())
    need(tensor.dtype.name in codes, f"it is described in {tensor.dtype.name}")
    return struct.unpack(f"<{size_of(tensor)}{codes[tensor.dtype.name]}", data_of(tensor))


def one_number(tensor: Tensor) -> float:
    need(size_of(tensor) == 1, "its overall scale is not one number")
    return float(values_in(tensor)[0])


def json_in(tensor: Tensor) -> dict[str, Any]:
    value = parsed(data_of(tensor))
    need(value is not None, "its description is not JSON")
    return value or {}


def scaled(
    values: Numbers,
    shape: tuple[int, ...],
    scale: Tensor,
    blocks: Iterable[tuple[int, int]],
    zeros: Numbers | None = None,
) -> Recipe:
    """The scale's shape says what each serves: everything, a row, or one of the `blocks`."""
    need(math.prod(shape), "it is empty")
    is_plain = values.table is None and zeros is None
    if size_of(scale) == 1 and is_plain:
        matrix = ceil_div(math.prod(shape), ROW), ROW
        return Recipe(shape, matrix, values._replace(width=ROW), scales_in(scale), matrix)
    grid = scale.shape
    if size_of(scale) == 1:
        grid = (1,) * len(shape)
    elif shape[:1] == (size_of(scale),) == grid[:1] and (is_plain or len(shape) == 2):
        columns = math.prod(shape[1:])
        values = values._replace(width=columns) if is_plain else values
        zeros = zeros and zeros._replace(width=1)
        return Recipe(shape, (shape[0], columns), values, scales_in(scale, 1), (1, columns), zeros)
    fits = len(grid) == len(shape) >= 2 and grid[:-2] == shape[:-2]
    need(fits, "its scale does not fit its shape")
    matrix = shape[-2], shape[-1]
    block = _block(matrix, (grid[-2], grid[-1]), set(blocks))
    return Recipe(shape, matrix, values, scales_in(scale), block, zeros)


def _block(
    matrix: tuple[int, int], grid: tuple[int, int], known: set[tuple[int, int]]
) -> tuple[int, int]:
    """Dividing the shape by the grid would be wrong: 192 rows are blocks of 128 and 64."""
    need(all(grid), "its scale is empty")
    sides = list(zip(matrix, grid, strict=True))
    if all(count in (1, size) for size, count in sides):
        known = {(matrix[0] // grid[0], matrix[1] // grid[1])}
    elif not known:  # with no config, only a power of two that leaves no edge is beyond doubt
        height, width = (size // count for size, count in sides)
        is_sure = (
            count == 1 or (n * count == size and n.bit_count() <= 1)
            for n, (size, count) in zip((height, width), sides, strict=True)
        )
        known = {(height, width)} if all(is_sure) else set()
        need(known, "no config gives the size of its blocks")
    fitting = {
        (min(height, matrix[0]), min(width, matrix[1]))
        for height, width in known
        if (ceil_div(matrix[0], height), ceil_div(matrix[1], width)) == grid
    }
    need(len(fitting) == 1, "its config does not settle the size of its blocks")
    return fitting.pop()
