"""Measures a process tree against its memory limit, without a cgroup.

A page that several processes share counts once, so a data loader's forks do not multiply its size.
Pages that are backed by files do not count, since the kernel can drop them.
"""

import os
import time
from contextlib import suppress

from gpuyard.driver.host import processes

from .protocol import now

EVERY_S = 0.25
CPU_SHARE = 0.01
_PAGE = os.sysconf("SC_PAGE_SIZE")


def _resident(pid: int) -> int:
    with suppress(OSError, IndexError), open(f"/proc/{pid}/statm", "rb") as file:
        return int(file.read().split()[1]) * _PAGE
    return 0


def _proportional(pid: int) -> int:
    with suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        sizes = {row[0]: int(row[1]) << 10 for row in map(bytes.split, file) if row[-1] == b"kB"}
        return sizes.get(b"Pss:", 0) - sizes.get(b"Pss_File:", 0) + sizes.get(b"SwapPss:", 0)
    return _resident(pid)  # A process that cannot be traced shows only its resident size.


def in_use(pids: set[int], above: int) -> int:
    """Returns the bytes in use. The slow, exact count is made only if they may exceed `above`."""
    resident = sum(map(_resident, pids))
    return sum(map(_proportional, pids)) if resident > above else resident


class MemoryLimit:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.due = limit_bytes, now() + EVERY_S
        self._was_over = False

    def exceeded(self) -> int | None:
        """Returns the usage after two readings over the limit, as a fork can inflate one."""
        began, pids = time.thread_time(), processes.descendants()
        used = in_use(pids, above=self.limit_bytes)
        twice = self._was_over and used > self.limit_bytes
        self._was_over = used > self.limit_bytes
        rest_s = min(10, max(EVERY_S, (time.thread_time() - began) / CPU_SHARE))
        self.due = now() + (0.05 if self._was_over else rest_s)
        return used if twice else None
