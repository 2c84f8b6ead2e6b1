"""Edits for a tensor, or a generator, that a rehearsal found on the wrong device.

Only a tensor that is read is ever copied, and at the line that reads it. So no write is lost, its
gradient comes back to it, and no other line sees a change.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..findings.clues import Operand, Seen, last_name
from . import branches, notes, scopes, spellings, splices
from .devices import device_at, moved_portably
from .flags import may_stay_on_the_cpu
from .sites import Site
from .source import Edit, Source, Splice

_WRITES_TO_AN_ARGUMENT = re.compile(r"^[\w.]*\.(batch|instance)_norm\(|\bmax_norm=")
_FACTORY = re.compile(r"torch\.(zeros|ones|full|eye|arange|linspace|empty|h[a-z]+_window)")


def _each(file: Source, node: Any, operand: Operand, method: str) -> list[Splice]:
    """Calls it on a tensor, or on each of a list's."""
    if test := _test_for_a_tensor(file, node):
        name = file.text_of(node)
        each = f"{operand.holder}(each.{method} for each in {name})"
        moved = f"{name}.{method}" if operand.holder == "tensor" else each
        if operand.holder == "tensor" or test.endswith("None"):
            return splices.otherwise(file, node, f"{moved} if {test} else {name}", is_kept=False)
    if operand.holder == "tensor":
        return splices.calling(file, node, method)
    if isinstance(node, ast.ListComp):
        return splices.calling(file, node.elt, method)
    name = "each" if re.search(r"\bt\b", method) else "t"
    left, right = "[]" if operand.holder == "list" else ("tuple(", ")")
    return splices.wrapping(file, node, f"{left}{name}.{method} for {name} in ", right)


def _test_for_a_tensor(file: Source, node: Any) -> str:
    """Empty unless another run may well bring something else there."""
    name, parent = ast.unparse(node), file.parents[node]
    tests = (ast.unparse(test) for _, test, _ in branches.tests_passed(file, node))
    is_tested = any(re.search(rf"{re.escape(name)} is|(tensor|instance)\(", t) for t in tests)
    if not isinstance(node, ast.Name) or is_tested or isinstance(parent, ast.Attribute):
        return ""
    found = scopes.bindings(file, name, node)
    values = [scopes.assigned(file, each) or scopes.default_of(file, each) for each in found]
    values += [arm for v in values if isinstance(v, ast.IfExp) for arm in (v.body, v.orelse)]
    constants = {value.value for value in values if isinstance(value, ast.Constant)}
    is_for_numpy = file.called(parent).startswith("numpy.") and scopes.may_be_anything(file, node)
    if constants - {None} or is_for_numpy:
        return f"$torch.is_tensor({name})"
    is_passed = isinstance(parent, ast.Call | ast.keyword)
    return f"{name} is not None" if constants and is_passed else ""


def _to_the_cpu(site: Site, operands: dict[Any, Operand], note: notes.Note) -> Iterator[Edit]:
    for node, operand in operands.items():
        yield Edit(note, node, _each(site.file, node, operand, "cpu()"))


def stray(site: Site) -> Iterator[Edit]:
    file, strays = site.file, site.on("cpu", Seen.STRAY)
    if not site.devices or _WRITES_TO_AN_ARGUMENT.search(ast.unparse(site.node)):
        return
    if isinstance(site.node, ast.Subscript) and site.node.value in strays:
        yield from _indexed(site)
        return
    for node, operand in strays.items():
        is_index = isinstance(site.node, ast.Subscript) and site.node.slice in file.around(node)
        is_length = re.search(r"len(s|gths?)?$", last_name(node))
        if not is_index and not is_length and not scopes.is_written(file, node):
            moved = _each(file, node, operand, f"to({site.devices[0]})")
            yield _made_there(site, node) or Edit(notes.SAME_DEVICE, node, moved)


def _indexed(site: Site) -> Iterator[Edit]:
    """The indices go to the table, which may be large, and only what they pick comes back."""
    file, node = site.file, site.node
    moved = list(_to_the_cpu(site, site.on("mps", Seen.STRAY), notes.SAME_DEVICE))
    after = file.parents[node]
    is_sent_on = isinstance(after, ast.Attribute) and after.attr in ("to", "cuda", "cpu", "item")
    if moved and isinstance(node.ctx, ast.Load) and not is_sent_on:
        moved[0].splices.extend(splices.calling(file, node, f"to({site.devices[0]})"))
    yield from moved


def _made_there(site: Site, node: Any) -> Edit | None:
    """If it is made for this line alone, and from numbers that no device changes."""
    file, made = site.file, node
    if isinstance(node, ast.Name) and len(found := scopes.bindings(file, node.id, node)) == 1:
        is_near = file.statement(found[0]) in file.block(file.statement(node))
        made = scopes.assigned(file, found[0]) if is_near else None
        if (
            made is None
            or scopes.reads(file, found[0]) != [node]
            or scopes.targets(file, made) != found
        ):
            return None
    is_plain = _FACTORY.fullmatch(file.called(made)) and "64" not in ast.unparse(made)
    if not is_plain or any(each.arg in ("device", "out", None) for each in made.keywords):
        return None
    for device in site.devices:
        names = re.findall(r"(?<![.\w])\w+", device)
        changes = [each for name in names for each in scopes.bindings(file, name, node)]
        if not any(made.lineno <= each.lineno < node.lineno for each in changes):
            return Edit(notes.SAME_DEVICE, made, splices.adding(file, made, f"device={device}"))
    return None


def destination(site: Site) -> Iterator[Edit]:
    """What is written to stays where it is, as other lines may hold it."""
    node = site.node
    written = getattr(node, "target", None) or getattr(getattr(node, "func", node), "value", None)
    if written in site.on("cpu", Seen.DESTINATION):
        yield from _to_the_cpu(site, site.on("mps", Seen.DESTINATION), notes.SAME_DEVICE)


def wanted_on_the_cpu(site: Site) -> Iterator[Edit]:
    """Lengths, points to split at, or a random state: the last tensor that is passed."""
    last = list(site.operands(Seen.WANTED_ON_THE_CPU).items())[-1:]
    wanted = {node: operand for node, operand in last if "mps" in operand.devices}
    if re.search("pack_padded|tensor_split|set_rng_state", last_name(site.node)):
        yield from _to_the_cpu(site, wanted, notes.SAME_DEVICE)


def unmoved_parallel(site: Site) -> Iterator[Edit]:
    made = [(f, n) for f, n in site.program.nodes() if f.called(n).endswith(".DataParallel")]
    for file, node in made if len(made) == 1 and not may_stay_on_the_cpu(site.program) else []:
        if file is site.file and len(node.args) == 1 and not node.keywords:
            device = device_at(file, node, site.program)
            yield Edit(notes.DEVICE, node, splices.calling(file, node, f"to({device})"))


def numpy(site: Site) -> Iterator[Edit]:
    file, node = site.file, site.node
    if site.details(Seen.ARRAY_WRITTEN) or _shares_a_write(file, node):
        return
    if spellings.is_method(node, "numpy"):
        yield Edit(notes.COPIED_BACK, node, splices.renaming(file, node.func, "cpu().numpy"))
    elif given := site.on("mps", Seen.NUMPY):
        given.pop(getattr(getattr(node, "func", None), "value", None), None)
        yield from _to_the_cpu(site, given, notes.COPIED_BACK)
    elif file.called(node).startswith("numpy.") and len(node.args) == 1:
        only = node.args[0]  # it has a call in it, so the rehearsal could not look at it
        for each in getattr(only, "elts", None) or [getattr(only, "elt", only)]:
            yield Edit(notes.COPIED_BACK, each, splices.calling(file, each, "cpu()"))


def _shares_a_write(file: Source, node: Any) -> bool:
    """On the CPU the array is the tensor's own memory, and a write to either shows in both."""
    if spellings.is_method(node, "numpy"):
        tensor = node.func.value
    elif last_name(node) == "asarray" and node.args:
        tensor = node.args[0]
    else:
        return False
    while spellings.is_method(tensor, "detach") or last_name(tensor) == "data" != ast.unparse(
        tensor
    ):
        tensor = getattr(tensor, "func", tensor).value
    for array in scopes.targets(file, node):
        read = scopes.reads(file, array) if isinstance(array, ast.Name) else []
        last = max((each.lineno for each in read), default=0)
        is_changed = any(node.lineno < each.lineno <= last for each in scopes.writes(file, tensor))
        is_held = not isinstance(tensor, ast.Call | ast.BinOp)
        if is_held and (is_changed or any(scopes.writes(file, array))):
            return True
    return scopes.is_written(file, node)


def type_name(site: Site) -> Iterator[Edit]:
    match site.node:
        case ast.Call(
            ast.Attribute(_, "type") as method, [ast.Call(ast.Attribute(other), []) as asked]
        ):
            named = splices.replacing(site.file, asked, site.file.text_of(other))
            yield Edit(
                notes.TYPE_AS, site.node, [*splices.renaming(site.file, method, "type_as"), *named]
            )


def generator(site: Site) -> Iterator[Edit]:
    """Only if all that it drew was for one device."""
    file, node, used = site.file, site.node, site.details(Seen.GENERATOR)
    if file.called(node) != "torch.Generator" or len(used) != 1:
        return
    if used == {"mps"} and not site.devices:
        return
    given = node.args[0] if node.args else spellings.keyword(node, "device")
    is_for_the_cpu = given is None or spellings.text_in(given) == "cpu"
    if used == {"mps"} and given is None:
        yield Edit(notes.GENERATOR, node, splices.adding(file, node, f"device={site.devices[0]}"))
    elif (used == {"mps"}) == is_for_the_cpu and given is not None:
        device = site.devices[0] if is_for_the_cpu else '"cpu"'
        yield Edit(notes.GENERATOR, node, splices.replacing(file, given, device))


def torchs_cuda(site: Site) -> Iterator[Edit]:
    """Beside a cuda() of the program's own. This one was seen to be a tensor's or a module's."""
    if site.program.has_own_cuda and spellings.is_method(site.node, "cuda"):
        is_inside = getattr(scopes.scope_of(site.file, site.node), "name", "") == "cuda"
        is_super = last_name(site.node.func.value) == "super"
        edit = moved_portably(site.file, site.node, site.program)
        yield from [edit] if edit and not (is_inside and is_super) else []
