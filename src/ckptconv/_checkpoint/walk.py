"""The one walk over a graph, which gives every slot its dotted path."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeGuard

from .._pickles.nodes import Built, Call, Dict, Global, Node, text_of
from .._tables import limits
from .structure import Role, device_of, groups, tensor_in
from .tensors import Tensor, are_plain

_NUMBERS = frozenset({int, float, bool, type(None)})
_REVISITS = 500_000  # slots that may be seen again, to find the other paths of shared nodes


class Site(NamedTuple):
    """`holder[at]` is `node`. Assigning there edits the graph."""

    path: str
    node: Node
    holder: list[Node]
    at: int
    role: Role
    depth: int
    first: bool  # whether this is the first path to the slot
    parent: Node


def join(path: str, label: str) -> str:
    if not path or not label or label.startswith('["'):
        return path + label
    return f"{path}.{label}"


def key_text(key: Node, position: int) -> str:
    text = text_of(key)
    if text is not None:
        return text
    if type(key) in _NUMBERS and (type(key) is not int or abs(key) < 1 << 64):
        return str(key)
    return device_of(key) or (key.full if isinstance(key, Global) else f"<key {position}>")


def labels(items: Dict) -> list[str]:
    """The keys as they appear in paths: quoted where two paths would read alike."""
    keys = items[::2]
    names = [key if type(key) is str else key_text(key, at) for at, key in enumerate(keys)]
    not_strings = {name for name, key in zip(names, keys, strict=True) if type(key) is not str}
    if not not_strings and all(names) and "." not in "".join(names):
        return names
    branches = {name for name, value in zip(names, items[1::2], strict=True) if _is_branch(value)}
    lengths = sorted({len(name) for name in branches})[:64]

    def is_ambiguous(name: str) -> bool:
        """As "1" is beside the key 1, and "a.b" beside a dict that is called "a"."""
        if not name or name in not_strings:
            return True
        return "." in name and any(name[n : n + 1] == "." and name[:n] in branches for n in lengths)

    return [
        f"[{json.dumps(name, ensure_ascii=False)}]"
        if type(key) is str and is_ambiguous(name)
        else name
        for name, key in zip(names, keys, strict=True)
    ]


def _is_branch(node: Node) -> bool:
    return isinstance(node, list) or (type(node) is Call and tensor_in(node) is None)


def is_state_dict(node: Node) -> TypeGuard[Dict]:
    """Whether a node is a plain dict of plain tensors, whose keys are their labels."""
    if type(node) is not Dict or not node or type(node[1]) is not Tensor:
        return False
    keys = node[::2]
    return set(map(type, keys)) == {str} and all(keys) and are_plain(node[1::2])


def is_container(node: Node) -> bool:
    kind = type(node)
    if kind is Tensor:
        return bool(node.steps or node.hooks or node.quantizer)
    if kind is Call:
        return bool(node.steps or node.args or node.kwargs) or type(node.func) is not Global
    return isinstance(node, Built) or (isinstance(node, list) and len(node) > 0)


class Walk:
    """Depth first, without recursion.

    A shared node is entered again under each of its paths, up to a limit, but never from inside
    itself. Numbers and None are passed over unless `scalars` asks for them. `enter` says
    whether to go into a container.

    A dict of plain tensors may have a million. If `in_bulk` is given, such a dict gives no sites:
    that is called with the tensors' paths, the dict, and the site that it was found in.
    """

    def __init__(
        self,
        roots: dict[str, Node],
        budget: limits.Budget,
        scalars: bool = False,
        enter: Callable[[Site], bool] | None = None,
        in_bulk: Callable[[list[str], Dict, Site], None] | None = None,
    ) -> None:
        self.visits: dict[int, int] = {}
        self._roots = roots
        self._scalars = scalars
        self._enter = enter
        self._in_bulk = in_bulk
        # A graph has no more slots than its pickle has instructions, unless objects share state.
        self._slots = 1_000_000 + 2 * budget.steps
        self._characters = limits.PATH_CHARACTERS + budget.names
        self._revisits = _REVISITS

    def __iter__(self) -> Iterator[Site]:
        visits, inside = self.visits, set()
        tops = (Site(p, n, [n], 0, Role.INNER, 0, True, None) for p, n in self._roots.items())
        stack: list[tuple[int, Iterator[Site]]] = [(0, tops)]
        while stack:
            for site in stack[-1][1]:
                yield site
                node = site.node
                if not is_container(node) or id(node) in inside:
                    continue
                if self._enter is not None and not self._enter(site):
                    continue
                count = visits.get(id(node), 0)
                if count and (count >= limits.ALIASES or self._revisits <= 0):
                    continue
                if len(stack) > limits.DEPTH:
                    if count:
                        continue
                    raise limits.exceeded(f"it nests more than {limits.DEPTH:,} levels deep")
                visits[id(node)] = count + 1
                inside.add(id(node))
                stack.append((id(node), self._inside(site, first=not count)))
                break
            else:
                inside.discard(stack.pop()[0])

    def _spend(self, slots: int, characters: int, first: bool) -> bool:
        """Charge for a group of slots. False means that this repeat visit should stop."""
        if not first:
            self._revisits -= 1 + slots + characters // 64
            return self._revisits > 0
        self._slots -= slots
        self._characters -= characters
        if self._slots < 0:
            raise limits.exceeded("its objects share the same state too many times")
        if self._characters < 0:
            raise limits.exceeded(f"its paths come to over {limits.PATH_CHARACTERS:,} characters")
        return True

    def _inside(self, site: Site, first: bool) -> Iterator[Site]:
        path, parent = site.path, site.node
        for holder, role, skip in groups(parent):
            if self._in_bulk is not None and role is Role.ENTRY and is_state_dict(holder):
                keys = holder[::2]
                characters = len(keys) * len(path) + sum(map(len, keys))
                if not self._spend(len(holder), characters, first):
                    return
                self._in_bulk([join(path, key) for key in keys] if path else keys, holder, site)
                continue
            depth = site.depth + (role is not Role.INNER)
            names = labels(holder) if type(holder) is Dict and role is not Role.INNER else None
            values = range(len(holder)) if names is None else range(1, len(holder), 2)
            slots = [at for at in values if self._scalars or type(holder[at]) not in _NUMBERS]
            characters = len(slots) * len(path) + sum(map(len, names or ()))
            if not self._spend(len(holder), characters, first):
                return
            for at in slots:
                if at not in skip:
                    label = str(at) if names is None else names[at // 2]
                    here = path if role is Role.INNER else join(path, label)
                    yield Site(here, holder[at], holder, at, role, depth, first, parent)
            if names is not None:
                yield from _keys_that_are_objects(site, holder, first)


def _keys_that_are_objects(site: Site, items: list[Node], first: bool) -> Iterator[Site]:
    for number, key in enumerate(items[::2]):
        if type(key) is not str and type(key) not in _NUMBERS:
            path = join(site.path, f"<key {number}>")
            yield Site(path, key, items, 2 * number, Role.KEY, site.depth + 1, first, site.node)
