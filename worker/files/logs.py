"""Writes a container's output to disk as raw bytes, up to a limit, and reads it by offset.

A stream is cut into segments, each named for the offset at which it starts. Past the limit, the
second oldest segment is deleted, since a long run's start and its latest lines matter most.
"""

import errno
import os
import stat
from contextlib import suppress

STREAMS = ("stdout", "stderr")
SEGMENTS = 8
EXIT_FILE = "exit.json"
"""The keeper writes the outcome of a container to this file, beside its logs."""
OUTPUT_STATE_FILE = "output.state"
"""This file is beside the logs once the master has any of the container's output folder."""


def _segment(folder: str, stream: str, start: int) -> str:
    return f"{folder}/{stream}.{start}" if start else f"{folder}/{stream}"


def open_plain(path: str | os.PathLike[str], flags: int) -> int:
    """Opens a regular file, and refuses a FIFO or a link that a job may have put in its place."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY, 0o600)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return descriptor


def read_small(path: str | os.PathLike[str], owner: int | None = None) -> bytes:
    with open(path, "rb", opener=open_plain) as file:
        return file.read(1 << 20) if owner in (None, os.fstat(file.fileno()).st_uid) else b""


def create(folder: str, stream: str, start: int = 0) -> int:
    return open_plain(_segment(folder, stream, start), os.O_WRONLY | os.O_CREAT | os.O_APPEND)


class LogWriter:
    def __init__(self, folder: str, stream: str, limit_bytes: int) -> None:
        self._folder, self._stream = folder, stream
        self._starts, self._offset, self._segment_bytes = [0], 0, limit_bytes // SEGMENTS
        self._file: int | None = None
        with suppress(OSError):
            disk = os.statvfs(folder)
            share = max(disk.f_bavail * disk.f_frsize // 4, 1 << 20)  # No job may fill the disk.
            self._segment_bytes = min(limit_bytes, share) // SEGMENTS
            self._file = create(folder, stream)

    def write(self, data: bytes) -> None:
        """Writes without ever failing. On a full disk the job goes on, and readers see a gap."""
        try:
            if self._file is None or self._offset - self._starts[-1] >= self._segment_bytes:
                self._roll()
            assert self._file is not None
            if os.write(self._file, data) < len(data):
                self.close()
        except OSError:
            self.close()
        self._offset += len(data)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # This is when NFS reports a full quota.
                os.close(file)

    def _roll(self) -> None:
        self.close()
        if len(self._starts) >= SEGMENTS:
            with suppress(FileNotFoundError):
                os.unlink(_segment(self._folder, self._stream, self._starts.pop(1)))
        self._file = create(self._folder, self._stream, self._offset)
        self._starts.append(self._offset)


def _starts(folder: str, stream: str) -> list[int]:
    suffixes = (name.removeprefix(f"{stream}.") for name in os.listdir(folder))
    return sorted([0, *(int(suffix) for suffix in suffixes if suffix.isdecimal())])


def segments(folder: str) -> list[str]:
    return [_segment(folder, name, start) for name in STREAMS for start in _starts(folder, name)]


def exists(folder: str) -> bool:
    return os.path.lexists(_segment(folder, STREAMS[0], 0))


def read_tail(folder: str, stream: str, offset: int, max_bytes: int) -> tuple[bytes, int, bool]:
    """Like `read`, but a reader that is far behind skips to a line near the end."""
    start = offset
    with suppress(OSError):
        last = _starts(folder, stream)[-1]
        start = max(offset, last + os.path.getsize(_segment(folder, stream, last)) - max_bytes)
    data, after, caught_up = read(folder, stream, start, max_bytes)
    if start > offset:
        data = data[data.find(b"\n") + 1 :]
        marker = f"[gpuyard: {after - len(data) - offset} bytes skipped; `gpuyard logs` has them]\n"
        data = b"\n" * bool(offset) + marker.encode() + data
    return data, after, caught_up


def read(folder: str, stream: str, offset: int, max_bytes: int) -> tuple[bytes, int, bool]:
    """Returns the bytes at `offset`, the next offset, and whether the reader has caught up."""
    try:
        starts = _starts(folder, stream)
        start = max(each for each in starts if each <= offset)
        with open(_segment(folder, stream, start), "rb", opener=open_plain) as file:
            file.seek(offset - start)
            data = file.read(max_bytes)
    except FileNotFoundError:  # The log has not begun, or the next read will report a gap.
        return b"", offset, not os.path.exists(_segment(folder, stream, 0))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO):  # The log may hold more.
            raise
        return b"", offset, True
    later = [each for each in starts if each > offset]
    if data or not later:
        return data, offset + len(data), not later and len(data) < max_bytes
    marker = f"\n[gpuyard: {later[0] - offset} bytes dropped here: log limit or full disk]\n"
    return marker.encode(), later[0], False
