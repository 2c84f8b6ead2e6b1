"""Edits for float64 that a rehearsal saw, and for the files that the program loaded."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..findings.clues import TOO_LARGE, Seen
from . import notes, scopes, spellings, splices
from .sites import Site
from .source import Edit, Source, Splice

_FLOAT64 = re.compile(r"torch\.(float64|double)|float")
_FROM_DATA = re.compile(r"torch\.(tensor|as_tensor|asarray)")


def float64(site: Site) -> Iterator[Edit]:
    file, call = site.file, site.node
    if not isinstance(call, ast.Call) or TOO_LARGE in site.details(Seen.MOVE):
        return
    if asked := _asks_for_float64(file, call):
        yield _cast_on_the_cpu(file, call) or Edit(notes.FLOAT32, call, asked)
    elif "float64" not in site.details(Seen.MOVE):
        return
    elif spellings.is_method(call, "to", "cuda") and call.func.value in site.operands(Seen.FLOAT64):  # type: ignore[attr-defined]
        yield Edit(notes.FLOAT32, call, _cast_before_the_move(site))
    elif _FROM_DATA.fullmatch(file.called(call)) and site.details(Seen.MOVE) == {"float64"}:
        yield Edit(notes.FLOAT32, call, _made_as_float32(file, call))


def _asks_for_float64(file: Source, call: Any) -> list[Splice]:
    """If it does so in so many words, the splices that ask for float32."""
    if spellings.is_method(call, "double"):
        return splices.renaming(file, call.func, "float")
    given = [*call.args, spellings.keyword(call, "dtype")]
    named = [each for each in given if _FLOAT64.fullmatch(file.dotted(each))]
    return splices.replacing(file, named[0], "$torch.float32") if named else []


def _cast_on_the_cpu(file: Source, call: Any) -> Edit | None:
    """`x.double().cpu()` can keep its precision."""
    after = file.next_call(call)
    if not spellings.is_method(call, "double") or not spellings.is_method(after, "cpu"):
        return None
    swapped = splices.renaming(file, call.func, "cpu") + splices.renaming(
        file, after.func, "double"
    )
    return Edit(notes.FLOAT64_ON_THE_CPU, call, swapped) if after.func.value is call else None


def _cast_before_the_move(site: Site) -> list[Splice]:
    """`.float()` would spoil whole numbers, so it is only for a line that moves nothing else."""
    file, call, dtypes = site.file, site.node, site.details(Seen.MOVE)
    moved, after = call.func.value, file.next_call(call)
    if spellings.is_method(moved, "double"):
        return splices.renaming(file, moved.func, "float")
    if _FROM_DATA.fullmatch(file.called(moved)) and spellings.keyword(moved, "requires_grad"):
        plain = splices.adding(file, moved, "dtype=$torch.float32")  # a cast would end the leaf
        return _asks_for_float64(file, moved) or plain
    cast = splices.renaming(file, call.func, f"float().{call.func.attr}")
    if site.operands(Seen.FLOAT64)[moved].holder == "module":
        return [] if dtypes & {"float16", "bfloat16"} else cast
    if spellings.is_method(after, "float") and after.func.value is call:
        return cast + splices.dropping(file, after)
    if dtypes <= {"float64", "float32"} and not scopes.may_be_anything(file, moved):
        return cast
    return splices.wrapping(file, moved, "$no_float64(", ")")


def _made_as_float32(file: Source, call: Any) -> list[Splice]:
    """For `torch.tensor(data, device=...)`."""
    if not call.args or not scopes.may_be_anything(file, call.args[0]):
        return splices.adding(file, call, "dtype=$torch.float32")
    if len(call.args) > 1 or [each.arg for each in call.keywords] != ["device"]:
        return []
    func, data, device = map(file.text_of, (call.func, call.args[0], call.keywords[0].value))
    return splices.replacing(file, call, f"$no_float64({func}({data})).to({device})")


def way_back(site: Site) -> Iterator[Edit]:
    """Whatever is on the device comes to the CPU first, and is cast there."""
    for node, operand in list(site.on("mps", Seen.FLOAT64_BACK).items())[-1:]:
        if operand.holder == "tensor":
            yield Edit(notes.FLOAT64_ON_THE_CPU, node, splices.calling(site.file, node, "cpu()"))


def loaded(site: Site) -> Iterator[Edit]:
    file, call, tags = site.file, site.node, site.details(Seen.TAG)
    if file.called(call) != "torch.load" or any(each.arg is None for each in call.keywords):
        return
    given = call.args[1] if call.args[1:] else spellings.keyword(call, "map_location")
    cards = sorted(tag for tag in tags if tag.startswith("cuda"))
    if site.details(Seen.FLOAT64_FILE):
        yield from _loaded_as_float32(site, given)
    elif cards and given is None:
        # What was saved from the CPU, such as a random state, must stay there.
        device = "$DEVICE" if "cpu" in tags else _loading_device(site)
        by_tag = "{" + ", ".join(f'"{card}": {device}' for card in cards) + "}"
        location = by_tag if "cpu" in tags else device
        if cards != ["cuda:0"]:
            location = f"None if $torch.cuda.is_available() else {location}"
        yield Edit(notes.LOADED, call, splices.adding(file, call, f"map_location={location}"))


def _loading_device(site: Site) -> str:
    """With CUDA the tensors go there whatever the flags say, so the GPU always serves."""
    return next(iter(site.devices), "$DEVICE")


def _loaded_as_float32(site: Site, given: Any) -> Iterator[Edit]:
    file, call = site.file, site.node
    if given is None:
        device, to_the_cpu = _loading_device(site), splices.adding(file, call, 'map_location="cpu"')
    elif isinstance(given, ast.Lambda | ast.Dict):
        return
    else:
        device, to_the_cpu = file.text_of(given), splices.replacing(file, given, '"cpu"')
    moved = splices.wrapping(file, call, "$move_loaded(", f", {device})")
    yield Edit(notes.FLOAT32, call, [*moved, *to_the_cpu])
