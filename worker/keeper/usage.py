"""Measures how much CPU time and memory a container uses, for its record."""

import os
import resource
import time
from contextlib import suppress
from typing import Any

from gpuyard.driver.host import processes

from . import memory
from .protocol import now

FIRST_SAMPLE_S, LONGEST_SAMPLE_S, LONGEST_REPORT_S = 0.5, 5.0, 300.0
_TICKS = os.sysconf("SC_CLK_TCK")


class Usage:
    """Samples and reports come often at first, and less often as the container gets older."""

    def __init__(self) -> None:
        self._began = now()
        self.due = self._report_at = self._began + FIRST_SAMPLE_S
        self._reaped_s = self._sampled_s = 0.0
        self._peak_bytes = 0
        self.report: dict[str, Any] | None = None

    def reaped(self, used: resource.struct_rusage) -> None:
        """Counts a process that has ended, with all of the children that it waited for."""
        self._reaped_s += used.ru_utime + used.ru_stime
        self._peak_bytes = max(self._peak_bytes, used.ru_maxrss << 10)

    def sample(self) -> None:
        """Runs in a thread, as reading a hung process's maps can hang."""
        began, pids = time.thread_time(), processes.descendants()
        self._sampled_s = self._reaped_s + sum(map(_cpu_s, pids))
        self._peak_bytes = max(self._peak_bytes, memory.in_use(pids, above=self._peak_bytes))
        age_s, cost_s = now() - self._began, time.thread_time() - began
        self.due = now() + max(min(age_s, LONGEST_SAMPLE_S), cost_s / memory.CPU_SHARE)
        if now() >= self._report_at:
            self._report_at = now() + min(age_s, LONGEST_REPORT_S)
            self.report = self.totals() | {"age_s": age_s}

    def totals(self) -> dict[str, Any]:
        cpu_s = max(self._reaped_s, self._sampled_s)
        return {"cpu_s": cpu_s, "memory_peak_mib": self._peak_bytes >> 20}


def _cpu_s(pid: int) -> float:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return sum(map(int, file.read().rpartition(b")")[2].split()[11:15])) / _TICKS
    return 0
