"""The options of a conversion that decide its output's bytes."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TypeAlias

from ._errors import bad_option
from ._shell import word
from ._tables.dtypes import BY_NAME, SHORT_NAMES, DType
from ._tables.targets import TARGETS

AnyPath: TypeAlias = str | os.PathLike[str]

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"KI": 1 << 10, "MI": 1 << 20, "GI": 1 << 30, "TI": 1 << 40}


@dataclass(frozen=True)
class Options:
    target: str = "mps"
    format: str | None = None
    on_overflow: str = "error"
    best_effort: bool = False
    select: str | None = None
    state_dict: bool = False
    drop: tuple[str, ...] = ()
    strip_prefix: bool = False
    dtype: str | None = None
    keep: tuple[str, ...] = ()
    register_buffers: bool = False
    max_shard_size: int | None = None
    variant: str | None = None
    tied: str = "all"
    rename: tuple[str, ...] = ()
    dequantize: bool = False

    def __post_init__(self) -> None:
        check_choice("--target", self.target, TARGETS)
        check_choice("--on-overflow", self.on_overflow, ("error", "clamp", "inf"))
        check_choice("--dtype", self.dtype or "float32", ("float32", "float16", "bfloat16"))
        check_choice("--tied", self.tied, ("all", "once"))
        for rule in self.rename:
            old, _, new = rule.partition("=")
            if not old or not new or new.count("*") > old.count("*"):
                raise bad_option(
                    f"--rename cannot be {rule!r}. Write OLD=NEW, as in 'body.*=layers.*', with no "
                    "more stars in NEW than in OLD."
                )
        if self.keep and not self.dtype:
            raise bad_option(
                "--keep names exceptions to --dtype. Give --dtype too, or drop --keep."
            )
        if self.max_shard_size and self.format == "pt":
            raise bad_option("--max-shard-size writes safetensors. Leave out --format pt.")

    @property
    def clamps(self) -> bool:
        return self.on_overflow == "clamp"

    @property
    def takes_weights_out(self) -> bool:
        """Whether the output has another shape than the code that reads the source expects."""
        asked = self.state_dict or self.max_shard_size or self.select is not None
        return bool(asked) or self.format not in (None, "pt")

    @property
    def wanted_dtype(self) -> DType | None:
        return BY_NAME[self.dtype] if self.dtype else None

    def flags(self) -> list[str]:
        """Those that are not at their defaults, each as it would be typed."""
        flags = []
        for option in fields(self):
            flag, value = "--" + option.name.replace("_", "-"), getattr(self, option.name)
            if value is True:
                flags.append(flag)
            elif value != option.default:
                values = value if isinstance(value, tuple) else [value]
                flags += [f"{flag} {word(str(each))}" for each in values]
        return flags


def check_choice(flag: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise bad_option(f"{flag} cannot be {value!r}. Use one of: {', '.join(choices)}.")


def as_path(value: AnyPath) -> Path:
    """An unset shell variable must not stand for the current folder, as `Path("")` does."""
    if not os.fspath(value):
        raise bad_option("A path is empty. Give a name, or . for the current folder.")
    return Path(os.path.expanduser(value))


def patterns(value: str | Iterable[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def rename_rules(value: str | Iterable[str] | Mapping[str, str] | None) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{old}={new}" for old, new in value.items())
    return patterns(value)


def dtype_name(value: object) -> str | None:
    """Takes a name, a short name such as fp16, or a torch.dtype."""
    if value is None:
        return None
    name = str(value).lower().removeprefix("torch.")
    return SHORT_NAMES[name].name if name in SHORT_NAMES else name


def byte_size(value: int | str | None) -> int | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[KMGT]I?)?)B?", str(value).strip().upper())
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if size <= 0:
        raise bad_option(
            f"--max-shard-size cannot be {value!r}. Give a size such as 500MB or 2GiB."
        )
    return size
