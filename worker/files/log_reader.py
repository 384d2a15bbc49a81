"""Reads both streams of a log in the order in which they were written; see logs.py for the index.

A log with no index, as keepers of release 0.1.0 write, is read as all of stdout and then stderr.
"""

import errno
import os
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Literal, NamedTuple

import msgspec

from gpuyard.wire.messages.control import LogEnd
from gpuyard.wire.messages.limits import CHUNK_BYTES
from gpuyard.wire.messages.relayed import LAST_TIME, LogData, Piece, ReadLog

from . import logs
from .logs import MARK, STREAMS

MAX_MARKS_PER_READ = 4096
BLOCK_BYTES = 64 << 10
SEARCH_S = 1.5
"""The search for the last lines takes at most this long. The reader then finds them by itself."""
_NUMBERS: tuple[Literal[0, 1], ...] = 0, 1


class _Span(NamedTuple):
    """The output between one mark and the next."""

    at: float | None
    starts: Sequence[int]
    ends: Sequence[int]


class _Index:
    """The spans of a log as it was at one moment. Span 0 is whatever precedes the first mark."""

    def __init__(self, folder: str) -> None:
        # The sizes are taken first, so the index has the mark of every byte that they count.
        self.sizes = [_size(folder, stream) for stream in STREAMS]
        self._file, self._marks = -1, 0
        try:
            self._file = logs.open_plain(f"{folder}/{logs.INDEX_FILE}", os.O_RDONLY)
            self._marks = os.fstat(self._file).st_size // MARK.size
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)

    def __len__(self) -> int:
        return self._marks + 1

    def __getitem__(self, number: int) -> _Span:
        at, *starts = self._mark(number - 1) if number else (0, 0, 0)
        ends = self._mark(number)[1:] if number < self._marks else self.sizes
        return _Span(at if 0 < at <= LAST_TIME else None, starts, ends)

    def _mark(self, number: int) -> tuple[float, int, int]:
        return MARK.unpack(os.pread(self._file, MARK.size, number * MARK.size).ljust(MARK.size))


def _size(folder: str, stream: str) -> int:
    start = 0
    try:
        start, path = logs.segments_of(folder, stream)[-1]
        return start + os.lstat(path).st_size
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO):  # The log may hold more.
            raise
        return start


class _Stream:
    """One chunk of one stream, which is handed out span by span."""

    def __init__(self, folder: str, stream: str, offset: int) -> None:
        self.offset, self._start = offset, offset
        self._data, self._after, self._is_all = logs.read(folder, stream, offset, CHUNK_BYTES)
        self._is_gap = self._after - offset != len(self._data)  # The data says what was dropped.
        self.taken: list[bytes] = []

    def lacks(self, end: int) -> bool:
        """Whether there are bytes before `end` to hand out. A full disk may have lost some."""
        return self.offset < (min(end, self._after) if self._is_all else end)

    def take(self, end: int) -> int:
        """Takes the bytes up to `end`, or as many as the chunk has, and returns their number."""
        if self.offset >= min(end, self._after):
            return 0
        if self._is_gap:
            data, self.offset = self._data, self._after
        else:
            data = self._data[self.offset - self._start : end - self._start]
            self.offset += len(data)
        self.taken.append(data)
        return len(data)


def read(folder: str, request: ReadLog) -> LogData:
    """Reads the next part of a log. The caller says whether the log has ended."""
    with closing(_Index(folder)) as index:
        offsets, tailed, notes = list(request.offsets), False, [b"", b""]
        if request.tail_lines is not None:
            with suppress(TimeoutError):
                offsets, tailed = _last_lines(folder, index, offsets, request.tail_lines), True
        if request.tail:
            for n in _NUMBERS:
                earliest = index.sizes[n] - min(request.tail, CHUNK_BYTES)
                offsets[n], notes[n] = _skip_ahead(folder, STREAMS[n], offsets[n], earliest)
        out, err = streams = [_Stream(folder, STREAMS[n], offsets[n]) for n in _NUMBERS]
        pieces: list[Piece] = [(n, len(notes[n]), None) for n in _NUMBERS if notes[n]]
        caught_up = _take_in_order(index, streams, pieces)
    data = notes[0] + b"".join(out.taken), notes[1] + b"".join(err.taken)
    after = out.offset, err.offset
    return LogData(data, after, caught_up, ended=False, pieces=tuple(pieces), tailed=tailed)


def _take_in_order(index: _Index, streams: list[_Stream], pieces: list[Piece]) -> bool:
    """Adds to `pieces` until a chunk runs out. Returns True if the end of the log was reached."""

    def is_unread(number: int) -> bool:
        return any(map(_Stream.lacks, streams, index[number].ends))

    first = bisect_left(range(len(index) - 1), True, key=is_unread)
    for number in range(first, min(first + MAX_MARKS_PER_READ, len(index))):
        span = index[number]
        for n in _NUMBERS:
            if size := streams[n].take(span.ends[n]):
                pieces.append((n, size, span.at))
            if streams[n].lacks(span.ends[n]):
                return False
    return first + MAX_MARKS_PER_READ >= len(index)


def _skip_ahead(folder: str, stream: str, offset: int, earliest: int) -> tuple[int, bytes]:
    """Moves a reader that is far behind to a line near the end. Returns its offset and a note."""
    if offset >= earliest:
        return offset, b""
    data, after, _ = logs.read(folder, stream, earliest, BLOCK_BYTES)
    start = earliest + data.find(b"\n") + 1 if after - earliest == len(data) else after
    note = f"[gpuyard: {start - offset} bytes skipped; `gpuyard logs` has them]\n"
    return start, b"\n" * bool(offset) + note.encode()


def _last_lines(folder: str, index: _Index, offsets: list[int], count: int) -> list[int]:
    """Returns the offsets at which the last `count` lines of both streams together begin.

    A line counts from the moment at which its last byte was written.
    """
    deadline, starts = time.monotonic() + SEARCH_S, list(index.sizes)
    finders = [_line_starts(folder, STREAMS[n], starts[n], deadline) for n in _NUMBERS]
    for number in reversed(range(len(index))):
        span = index[number]
        for n in reversed(_NUMBERS):
            earliest = max(span.starts[n], offsets[n])
            while count and starts[n] > earliest:
                starts[n], count = next(finders[n], 0), count - 1
        if not count:
            break
    return list(map(max, starts, offsets))


def _line_starts(folder: str, stream: str, size: int, deadline: float) -> Iterator[int]:
    """Yields the offset of each line but the first, from the last line backwards."""
    end = size - 1  # A newline at the very end starts no line.
    for start, path in reversed(logs.segments_of(folder, stream)):
        with suppress(FileNotFoundError), open(path, "rb", opener=logs.open_plain) as file:
            end = min(end, start + os.fstat(file.fileno()).st_size)
            while end > start:
                if time.monotonic() > deadline:
                    raise TimeoutError
                begin = max(start, end - BLOCK_BYTES)
                block = os.pread(file.fileno(), end - begin, begin - start)
                found = len(block)
                while (found := block.rfind(b"\n", 0, found)) >= 0:
                    yield begin + found + 1
                end = begin


def read_end(folder: str) -> LogEnd:
    """Reads the end of a finished log, as its keeper would have sent it."""
    out, err = (max(0, _size(folder, stream) - logs.END_BYTES) for stream in STREAMS)
    end, offsets = logs.EndBuffer(), (out, err)
    for _ in range(4 * logs.SEGMENTS):  # A read stops at the end of a segment.
        data = read(folder, ReadLog("0-0", offsets))
        for stream, piece, at in data.in_order():
            end.add(stream, piece, at)
        offsets = data.offsets
        if data.caught_up:
            break
    end.offsets = list(map(max, offsets, end.offsets))
    return msgspec.convert(end.snapshot(final=True), LogEnd)
