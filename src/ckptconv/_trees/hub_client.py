"""Every call to huggingface_hub. It keeps to calls that the releases from 0.34 on all have."""

from __future__ import annotations

import errno
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from .._errors import CheckpointError, ReadError, WriteError, reason
from .._streaming import activity
from .folder import stamps

_SECONDS = 30
_PAGE = 1000  # the entries of a listing that must come in that time
_WORTH_A_BAR = 5_000_000
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_CHECK_NAME = "Check its name. If it is private, log in with `hf auth login`."
_ACCEPT = "If it is gated, accept its terms on huggingface.co, then log in with `hf auth login`."
_ERRORS = (  # the first that fits: a gated repository's error is a kind of a missing one's
    (errors.GatedRepoError, "no-access", f"The Hub does not let you read {{}}. {_ACCEPT}"),
    (errors.RevisionNotFoundError, "not-found", "{} has no such revision. Check what follows @."),
    (errors.RepositoryNotFoundError, "not-found", f"The Hub has no repository {{}}. {_CHECK_NAME}"),
    (errors.HFValidationError, "not-found", "{} is not a repository's name. Check it."),
)
_STATUSES = {  # a mirror may give only these
    401: ("no-access", f"The Hub does not let you read {{}}. {_CHECK_NAME}"),
    403: ("no-access", f"The Hub does not let you read {{}}. Check its name. {_ACCEPT}"),
    404: ("not-found", f"The Hub has no repository {{}}, or no such revision of it. {_CHECK_NAME}"),
}


class Repository:
    """One commit of a repository, which is settled at the first use."""

    def __init__(
        self, name: str, kind: str, revision: str, tell: Callable[[str], None] | None
    ) -> None:
        self.name = name
        self.is_offline = constants.HF_HUB_OFFLINE
        self._kind = kind
        self._revision = revision
        self._tell = tell

    @cached_property
    def commit(self) -> str:
        if self.is_offline:
            return self._offline_snapshot().name
        with self._explained():
            ask = partial(hub.repo_info, repo_type=self._kind, revision=self._revision)
            commit = str(_in_time(ask, self.name).sha)
            int(commit, 16)  # it becomes a folder's name, so nothing else will do
        return commit

    def _snapshot(self, revision: str) -> Path | None:
        """The revision's folder in the cache, however few of its files are there."""
        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            found = hub.snapshot_download(
                self.name,
                repo_type=self._kind,
                revision=revision,
                local_files_only=True,
                ignore_patterns="*",
            )
            return Path(found)
        return None

    def _offline_snapshot(self) -> Path:
        if (snapshot := self._snapshot(self._revision)) is None:
            raise ReadError(
                "network",
                f"HF_HUB_OFFLINE is set, and {self.name} is not in the cache. Unset it, and try "
                "again.",
            )
        return snapshot

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Each file's size. Offline, only the files in the cache are known."""
        if self.is_offline:
            return {name: size for name, (size, _) in stamps(self._offline_snapshot()).items()}
        commit = self.commit
        with self._explained():
            items = iter(
                hub.list_repo_tree(self.name, repo_type=self._kind, revision=commit, recursive=True)
            )
            files: dict[str, int] = {}
            while page := _in_time(list, itertools.islice(items, _PAGE)):
                files |= {item.path: item.size for item in page if hasattr(item, "size")}
        return {name: size for name, size in files.items() if _stays_inside(name)}

    def cached(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, name, None, self.commit, self._kind)
        return Path(found) if isinstance(found, str) else None

    def download(self, name: str, why: str) -> Path:
        if (cached := self.cached(name)) is not None:
            return cached
        if self._tell and why:
            self._tell(f"Downloading the whole of {name}, because {why}.")
        shown = self._tell is not None and self.sizes[name] > _WORTH_A_BAR
        with self._explained(), _progress_bars(shown), activity.paused():
            path = hub.hf_hub_download(self.name, name, repo_type=self._kind, revision=self.commit)
        return Path(path)

    def record_revision(self) -> None:
        """Note the revision's commit in the cache, for use offline. Downloads by commit do not.

        The library has no call for this that would not ask the Hub again, and risk a newer commit.
        """
        if self.is_offline or self._revision == self.commit:
            return
        if (snapshot := self._snapshot(self.commit)) is not None:
            ref = snapshot.parent.with_name("refs") / self._revision
            with suppress(OSError):  # the cache may be read-only
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.commit)

    def read(self, name: str, start: int, end: int) -> bytes | None:
        """None if the server would send the whole file instead, as some mirrors do."""
        url = hub.hf_hub_url(self.name, name, repo_type=self._kind, revision=self.commit)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with self._explained(), _streamed(url, utils.build_hf_headers() | headers) as response:
            utils.hf_raise_for_status(response)
            if (
                response.status_code != HTTPStatus.PARTIAL_CONTENT
                and end - start < self.sizes[name]
            ):
                return None
            data: bytes = response.read() if hasattr(response, "read") else response.content
            if len(data) != end - start:
                raise ConnectionError(f"only part of {name} came")
        return data

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each release of the library has its own client's exceptions
            raise self._explanation(error) from error

    def _explanation(self, error: Exception) -> CheckpointError:
        if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
            return WriteError(
                "unwritable",
                f"Cannot write to the Hugging Face cache: {reason(error)}. Free some space, or set "
                "HF_HUB_CACHE to a folder that has room.",
            )
        status = getattr(getattr(error, "response", None), "status_code", 0)
        known = ((code, text) for kind, code, text in _ERRORS if isinstance(error, kind))
        if (found := next(known, _STATUSES.get(status))) is not None:
            code, text = found
            return ReadError(code, text.format(self.name))
        detail = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        return ReadError(
            "network",
            f"The connection to the Hub failed while reading {self.name} ({detail}). Try again: "
            "finished files are kept. For a model that is cached, set HF_HUB_OFFLINE=1.",
        )


def _streamed(url: str, headers: dict[str, str]) -> AbstractContextManager[Any]:
    """A response whose body has not been read. Before 1.0 the library's client was requests."""
    options: dict[str, Any] = {"headers": headers, "timeout": _SECONDS, "max_retries": 2}
    if hasattr(utils, "http_stream_backoff"):
        return utils.http_stream_backoff("GET", url, **options)
    return closing(utils.http_backoff("GET", url, stream=True, **options))


def _in_time(call: Callable[..., Any], *arguments: Any) -> Any:
    """The library sets no timeout on a listing. A stalled thread is left behind, as a daemon."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(call(*arguments))
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    if not result.done():
        raise TimeoutError(f"no answer in {_SECONDS} seconds")
    return result.result()


def _stays_inside(name: str) -> bool:
    return "\\" not in name and not {"", ".", ".."} & set(name.split("/"))


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    hide = not shown and not utils.are_progress_bars_disabled()
    if hide:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            utils.enable_progress_bars()
