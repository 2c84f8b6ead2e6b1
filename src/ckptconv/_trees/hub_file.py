"""One file on the Hub: read by range where only its headers matter, and otherwise downloaded."""

from __future__ import annotations

import threading

from .._errors import damaged
from .._streaming.blobs import FarSource
from .._streaming.files import Files
from .hub_client import Repository

_BLOCK = 1 << 17
_BLOCKS_KEPT = 512


class HubFile(FarSource):
    def __init__(self, repository: Repository, name: str, files: Files) -> None:
        self._repository = repository
        self._name = name
        self._size = repository.sizes[name]
        self._files = files
        self._blocks: dict[int, bytes] = {}
        self._lock = threading.RLock()

    @property
    def is_far(self) -> bool:  # type: ignore[override]
        if self.downloaded is None and not self._blocks:
            self._files.sizes[self._name] = self._size
            if self._files.wants_data or self._repository.cached(self._name):
                self.fetch()
        return self.downloaded is None

    def fetch(self, why: str = "") -> None:
        with self._lock:
            if self.downloaded is None:
                path = self._repository.download(self._name, why)
                blob = self._files.open(path)
                self._files.sizes[self._name] = self._files.sizes.pop(path)
                if blob.size != self._size:
                    raise damaged(f"{path}, in the cache, is not the size that the Hub gives")
                self.downloaded = blob.source

    def read(self, offset: int, size: int) -> bytes:
        if self.is_far:
            with self._lock:
                return self._read_by_range(offset, size)
        assert self.downloaded is not None
        return self.downloaded.read(offset, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.fetch()
        assert self.downloaded is not None
        self.downloaded.read_into(offset, buffer)

    def _read_by_range(self, offset: int, size: int) -> bytes:
        wanted = range(offset // _BLOCK, (offset + size - 1) // _BLOCK + 1)
        if len(self._blocks) > _BLOCKS_KEPT:
            self._blocks.clear()
        if missing := [number for number in wanted if number not in self._blocks]:
            start, end = missing[0] * _BLOCK, min((missing[-1] + 1) * _BLOCK, self._size)
            if (data := self._repository.read(self._name, start, end)) is None:
                self.fetch("this server does not send a range of a file")
                return self.read(offset, size)
            for at in range(0, len(data), _BLOCK):
                self._blocks[(start + at) // _BLOCK] = data[at : at + _BLOCK]
        return b"".join(self._blocks[number] for number in wanted)[offset % _BLOCK :][:size]
