"""--help in sections, which typer gives only through rich. Importing that is slow."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

COMMON = "Common options"
CONTENTS = "What goes in the output"
BLOCKED = "When something blocks it"
FILES = "Where it goes, and many files"
PRINTING = "Reports and printing"
_ARGUMENTS = "Arguments"


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]]
        sections = {title: [] for title in (_ARGUMENTS, COMMON, CONTENTS, BLOCKED, FILES, PRINTING)}
        for parameter in self.get_params(ctx):
            usual = _ARGUMENTS if parameter.param_type_name == "argument" else PRINTING
            if (row := parameter.get_help_record(ctx)) is not None:
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
