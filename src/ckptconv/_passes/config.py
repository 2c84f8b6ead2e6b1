"""The files beside a Hugging Face model's weights, whose config.json sets the dtype at loading."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any

from .._errors import ReadError
from .._formats.sharded import CONFIG, is_other_copy, read_json
from .._streaming.blobs import Blob
from .._streaming.files import reading
from .plan import Plan


def update_config(plan: Plan) -> None:
    """For a sharded model that stays a folder."""
    shards = plan.checkpoint.shards
    if shards is None:
        return
    plan.omitted += shards.left_out
    for name in itertools.filterfalse(is_other_copy, shards.left_out):
        plan.find(
            "link-left-out",
            "warning",
            name,
            "This is a link out of the model's folder, or not a plain file, so it is not copied.",
            "If the model needs it, put the file itself in the source folder and convert again.",
        )
    config = read_json(shards.files[CONFIG], CONFIG) if CONFIG in shards.files else {}
    edits = _retype(config, plan)
    if edits:
        shards.files[CONFIG] = Blob.of(json.dumps(config, indent=2).encode() + b"\n")
    for path, old, new in edits:
        plan.change("config", path, old, new)


def check_config_beside(plan: Plan, source: Path) -> None:
    """A model in one file is converted as a file, so its config.json stays as it is."""
    if plan.checkpoint.shards is not None or not is_other_copy(source.name):
        return
    try:
        with reading() as files:
            config = read_json(files.open(source.with_name(CONFIG)), CONFIG)
    except ReadError:
        return  # it is absent, or no concern of this conversion
    for path, old, new in _retype(config, plan):
        plan.find(
            "config-dtype",
            "warning",
            path,
            f"The {CONFIG} beside the source says {old}, so from_pretrained would cast back.",
            f"Copy the model's folder, put the output there as its only weights, under the "
            f'usual name, and change this to "{new}".',
        )


def _retype(config: dict[str, Any], plan: Plan) -> list[tuple[str, str, str]]:
    """Returns the path, the old value and the new value of each edit."""
    casts = {old.name: new.name for old, new in plan.named_casts.items()}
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
