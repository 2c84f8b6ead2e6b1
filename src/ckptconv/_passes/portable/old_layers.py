"""Brings torch's own layers, in a whole model, up to date where that is certain."""

from __future__ import annotations

from ..._checkpoint.structure import TABLES, attributes, class_of, entries, set_class, values_of
from ..._checkpoint.walk import Site, join
from ..._pickles.nodes import Dict, Node, text_of
from ..._tables import layers
from ..conversion import Conversion


def update_layers(conversion: Conversion) -> None:
    seen: set[int] = set()
    for site in conversion.inventory.calls:
        name = class_of(site.node)
        if name.startswith(layers.GONE):
            message = f"torch no longer has {name}, so this cannot load."
            conversion.find("old-layer", site.path, message)
        elif name.startswith(layers.PACKAGE) and site.node.steps and id(site.node) not in seen:
            seen.add(id(site.node))
            _update(conversion, site, name.removeprefix(layers.PACKAGE))


def _update(conversion: Conversion, site: Site, layer: str) -> None:
    if layer in layers.RENAMED:
        old, layer = layer, layers.RENAMED[layer]
        set_class(site.node, layers.PACKAGE + layer)
        conversion.change("class", site.path, layers.PACKAGE + old, layers.PACKAGE + layer)
    needed, state = layers.attributes_read().get(layer), attributes(site.node)
    if needed is None:
        message = f"ckptconv knows of no torch that has {layers.PACKAGE}{layer}. It may not load."
        conversion.find("old-layer", site.path, message)
    elif state is not None:
        held = _everything_in(state)
        added = _flat_weights(held) if layer.startswith("rnn.") else {}
        for name in needed:
            if name not in held and _is_read(name, held):
                added |= _default(conversion, site, layer, name, held)
        for name, value in added.items():
            state += name, value
            shown = "a list" if type(value) is list else repr(value)
            conversion.change("attribute", join(site.path, name), "missing", shown)


def _everything_in(state: Dict) -> dict[str, Node]:
    held = values_of(state)
    for table in TABLES:
        held |= values_of(entries(held.get(table)))
    return held


def _is_read(name: str, held: dict[str, Node]) -> bool:
    return name != layers.PADDING_TABLE or text_of(held.get("padding_mode", "zeros")) != "zeros"


def _default(
    conversion: Conversion, site: Site, layer: str, name: str, held: dict[str, Node]
) -> dict[str, Node]:
    default = layers.DEFAULTS.get(name)
    if default is not None and layer.startswith(default.layers):
        other, value = default.when or ("", None)
        if text_of(held.get(other)) == value:
            return {name: default.value}
    message = f"This {layer.partition('.')[2]} has no {name}, which today's torch needs to run it."
    conversion.find("old-layer", site.path, message)
    return {}


def _flat_weights(held: dict[str, Node]) -> dict[str, Node]:
    """From 1.4, an RNN lists its weights. torch makes the lists only for the very oldest files."""
    rows = held.get("_all_weights")
    if "_flat_weights_names" in held or type(rows) is not list:
        return {}
    names = [text_of(name) for row in rows if type(row) is list for name in row]
    if not names or not all(name in held for name in names):
        return {}
    lists = {"_flat_weights_names": names, "_flat_weights": [held[str(name)] for name in names]}
    return {name: items for name, items in lists.items() if name not in held}
