"""What the command tells the program's Python, and each Python that the program starts."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

_VARIABLE = "CKPTCONV_PROGRAM"
_HOOK = os.path.join(os.path.dirname(__file__), "hook")


class Orders(NamedTuple):
    journal: str  # the file to record findings in
    rehearses: bool
    device: str | None  # the one to repair for, or None for no repairs
    module: str = ""  # the one that -m names
    drafts: str = ""  # for `fix`: the folder of edited files, to be run in place of the real ones
    is_tried: bool = False  # whether an earlier process has passed the self-test

    @staticmethod
    def given(environment: Mapping[str, str]) -> Orders | None:
        text = environment.get(_VARIABLE)
        return Orders(**json.loads(text)) if text else None

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What that environment needs, for a Python that starts in it to follow these orders."""
        folders = environment.get("PYTHONPATH", "")
        if folders.partition(os.pathsep)[0] != _HOOK:
            folders = os.pathsep.join(filter(None, (_HOOK, folders)))
        return {_VARIABLE: json.dumps(self._asdict()), "PYTHONPATH": folders}
