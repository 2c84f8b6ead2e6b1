"""Text as a word of a command that the user will paste into bash or zsh."""

from __future__ import annotations

import os
import re
import shlex
import unicodedata

# What no command line can hold: NUL, and the surrogates that do not stand for a byte.
UNTYPABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def is_visible(character: str) -> bool:
    """Whether a terminal shows it as it is. `isprintable` denies that of every unusual space."""
    return character.isprintable() or unicodedata.category(character) == "Zs"


def word(text: str) -> str:
    if all(map(is_visible, text)):
        return shlex.quote(text)
    spelled = os.fsencode(UNTYPABLE.sub("?", text))
    return "$'" + "".join(f"\\x{byte:02x}" for byte in spelled) + "'"


def path_word(path: object) -> str:
    """So that it is not taken for a flag, a home folder or, by zsh, a command's name."""
    text = str(path)
    return word(f"./{text}" if text.startswith(("-", "~", "=")) else text)
