"""Writes an output's files beneath one folder, and never outside it.

The job chose every name, so no name is trusted. Each folder is opened relative to its parent, and
a symbolic link is never followed.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuyard.model.outputs import Item

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def is_plain(path: bytes) -> bool:
    """Whether a path stays beneath the folder that it starts from."""
    return b"\0" not in path and not {b"", b".", b".."} & set(path.split(b"/"))


class Target:
    def __init__(self, top: str | bytes) -> None:
        self._top = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
        self._last = b"", os.dup(self._top)  # Consecutive files are usually in one folder.

    def close(self) -> None:
        os.close(self._last[1])
        os.close(self._top)

    def folder(self, path: bytes, mode: int = 0o777) -> int:
        """Opens a folder, creating it if need be. The descriptor lasts until the next call."""
        if path != self._last[0]:
            current = os.dup(self._top)
            for name in path.split(b"/") if path else ():
                try:
                    child = _open_folder(name, current, mode)
                finally:
                    os.close(current)
                current = child
            os.close(self._last[1])
            self._last = path, current
        return self._last[1]

    def _locate(self, path: bytes) -> tuple[int, bytes]:
        above, _, name = path.rpartition(b"/")
        return self.folder(above), name

    def has(self, path: bytes, item: Item) -> bool:
        """Like rsync, this takes a file with the same size and time to be the same file."""
        folder, name = self._locate(path)
        try:
            found = os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            return False
        same = found.st_size == item.size and found.st_mtime_ns // 1000 == item.mtime_ns // 1000
        return same and stat.S_ISREG(found.st_mode)

    def link(self, path: bytes, target: bytes) -> None:
        folder, name = self._locate(path)
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        os.symlink(target, name, dir_fd=folder)

    def pieces_written(self, path: bytes, item: Item) -> int:
        """Counts the leading pieces that an interrupted download has left, and that are intact."""
        folder, name = self._locate(path)
        count, flags = 0, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(_partial(name), flags, dir_fd=folder), "rb") as file:
            for piece in item.pieces:
                if hashlib.sha256(file.read(piece.length)).digest() != piece.block:
                    break
                count += 1
        return count

    @contextmanager
    def writing(self, path: bytes, item: Item, resume: bool) -> Iterator[int]:
        """Yields a descriptor to write to. The file gets its name only once it is complete."""
        folder, name = self._locate(path)
        partial, mode = _partial(name), item.mode & 0o777 | 0o600
        flags = os.O_WRONLY | os.O_NOFOLLOW | (0 if resume else os.O_CREAT | os.O_EXCL)
        try:
            file = os.open(partial, flags, mode, dir_fd=folder)
        except FileExistsError:
            os.unlink(partial, dir_fd=folder)
            file = os.open(partial, flags, mode, dir_fd=folder)
        try:
            yield file
            if resume:
                os.ftruncate(file, item.size)
            os.utime(file, ns=(item.mtime_ns, item.mtime_ns))
        finally:
            os.close(file)
        try:
            os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(partial, dir_fd=folder)
            raise


def _partial(name: bytes) -> str:
    return f".gpuyard-{hashlib.sha256(name).hexdigest()[:16]}.part"


def _open_folder(name: bytes, parent: int, mode: int) -> int:
    try:
        return os.open(name, _FOLDER, dir_fd=parent)
    except OSError as error:
        if error.errno != errno.ENOENT:
            if not stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                raise
            os.unlink(name, dir_fd=parent)
    os.mkdir(name, mode & 0o777 | 0o700, dir_fd=parent)
    return os.open(name, _FOLDER, dir_fd=parent)
