"""Writes planned sections: read, check the CRC, cast, measure, write, a chunk at a time.

Large streams are cut into chunks and shared among a few threads. Neighbouring small sections
are one job, with one kernel call and one write, as a call for each would take longer than its work.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING, TypeAlias

from .._tables.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from . import small_casts
from .blobs import Checksum, crc32, crc32_combine
from .expanded import Expanded
from .files import read_together
from .in_place import Kept
from .sections import SMALL, Gather, Late, Run, Section, Stats, Stream, merge, row_major

if TYPE_CHECKING:
    from .kernels import Caster
    from .tiles import Box

CHUNK = 1 << 20
_THREADS = 4


class _Worker:
    """One thread's buffers."""

    def __init__(self, clamp: bool, avoids_numpy: bool) -> None:
        self._clamp = clamp
        self._avoids_numpy = avoids_numpy
        self._buffer = memoryview(b"")

    def buffer(self, size: int) -> memoryview:
        if len(self._buffer) < size:
            self._buffer = memoryview(bytearray(size))
        return self._buffer[:size]

    @cached_property
    def caster(self) -> Caster:
        from .kernels import Caster  # plain copies never import numpy

        return Caster(self._clamp)

    def cast(
        self, raw: bytes | memoryview, source: DType, target: DType, starts: Sequence[int] = (0,)
    ) -> tuple[memoryview, list[Stats]]:
        is_simple = self._avoids_numpy and source is FLOAT64 and target is FLOAT32
        result = small_casts.cast(raw, starts) if is_simple else None
        return result or self.caster.cast(raw, source, target, starts)


_Job: TypeAlias = Callable[[_Worker], None]


def write_sections(
    sections: Sequence[Section],
    file: IO[bytes] | None,
    clamp: bool,
    advance: Callable[[int], None] | None = None,
    kept: Kept | None = None,
) -> None:
    """Write `sections` to a seekable file, or with None do everything but write.

    Fills in each stream's `stats`. `advance` is told of each amount written, and may raise.
    With `kept` the file is a clone. What it has already is checked, but not written.
    """
    _Writing(sections, file, clamp, advance, kept).run()


def _little_endian(data: bytes | memoryview, dtype: DType) -> memoryview:
    from .kernels import swapped

    return swapped(data, dtype).data


class _Writing:
    def __init__(
        self,
        sections: Sequence[Section],
        file: IO[bytes] | None,
        clamp: bool,
        advance: Callable[[int], None] | None,
        kept: Kept | None,
    ) -> None:
        self._kept = kept
        self._in_place = kept.streams if kept else frozenset()
        self._sections = sections
        self._file = file
        self._clamp = clamp
        self._advance = advance
        self._wants_crc = any(isinstance(section, Late) for section in sections)
        self._streams = [section for section in sections if isinstance(section, Stream)]
        to_cast = sum([s.blob.size for s in self._streams if s.source is not s.target])
        self._avoids_numpy = small_casts.is_worth_trying(to_cast)
        self._jobs = self._plan()
        self._queue_lock = threading.Lock()
        self._file_lock = threading.Lock()
        self._count_lock = threading.Lock()  # its own, so that no thread waits on another's write
        self._failures: list[BaseException] = []
        self._late: list[tuple[int, Late]] = []
        self._chunk_crcs: dict[Stream, list[tuple[int, int, int]]] = {}
        self._checksums: dict[Checksum, None] = {}

    def run(self) -> None:
        large = sum([s.size for s in self._streams if s.size > SMALL and type(s) is not Run])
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
        worker = _Worker(self._clamp, self._avoids_numpy)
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
            self._patch(offset, data)

    def _plan(self) -> Iterator[_Job]:
        batch: list[Section] = []
        start = offset = 0
        for section in self._sections:
            size = len(section) if isinstance(section, bytes) else section.size
            # A Run or a Gather is never batched, however small.
            if isinstance(section, Stream) and (
                size > SMALL or type(section) is not Stream or section in self._in_place
            ):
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
        if isinstance(stream, Run):
            yield partial(self._run, stream, offset)
            return
        if isinstance(stream, Gather):
            from .tiles import boxes, footprint

            view = stream.view
            itemsize = max(footprint(view), 8)  # the kernels need about that much scratch space
            for box in boxes(view.shape, itemsize, row_major(view.shape), view.stride):
                yield partial(self._tile, stream, box, offset)
            return
        self._chunk_crcs[stream] = []
        if stream in self._in_place:
            for start in range(0, stream.size, 8 * CHUNK):
                yield partial(self._check, stream, start, min(8 * CHUNK, stream.size - start))
            return
        # Threads wait for the interpreter between calls, which favours long chunks. The 16-bit
        # kernels make many passes over several buffers, which favours ones that stay in cache.
        step = 3 * CHUNK
        if stream.source is not stream.target and min(stream.source.unit, stream.target.unit) < 4:
            step = CHUNK * stream.source.unit // 4
        for start in range(0, stream.blob.size, step):
            yield partial(self._chunk, stream, start, min(step, stream.blob.size - start), offset)

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        if self._file is not None:
            with self._file_lock:
                self._file.seek(offset)
                self._file.write(data)
        self._count(len(data))

    def _patch(self, offset: int, data: bytes | memoryview) -> None:
        """For headers and small tensors, which a clone often has as they are."""
        if self._kept is not None and self._kept.has(offset, data):
            self._count(len(data))
        elif data:
            self._write(offset, data)

    def _count(self, size: int) -> None:
        if self._advance is not None:
            with self._count_lock:
                self._advance(size)

    def _cast(self, stream: Stream, data: memoryview, worker: _Worker) -> memoryview:
        # The error of rounding says little of a weight that was quantized, and is slow to measure.
        is_quick = stream.target is BFLOAT16 and type(stream.blob.source) is Expanded
        if is_quick and (rounded := worker.caster.round_only(data)) is not None:
            return rounded
        out, stats = worker.cast(data, stream.source, stream.target)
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

    def _check(self, stream: Stream, start: int, size: int, worker: _Worker) -> None:
        """For data that is in place. It is read only for a CRC, in pieces that stay in cache."""
        blob, crc, end = stream.blob, 0, start + size
        if self._wants_crc or blob.checksum is not None:
            for at in range(start, end, CHUNK // 2):
                data = worker.buffer(min(CHUNK // 2, end - at))
                blob.source.read_into(blob.offset + at, data)
                crc = crc32(data, crc)
            self._chunk_crcs[stream].append((start, size, crc))
        if blob.checksum is not None:
            blob.checksum.saw(blob.offset + start, size, crc)
        self._count(size)

    def _run(self, run: Run, offset: int, worker: _Worker) -> None:
        data = worker.buffer(run.blob.size)
        run.blob.source.read_into(run.blob.offset, data)
        if run.source is not run.target:
            unit = run.source.unit
            starts = [start // unit for start in run.starts]
            data, run.measured = worker.cast(data, run.source, run.target, starts)
        self._write(offset, data)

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
        streams = [section for section in sections if isinstance(section, Stream)]
        read = zip(streams, read_together([stream.blob for stream in streams]), strict=True)
        done = {stream: self._checked(stream, data) for stream, data in read}
        done |= _cast_together(done, worker)
        if self._wants_crc:
            for stream, data in done.items():
                stream.crc = crc32(data)
        out = bytearray()
        for section in sections:
            if isinstance(section, Stream):
                out += done[section]
            elif isinstance(section, bytes):
                out += section
            elif (made := section.make()) is not None:
                out += made
            else:
                self._patch(offset, memoryview(out))
                self._late.append((offset + len(out), section))
                out, offset = bytearray(), offset + len(out) + section.size
        self._patch(offset, memoryview(out))

    def _checked(self, stream: Stream, data: bytes) -> bytes:
        """Check a small stream's whole data against its CRC, and make it little-endian."""
        blob = stream.blob
        if (checksum := blob.checksum) is not None:
            checksum.saw(blob.offset, blob.size, crc32(data))
            if not checksum.passed:
                with self._queue_lock:
                    self._checksums[checksum] = None
        return bytes(_little_endian(data, stream.source)) if stream.big_endian else data


def _cast_together(read: dict[Stream, bytes], worker: _Worker) -> dict[Stream, bytes]:
    """The outputs of those streams that are cast, with one kernel call for each kind of cast."""
    by_cast: dict[tuple[DType, DType], list[Stream]] = {}
    for stream in read:
        if stream.source is not stream.target and stream.size:
            by_cast.setdefault((stream.source, stream.target), []).append(stream)
    outputs = {}
    for (source, target), streams in by_cast.items():
        offsets = list(itertools.accumulate((stream.size for stream in streams[:-1]), initial=0))
        raw = b"".join([read[stream] for stream in streams])
        out, measured = worker.cast(raw, source, target, [at // target.unit for at in offsets])
        for stream, at, stats in zip(streams, offsets, measured, strict=True):
            stream.stats, outputs[stream] = stats, bytes(out[at : at + stream.size])
    return outputs
