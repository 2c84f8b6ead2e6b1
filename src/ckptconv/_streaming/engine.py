"""Writes planned sections: read, check the CRC, cast, measure, write, a chunk at a time.

Large streams are cut into chunks and shared among a few threads. Runs of small sections are one
job, with one kernel call and one write, because per-tensor overhead would otherwise dominate.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING, TypeAlias

from .._tables.dtypes import BFLOAT16, DType
from .blobs import Checksum, crc32, crc32_combine
from .recipe import Expanded
from .sections import Gather, Late, Section, Stream, merge, row_major

if TYPE_CHECKING:
    from .kernels import Caster
    from .tiles import Box

CHUNK = 1 << 20
_SMALL = 1 << 17
_THREADS = 4


class _Worker:
    """One thread's buffers."""

    def __init__(self, clamp: bool) -> None:
        self._clamp = clamp
        self._buffer = memoryview(b"")

    def buffer(self, size: int) -> memoryview:
        if len(self._buffer) < size:
            self._buffer = memoryview(bytearray(size))
        return self._buffer[:size]

    @cached_property
    def caster(self) -> Caster:
        from .kernels import Caster  # plain copies never import numpy

        return Caster(self._clamp)


_Job: TypeAlias = Callable[[_Worker], None]


def write_sections(
    sections: Sequence[Section],
    file: IO[bytes] | None,
    clamp: bool,
    advance: Callable[[int], None] | None = None,
) -> None:
    """Write `sections` to a seekable file, or with None do everything but write.

    Fills in each stream's `stats`. `advance` is told of each amount written, and may raise.
    """
    _Run(sections, file, clamp, advance).run()


def _little_endian(data: bytes | memoryview, dtype: DType) -> memoryview:
    from .kernels import swapped

    return swapped(data, dtype).data


class _Run:
    def __init__(
        self,
        sections: Sequence[Section],
        file: IO[bytes] | None,
        clamp: bool,
        advance: Callable[[int], None] | None,
    ) -> None:
        self._sections = sections
        self._file = file
        self._clamp = clamp
        self._advance = advance
        self._wants_crc = any(isinstance(section, Late) for section in sections)
        self._jobs = self._plan()
        self._queue_lock = threading.Lock()
        self._file_lock = threading.Lock()
        self._failures: list[BaseException] = []
        self._late: list[tuple[int, Late]] = []
        self._chunk_crcs: dict[Stream, list[tuple[int, int, int]]] = {}
        self._checksums: dict[Checksum, None] = {}

    def run(self) -> None:
        large = sum(size for size in map(len, self._sections) if size > _SMALL)
        count = min(_THREADS, os.cpu_count() or 1, 1 + large // (4 * CHUNK))
        helpers = [threading.Thread(target=self._work, daemon=True) for _ in range(count - 1)]
        try:
            for helper in helpers:
                helper.start()
            self._work()
        finally:
            with self._queue_lock:
                self._jobs = iter(())
            for helper in helpers:
                if helper.is_alive():
                    helper.join()
        if self._failures:
            raise self._failures[0]
        self._finish()

    def _work(self) -> None:
        worker = _Worker(self._clamp)
        try:
            while not self._failures:
                with self._queue_lock:
                    job = next(self._jobs, None)
                if job is None:
                    return
                job(worker)
        except BaseException as error:
            self._failures.append(error)

    def _finish(self) -> None:
        for checksum in self._checksums:
            checksum.verify()
        for stream, chunks in self._chunk_crcs.items():
            stream.crc = 0
            for _, size, crc in sorted(chunks):
                stream.crc = crc32_combine(stream.crc, crc, size)
        for offset, late in sorted(self._late, key=lambda item: item[0]):
            data = late.make()
            assert data is not None
            self._write(offset, data, counted=False)

    def _plan(self) -> Iterator[_Job]:
        batch: list[Section] = []
        start = offset = 0
        for section in self._sections:
            size = len(section)
            if isinstance(section, Stream) and (size > _SMALL or type(section) is Gather):
                if batch:
                    yield partial(self._batch, batch, start)
                yield from self._split(section, offset)
                batch, start = [], offset + size
            else:
                batch.append(section)
                if offset + size - start >= CHUNK // 2:
                    yield partial(self._batch, batch, start)
                    batch, start = [], offset + size
            offset += size
        if batch:
            yield partial(self._batch, batch, start)

    def _split(self, stream: Stream, offset: int) -> Iterator[_Job]:
        if stream.blob.checksum is not None:
            self._checksums[stream.blob.checksum] = None
        if isinstance(stream, Gather):
            from .tiles import boxes, footprint

            view = stream.view
            itemsize = max(footprint(view), 8)  # the kernels need about that much scratch space
            for box in boxes(view.shape, itemsize, row_major(view.shape), view.stride):
                yield partial(self._tile, stream, box, offset)
            return
        self._chunk_crcs[stream] = []
        # Threads wait for the interpreter between calls, which favours long chunks. The 16-bit
        # kernels make many passes over several buffers, which favours ones that stay in cache.
        step = 3 * CHUNK
        if stream.source is not stream.target and min(stream.source.unit, stream.target.unit) < 4:
            step = CHUNK * stream.source.unit // 4
        for start in range(0, stream.blob.size, step):
            yield partial(self._chunk, stream, start, min(step, stream.blob.size - start), offset)

    def _write(self, offset: int, data: bytes | memoryview, counted: bool = True) -> None:
        with self._file_lock:
            if self._file is not None:
                self._file.seek(offset)
                self._file.write(data)
            if counted and self._advance is not None:
                self._advance(len(data))

    def _cast(self, stream: Stream, data: memoryview, worker: _Worker) -> memoryview:
        # The error of rounding says little of a weight that was quantized, and is slow to measure.
        is_quick = stream.target is BFLOAT16 and type(stream.blob.source) is Expanded
        if is_quick and (rounded := worker.caster.round_only(data)) is not None:
            return rounded
        out, stats = worker.caster.cast(data, stream.source, stream.target)
        with self._queue_lock:
            stream.stats = merge([stream.stats, *stats])
        return out

    def _chunk(self, stream: Stream, start: int, size: int, offset: int, worker: _Worker) -> None:
        blob, data, crc = stream.blob, worker.buffer(size), None
        blob.source.read_into(blob.offset + start, data)
        if blob.checksum is not None:
            crc = crc32(data)
            blob.checksum.saw(blob.offset + start, size, crc)
        if stream.big_endian:
            data, crc = _little_endian(data, stream.source), None
        if stream.source is not stream.target:
            data, crc = self._cast(stream, data, worker), None
            start = start // stream.source.size * stream.target.size
        if self._wants_crc:
            self._chunk_crcs[stream].append((start, len(data), crc32(data) if crc is None else crc))
        self._write(offset + start, data)

    def _tile(self, stream: Gather, box: Box, offset: int, worker: _Worker) -> None:
        from .tiles import read_box, runs

        data = read_box(stream.view, box).data
        if stream.source is not stream.target:
            data = self._cast(stream, data, worker)
        starts = runs(box, stream.view.shape)
        run = len(data) // len(starts)
        for number, start in enumerate(starts):
            self._write(offset + start * stream.target.size, data[number * run :][:run])

    def _batch(self, sections: list[Section], offset: int, worker: _Worker) -> None:
        done: dict[Stream, bytes | memoryview] = {}
        casts: dict[tuple[DType, DType], list[Stream]] = {}
        data: bytes | memoryview
        for stream in sections:
            if type(stream) is not Stream:
                continue
            blob = stream.blob
            data = blob.source.read(blob.offset, blob.size) if blob.size else b""
            if (checksum := blob.checksum) is not None:
                checksum.saw(blob.offset, blob.size, crc32(data))
                if not checksum.passed:
                    with self._queue_lock:
                        self._checksums[checksum] = None
            done[stream] = _little_endian(data, stream.source) if stream.big_endian else data
            if stream.source is not stream.target and stream.size:
                casts.setdefault((stream.source, stream.target), []).append(stream)

        for (source, target), streams in casts.items():
            edges = [0, *itertools.accumulate(s.size // target.unit for s in streams)]
            raw = b"".join([done[stream] for stream in streams])
            out, measured = worker.caster.cast(raw, source, target, edges[:-1])
            copy, at = bytes(out), 0
            for stream, stats in zip(streams, measured, strict=True):
                stream.stats = stats
                done[stream] = copy[at : at + stream.size]
                at += stream.size
        if self._wants_crc:
            for stream, data in done.items():
                stream.crc = crc32(data)

        pieces: list[bytes | memoryview] = []
        at = offset
        for section in sections:
            if isinstance(section, Stream):
                data = done[section]
            elif isinstance(section, bytes):
                data = section
            elif (made := section.make()) is not None:
                data = made
            else:
                self._late.append((at, section))
                data = bytes(section.size)
            pieces.append(data)
            at += len(data)
        self._write(offset, b"".join(pieces))
