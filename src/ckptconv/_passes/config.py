"""The files beside a Hugging Face model's weights, whose config.json sets the dtype at loading."""

from __future__ import annotations

import itertools
import json
from typing import Any

from .._errors import ReadError
from .._readers.sharded import CONFIG, is_other_copy, read_json
from .._streaming.blobs import Blob
from .._streaming.files import reading
from .conversion import Conversion


def update_config(conversion: Conversion) -> None:
    """For a sharded model that stays a folder."""
    model = conversion.model
    if not conversion.writer.format.is_folder:
        return
    conversion.omitted += model.left_out
    for name in itertools.filterfalse(is_other_copy, model.left_out):
        conversion.find(
            "link-left-out",
            name,
            "This is a link out of the model's folder, or not a plain file, so it is not copied.",
        )
    config = read_json(model.files[CONFIG], CONFIG) if CONFIG in model.files else {}
    edits = _retype(config, conversion)
    if edits:
        model.files[CONFIG] = Blob.of(json.dumps(config, indent=2).encode() + b"\n")
    for path, old, new in edits:
        conversion.change("config", path, old, new)


def check_config_beside(conversion: Conversion) -> None:
    """A model in one file is converted as a file, so its config.json stays as it is."""
    source = conversion.source
    if conversion.part.shards or not is_other_copy(source.name):
        return
    if (beside := source.beside(CONFIG)) is None:
        return
    try:
        with reading() as files:
            config = read_json(beside.open(files), CONFIG)
    except ReadError:
        return  # it is no concern of this conversion
    for path, old, new in _retype(config, conversion):
        conversion.find(
            "config-dtype",
            path,
            f"The {CONFIG} beside the source says {old}, so from_pretrained would cast back.",
            dtype=new,
        )


def _retype(config: dict[str, Any], conversion: Conversion) -> list[tuple[str, str, str]]:
    """Returns the path, the old value and the new value of each edit."""
    casts = {old.name: new.name for old, new in conversion.named_casts.items()}
    edits, stack = [], [(f"{CONFIG}:", config)]
    while stack:
        path, section = stack.pop()
        for key, value in section.items():
            old = value.removeprefix("torch.") if isinstance(value, str) else None
            if key in ("dtype", "torch_dtype") and old in casts:
                section[key] = casts[old]
                edits.append((path + key, old, casts[old]))
            elif isinstance(value, dict) and key.endswith("config") and len(path) < 200:
                stack.append((f"{path}{key}.", value))
    return edits
