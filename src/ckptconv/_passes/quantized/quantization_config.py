"""Once a model's weights are plain, its configs must stop saying that they are quantized."""

from __future__ import annotations

import posixpath
from typing import Any

from ..._tables.libraries import MISTRAL_CONFIG, QUANTIZATION_ONLY
from ..conversion import Conversion, WholeConversion
from ..model.config import as_json
from ..model.left_out import note_part_of_model
from .layers import configs_of


def remove_quantization(whole: WholeConversion) -> None:
    if not whole.options.dequantize:
        return
    for conversion in whole.parts:
        if _is_all_plain(conversion):
            _edit_configs(whole, conversion)


def _is_all_plain(conversion: Conversion) -> bool:
    from ..._quantization.refused import CONVERTED

    survey = conversion.survey
    if survey is None or any(f.code in ("quantized", "scaled-float8") for f in conversion.findings):
        return False
    settings = survey.settings
    if settings.method in CONVERTED and not settings.doubt:
        return bool(survey.layers or settings.says_quantized or conversion.dequantized)
    message = f"The config says {settings.method[:40]}, which ckptconv does not convert."
    if settings.doubt:
        message = f"This model cannot be dequantized: {settings.doubt}."
    conversion.find("quantized", "", message)
    return False


def _edit_configs(whole: WholeConversion, conversion: Conversion) -> None:
    model, folder = whole.model, posixpath.dirname(conversion.part.name)
    may_edit = model.is_whole
    is_described = False
    for name, config in configs_of(conversion).items():
        is_for_other_files = (
            may_edit
            and name.endswith(MISTRAL_CONFIG)
            and "consolidated" not in conversion.part.name
        )
        keys = [] if is_for_other_files else _remove_sections(config)
        is_described |= bool(keys)
        if keys and not may_edit and not model.format.is_folder:
            message = f"The {name} beside this file still says that the weights are quantized."
            note_part_of_model(whole, whole.source.folder, message)
        if keys and may_edit and posixpath.basename(name) not in QUANTIZATION_ONLY:
            model.files[name] = as_json(config)
            for key in keys:
                whole.change("config", f"{name}:{key}", "quantized", "removed")
    for name in (posixpath.join(folder, base) for base in QUANTIZATION_ONLY):
        if may_edit and is_described and model.files.pop(name, None) is not None:
            whole.omitted.append(name)


def _remove_sections(config: dict[str, Any]) -> list[str]:
    from ..._quantization.settings import SECTIONS, sections

    keys = []
    for section in sections(config):
        for key in (*SECTIONS, "_pre_quantization_dtype"):
            if section.get(key) and (key not in SECTIONS or isinstance(section[key], dict)):
                del section[key]
                keys.append(key)
    return keys
