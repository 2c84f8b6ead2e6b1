"""Reads the .metadata of a distributed checkpoint, and checks that each tensor's pieces fit."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .._checkpoint.structure import class_of, entries, members, state_of, values_of
from .._checkpoint.tensors import dimensions
from .._errors import ReadError, unsupported
from .._pickles.nodes import Dict, Global, Node, Tuple, text_of
from .._tables import limits
from .._tables.dtypes import BY_GLOBAL, DType
from .parts import is_bare_name

if TYPE_CHECKING:
    from .._streaming.tiles import Box


class Place(NamedTuple):
    file: str
    offset: int
    length: int


@dataclass
class Item:
    """A tensor in pieces, or with no dtype, any other value in one piece."""

    path: list[str | int]
    dtype: DType | None
    shape: tuple[int, ...]
    pieces: dict[Box, Place] = field(default_factory=dict)


def invalid(what: str) -> ReadError:
    return ReadError(
        "damaged",
        f"The distributed checkpoint is damaged: {what}. Copy all of its folder again, from every "
        "machine that wrote to it.",
    )


def add_items(items: dict[str, Item], root: Node) -> None:
    """Where several ranks' files list the same piece, the first is taken."""
    top = members(root)
    stored, listed = entries(top.get("storage_data")), entries(top.get("state_dict_metadata"))
    if not class_of(root).endswith(".Metadata") or stored is None or listed is None:
        raise invalid("its .metadata does not list its pieces")
    if "planner_data" not in top:
        raise invalid("its .metadata does not say how its values are nested")
    places, described = _places(stored), values_of(listed)
    paths = values_of(entries(top["planner_data"]))
    for name, _ in places:
        if name not in described or (paths and name not in paths):
            raise invalid(f"its .metadata has a piece of {name}, but does not describe it")
    for name, node in described.items():
        new = _item(name, node, paths.get(name))
        item = items.setdefault(name, new)
        if (item.dtype, item.shape) != (new.dtype, new.shape):
            raise invalid(f"its ranks disagree about the shape of {name}")
        boxes = _boxes(name, members(node).get("chunks"), item.shape) if item.dtype else [()]
        if len(set(boxes)) < len(boxes):
            raise invalid(f"two pieces of {name} overlap")
        for box in boxes:
            corner = tuple(at for at, _ in box)
            if (name, corner) not in places:
                raise invalid(f"the piece of {name} at {list(corner)} is missing")
            item.pieces.setdefault(box, places[name, corner])


def _item(name: str, node: Node, path: Node) -> Item:
    steps = []
    if isinstance(path, list):
        steps = [step if type(step) is int else text_of(step) for step in path]
    if None in steps or len(steps) > limits.JSON_DEPTH:
        raise invalid(f"{name} has no valid place in the state dict")
    item = Item([step for step in steps if step is not None] or [name], None, ())
    if class_of(node).endswith("BytesStorageMetadata"):
        return item
    held = members(node)
    properties = state_of(held.get("properties"))
    if type(properties) is Tuple and properties:
        dtype = properties[0]
    else:
        dtype = members(held.get("properties")).get("dtype")
    item.dtype = BY_GLOBAL.get(dtype.full) if type(dtype) is Global else None
    if item.dtype is None or item.dtype.kind == "quantized":
        raise unsupported(f"the tensor {name} has a dtype that cannot be joined")
    item.shape = dimensions(held.get("size"))
    return item


def _boxes(name: str, chunks: Node, shape: tuple[int, ...]) -> list[Box]:
    """Where in the tensor each piece lies. Empty pieces are left out."""
    if type(chunks) is not list:
        return []
    boxes = []
    for chunk in map(members, chunks):
        corner, lengths = dimensions(chunk.get("offsets")), dimensions(chunk.get("sizes"))
        if not len(corner) == len(lengths) == len(shape):
            raise invalid(f"a piece of {name} has another number of dimensions")
        if 0 not in lengths:
            boxes.append(tuple(zip(corner, lengths, strict=True)))
    return boxes


def _places(stored: Dict) -> dict[tuple[str, tuple[int, ...]], Place]:
    places = {}
    for key, value in zip(map(members, stored[::2]), map(members, stored[1::2]), strict=True):
        name, corner = text_of(key.get("fqn")), key.get("offset")
        file = text_of(value.get("relative_path"))
        offset, length = value.get("offset"), value.get("length")
        if name is None or file is None or type(offset) is not int or type(length) is not int:
            raise invalid("its .metadata gives a piece no valid place")
        if offset < 0 or length < 0 or not is_bare_name(file):
            raise invalid(f"a piece of {name} lies outside its folder or its file")
        if value.get("transform_descriptors"):
            raise ReadError(
                "unsupported",
                "This distributed checkpoint is compressed. Join it with torch: python -m "
                "torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt",
            )
        places[name, () if corner is None else dimensions(corner)] = Place(file, offset, length)
    return places


def check_cover(name: str, item: Item, budget: limits.Budget) -> None:
    """Pieces that lie inside, never overlap and add up to its size cover a tensor exactly."""
    boxes = list(item.pieces)
    for box in boxes:
        if any(at + n > size for (at, n), size in zip(box, item.shape, strict=True)):
            raise invalid(f"the piece of {name} at {[at for at, _ in box]} reaches outside it")
    if len(boxes) > 1:
        _check_overlaps(name, boxes, budget)
    held, whole = sum(math.prod(n for _, n in box) for box in boxes), math.prod(item.shape)
    if held != whole:
        raise invalid(
            f"a piece of {name} is missing, as only {held:,} of its {whole:,} values are here"
        )


def _check_overlaps(name: str, boxes: list[Box], budget: limits.Budget) -> None:
    """A sweep along the dimension that is cut most often."""
    axis = max(range(len(boxes[0])), key=lambda a: len({box[a] for box in boxes}))
    open_boxes: list[Box] = []
    for box in sorted(boxes, key=lambda box: box[axis]):
        open_boxes = [other for other in open_boxes if sum(other[axis]) > box[axis][0]]
        budget.spend(steps=len(open_boxes) * len(box))
        for other in open_boxes:
            if all(a < b + n and b < a + m for (a, m), (b, n) in zip(box, other, strict=True)):
                corners = " and ".join(str([at for at, _ in each]) for each in (other, box))
                raise invalid(f"the pieces of {name} at {corners} overlap")
        open_boxes.append(box)
