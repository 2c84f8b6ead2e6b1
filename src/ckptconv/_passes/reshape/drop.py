"""--drop: removes dict entries, and sets attributes to None."""

from __future__ import annotations

from ..._checkpoint.patterns import PATHS_TO_SUGGEST_FROM, covers, is_inside, matches
from ..._checkpoint.structure import (
    Role,
    attributes,
    is_bookkeeping,
    is_script_object,
    remove_entries,
    tensor_in,
    values_of,
)
from ..._checkpoint.walk import Site, Walk
from ..._errors import bad_option
from ..._pickles.nodes import Node, text_of
from ..._tables.findings import WARNING
from ..conversion import Conversion


def drop(conversion: Conversion) -> None:
    if not conversion.options.drop:
        return
    doomed = _find(conversion)
    omitted = _paths_of(conversion, doomed)
    removals: dict[int, tuple[list[Node], set[int]]] = {}
    for site in doomed:
        if not conversion.flat and is_script_object(site.parent):
            raise bad_option(
                f"--drop matches {site.path}, which the code of an embedded TorchScript module "
                "needs. Drop the whole of that module, or use a narrower pattern."
            )
        if site.role is Role.ENTRY:
            removals.setdefault(id(site.holder), (site.holder, set()))[1].add(site.at)
        else:
            site.holder[site.at] = None
    for holder, slots in removals.values():
        remove_entries(holder, slots)
    conversion.omitted += dict.fromkeys(omitted)
    for site in doomed:
        if site.role is Role.PARAMETER:
            _forget_flat_weight(conversion, site)


def _forget_flat_weight(conversion: Conversion, site: Site) -> None:
    """An RNN keeps its parameters in a list too, where they would stay in the file."""
    flat = values_of(attributes(site.parent)).get("_flat_weights")
    if type(flat) is list:
        flat[:] = [None if tensor_in(item) is tensor_in(site.node) else item for item in flat]
        if not conversion.flat:
            message = "An RNN needs every one of its weights, so this one cannot run as it is."
            conversion.find("missing-part", site.path, message, WARNING, "Set it after loading.")


def _paths_of(conversion: Conversion, doomed: list[Site]) -> list[str]:
    """What is taken out of a shared object is gone under each of that object's paths."""
    paths = [site.path for site in doomed]
    shared = (site for site in doomed if conversion.inventory.entered.get(id(site.parent), 0) > 1)
    if slots := {(id(site.holder), site.at) for site in shared}:
        walk = Walk({"": conversion.checkpoint.root}, conversion.budget, scalars=True)
        paths += [site.path for site in walk if (id(site.holder), site.at) in slots]
    return paths


def _is_bookkeeping(site: Site) -> bool:
    name = text_of(site.holder[site.at - 1]) if site.role is Role.PLAIN else None
    is_switch = name == "bias" and type(site.node) is bool  # an RNN's, which '*bias*' would hit
    return name is not None and (is_switch or is_bookkeeping(name))


def _is_rnn_list(site: Site) -> bool:
    return type(site.node) is list and _is_bookkeeping(site)


def _find(conversion: Conversion) -> list[Site]:
    """The outermost sites that match."""
    patterns = conversion.options.drop
    used: set[str] = set()
    doomed: list[Site] = []
    paths: list[str] = []
    root = {"": conversion.checkpoint.root}
    for site in Walk(root, conversion.budget, scalars=True, enter=lambda s: not _is_rnn_list(s)):
        if site.role in (Role.INNER, Role.KEY) or _is_bookkeeping(site):
            continue
        if len(paths) < PATHS_TO_SUGGEST_FROM:
            paths.append(conversion.address(site.path))
        # In a flat state dict, `encoder` means the keys that begin with `encoder.`.
        test = covers if site.role is Role.ENTRY else matches
        hits = [pattern for pattern in patterns if test(pattern, conversion.address(site.path))]
        used.update(hits)
        if not hits:
            continue
        if doomed and site.depth > doomed[-1].depth and is_inside(site.path, doomed[-1].path):
            continue
        if site.role is Role.ITEM:
            raise bad_option(
                f"--drop {hits[0]} matches {site.path}, an item of a list or tuple. Removing it "
                "would renumber the rest. Drop the whole list, or something inside the item."
            )
        doomed.append(site)
    conversion.matches.note("--drop", used, paths)
    return doomed


def require_matches(conversion: Conversion) -> None:
    conversion.matches.require("--drop", conversion.options.drop)
