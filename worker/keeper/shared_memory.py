"""Removes what a killed container leaves in /dev/shm, where it would hold RAM until a reboot.

A file counts as the container's if it appeared after the container started, and one of its
processes was seen to have it open or mapped for writing. It stays if another process still uses it.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from gpuyard.driver.host import processes

FOLDER = "/dev/shm"
EVERY_S = 5.0


def _listing() -> dict[int, str]:
    with suppress(OSError), os.scandir(FOLDER) as entries:
        return {entry.inode(): entry.name for entry in entries}
    return {}


def _in_use(pids: Iterable[int], to_write: bool) -> set[int]:
    """Returns the inodes in /dev/shm that the processes use. This can hang if a process hangs."""
    found = set()
    for pid in pids:
        for link, target in processes.open_files(pid):
            with suppress(OSError):
                in_shm = target.startswith(f"{FOLDER}/")
                if in_shm and (not to_write or os.lstat(link).st_mode & stat.S_IWUSR):
                    found.add(os.stat(link).st_ino)
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
            for row in (line.split() for line in file if b" /dev/shm/" in line):
                if not to_write or (b"w" in row[1] and b"s" in row[1]):
                    found.add(int(row[4]))
    return found


class SharedMemory:
    def __init__(self, uid: int) -> None:
        self._uid, self._older = uid, set(_listing())
        self.own: set[int] = set()

    def has_new_files(self) -> bool:
        return bool(_listing().keys() - self._older - self.own)

    def attribute(self) -> None:
        if new := _listing().keys() - self._older - self.own:
            self.own = self.own | (new & _in_use(processes.descendants(), to_write=True))

    def remove(self) -> None:
        left = {inode: name for inode, name in _listing().items() if inode in self.own}
        for inode in left.keys() - _in_use(processes.parents() if left else (), to_write=False):
            with suppress(OSError):
                if os.lstat(path := f"{FOLDER}/{left[inode]}").st_uid == self._uid:
                    os.unlink(path)
