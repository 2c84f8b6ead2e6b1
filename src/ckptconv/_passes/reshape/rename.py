"""--rename: gives the keys of state dicts other names."""

from __future__ import annotations

import re

from ..._checkpoint.choice import Search
from ..._checkpoint.structure import Role, module_versions
from ..._checkpoint.walk import Site, join
from ..._errors import OptionError, bad_option
from ..._pickles.nodes import Node, text_of
from ..conversion import Conversion


class _Rule:
    def __init__(self, text: str) -> None:
        self.text = text
        old, _, new = text.partition("=")
        self._old = re.compile("(.*?)".join(map(re.escape, old.split("*"))), re.DOTALL)
        self._new = new.split("*")

    def apply(self, name: str) -> str | None:
        if (match := self._old.fullmatch(name)) is None:
            return None
        carried = zip(match.groups(), self._new[1:], strict=False)
        return self._new[0] + "".join(star + piece for star, piece in carried)


def rename(conversion: Conversion) -> None:
    """An optimizer's state is keyed by names of its own, and is left alone."""
    if not conversion.options.rename:
        return
    if conversion.checkpoint.format.has_code:
        raise bad_option(
            "A TorchScript file's code needs its names. To use --rename, add --state-dict."
        )
    root = conversion.checkpoint.root
    search = Search(root, conversion.budget, opens_bytes=True)
    dicts: dict[int, dict[int, Site]] = {}
    for site, _ in search.tensors(root, optimizers=False):
        if site.role is Role.ENTRY and text_of(site.holder[site.at - 1]) is not None:
            dicts.setdefault(id(site.holder), {}).setdefault(site.at, site)
    rules = [_Rule(text) for text in conversion.options.rename]
    for sites in dicts.values():
        _rename_keys(conversion, list(sites.values()), rules)


def _rename_keys(conversion: Conversion, sites: list[Site], rules: list[_Rule]) -> None:
    items, renamed = sites[0].holder, {}
    before = [text_of(key) for key in items[::2]]
    conversion.matches.note("--rename", [], filter(None, before))
    for site in sites:
        old = text_of(items[site.at - 1]) or ""
        results = {rule.text: new for rule in rules if (new := rule.apply(old)) is not None}
        conversion.matches.note("--rename", results)
        if (new := next(iter(results.values()), old)) != old:
            items[site.at - 1] = renamed[old] = new
            conversion.change("rename", join(conversion.path, site.path), old, new)
    owners: dict[str | None, str | None] = {}
    for was, now in zip(before, map(text_of, items[::2]), strict=True):
        if now is not None and owners.setdefault(now, was) != was:
            raise OptionError(
                "name-collision",
                f"--rename would call both {owners[now]} and {was} {now}. Change a rule, or leave "
                "one out with --drop.",
            )
    _move_versions(sites[0].parent, renamed)


def _move_versions(mapping: Node, renamed: dict[str, str]) -> None:
    """A layer's version follows its weights."""
    if (versions := module_versions(mapping)) is not None:
        layers = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in renamed.items()}
        pairs = list(zip(map(text_of, versions[::2]), versions[1::2], strict=True))
        kept = {key: value for key, value in pairs if key not in layers or not key}
        kept |= {layers[key]: value for key, value in pairs if key and key in layers}
        versions[:] = [node for pair in kept.items() for node in pair]


def require_matches(conversion: Conversion) -> None:
    conversion.matches.require("--rename", conversion.options.rename)
