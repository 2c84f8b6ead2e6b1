"""The exceptions that the library raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._report import Report


class CheckpointError(Exception):
    """Base of every error. `code` is stable; `message` gives the cause and the next step."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class ReadError(CheckpointError):
    """The source is missing, damaged, past a limit, or not a checkpoint."""


class WriteError(CheckpointError):
    """The output could not be written, or must not be."""


class OptionError(CheckpointError):
    """The options do not fit each other, or do not fit this source."""


class NotReady(CheckpointError):
    """Blockers remain, so nothing was written. `report` lists them."""

    def __init__(self, report: Report) -> None:
        blockers = [f for f in report.findings if f.severity == "blocker"]
        first = blockers[0]
        more = f" (and {len(blockers) - 1} more)" if len(blockers) > 1 else ""
        super().__init__(
            "not-ready",
            f"Not ready for {report.target}: {first.path}{more}: {first.message} {first.help}",
        )
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


def damaged(what: str) -> ReadError:
    return ReadError("damaged", f"The file is damaged: {what}. Download or copy it again.")


def truncated(where: str) -> ReadError:
    return ReadError(
        "truncated",
        f"The file is cut short: it ends {where}. The download or the save did not finish; "
        "get the file again and compare its size with the original's.",
    )


def unsupported(what: str) -> ReadError:
    return ReadError(
        "unsupported",
        f"ckptconv cannot convert this file: {what}. If you trust it and have its code, load it "
        "in Python and save the weights with torch.save(model.state_dict(), ...).",
    )


def bad_option(message: str) -> OptionError:
    return OptionError("bad-option", message)


def reason(error: OSError) -> str:
    return error.strerror or str(error)
