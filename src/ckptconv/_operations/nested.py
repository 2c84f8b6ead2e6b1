"""An archive inside a model is only copied, so what it holds must be ready as it is."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from .._errors import ReadError
from .._options import Options
from .._passes.conversion import WholeConversion
from .._report import Report
from .._streaming.blobs import Blob
from .._streaming.files import Files
from .._tables import limits
from .._trees.source import Input, Source
from .._trees.tree import Entry

_NO_MODEL = ("not-a-checkpoint", "unsupported")


class _Member(Source):
    is_local = False

    def __init__(self, name: str, blob: Blob, outer: Source) -> None:
        super().__init__(Path(name))
        self.level: int = 1 + (outer.level if isinstance(outer, _Member) else 0)
        self._blob = blob

    def open(self, files: Files) -> Input:
        if self.level > limits.NESTED_CONTAINERS:
            raise limits.exceeded(f"it has more than {self.level - 1} archives inside each other")
        return Input.of(self._blob, self.name)

    def beside(self, name: str, files: Files) -> Entry | None:
        return None


def check_packed(whole: WholeConversion, check: Callable[[Source, Options], Report]) -> None:
    if not whole.model.is_whole:
        return
    for name in whole.model.packed:
        member = _Member(name, whole.model.files[name], whole.source)
        try:
            report = check(member, Options(whole.options.target))
        except ReadError as error:
            if error.code in ("network", "source-changed"):
                raise
            if error.code not in _NO_MODEL:
                whole.find("not-converted", name, f"This archive cannot be read. {error.message}")
            continue
        if not report.convertible or any(change.kind != "container" for change in report.changes):
            message = "What this archive holds is not ready, and it is packed too deep to convert."
            whole.find("not-converted", name, message)
