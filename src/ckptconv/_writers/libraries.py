"""The call by which a model's own library loads a folder."""

from __future__ import annotations

import re
from typing import Any

from .._report import Snippet
from .writer import Loading, call, quoted

_OWN_CODE = "This model has Python files of its own, which loading runs: read them first."


def _class_name(value: Any) -> str | None:
    """A config is a stranger's text, and this goes into a line that the user will run."""
    name = value[0] if isinstance(value, list) and value else value
    return name if isinstance(name, str) and re.fullmatch(r"[A-Z][A-Za-z0-9_]*", name) else None


def _transformers_class(config: dict[str, Any]) -> tuple[str | None, bool]:
    """The class that keeps the model's head, and whether it needs the model's own code."""
    own, mapped = _class_name(config.get("architectures")), config.get("auto_map")
    for auto, target in mapped.items() if isinstance(mapped, dict) else ():
        if str(target).endswith(f".{own}") and auto.startswith("AutoModel"):
            return _class_name(auto), True
    return own or ("AutoModel" if "model_type" in config else None), False


def library_snippet(loading: Loading) -> Snippet | None:
    library, name, own_code = "diffusers", _class_name(loading.config.get("_class_name")), False
    if name is None:
        library, (name, own_code) = "transformers", _transformers_class(loading.config)
    if name is None:
        return None
    variant = re.fullmatch(r"[^.]+\.(.+)-\d+-of-\d+\.\w+", loading.names[0])
    line = call(
        f"{library}.{name}.from_pretrained",
        quoted(loading.path),
        variant=variant[1] if variant else None,
        trust_remote_code=own_code or None,
    )
    line += f".to({quoted(loading.device)})" if loading.device else ""
    return Snippet((f"import {library}", line), _OWN_CODE if own_code else "")
