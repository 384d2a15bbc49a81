"""Makes stdin, stdout and stderr safe to use, whatever state the caller left them in."""

import io
import os
import select
import sys
from typing import Any

NAMES = ("stdin", "stdout", "stderr")


class _Blocking(io.RawIOBase):
    """Gives blocking reads and writes on a descriptor that is non-blocking.

    Clearing O_NONBLOCK would be simpler, but that flag is shared with the process that set it.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = io.FileIO(descriptor, "w" if descriptor else "r", closefd=False)
        self.name = descriptor

    def fileno(self) -> int:
        return self._file.fileno()

    def isatty(self) -> bool:
        return self._file.isatty()

    def readable(self) -> bool:
        return self._file.readable()

    def writable(self) -> bool:
        return self._file.writable()

    def readinto(self, buffer: Any, /) -> int:
        while (count := self._file.readinto(buffer)) is None:
            select.select([self], [], [])
        return count

    def write(self, data: Any, /) -> int:
        while (count := self._file.write(data)) is None:
            select.select([], [self], [])
        return count


def prepare() -> None:
    """Replaces each stream that is closed, or open only in the wrong direction, by /dev/null.

    Call this before opening anything, or a socket could take a closed stream's descriptor.
    """
    for descriptor, name in enumerate(NAMES):
        if not _is_usable(descriptor):
            _replace_with_null(descriptor)
        if getattr(sys, name) is None or not _is_blocking(descriptor):
            raw = _Blocking(descriptor)
            buffered = io.BufferedWriter(raw) if descriptor else io.BufferedReader(raw)
            stream = io.TextIOWrapper(buffered, line_buffering=True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)
        # A name that is not UTF-8 is then shown escaped, in every locale.
        getattr(sys, name).reconfigure(errors="backslashreplace")


def finish() -> None:
    """Discards output that cannot be written. Python would otherwise exit with code 120."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            _replace_with_null(descriptor)


def _is_usable(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            return bool(os.fstat(descriptor))
        import fcntl

        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError:
        return False
    return access in (os.O_RDWR, os.O_WRONLY if descriptor else os.O_RDONLY)


def _is_blocking(descriptor: int) -> bool:
    return sys.platform == "win32" or os.get_blocking(descriptor)


def _replace_with_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
