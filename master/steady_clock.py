"""Keeps the clock that measures every deadline. The clock cannot be set, and survives a restart.

The clock's reading is saved with each commit. A master that restarts on the same boot of the same
machine adds the time that it was down, taken from the kernel's uptime. Any other master continues
from the saved reading, so a job may get more time than its limit, but never less.
"""

import time
from contextlib import suppress

from gpuyard.wire.address import boot_id

from .core.records import ClockReading

MAX_STEP_S = 2.0
"""The clock advances at most this much in a step, so a stalled master times out no worker."""


def _uptime_s() -> float:
    with suppress(OSError), open("/proc/uptime") as file:
        return float(file.read().split()[0])
    return 0.0


class SteadyClock:
    def __init__(self, saved: ClockReading | None) -> None:
        self._boot_id, self._uptime_s, self._stepped_at = boot_id(), _uptime_s(), time.monotonic()
        self.now, self.wall = saved.now if saved else 0.0, time.time()
        self._believed_wall = saved.believed_wall if saved else self.wall
        if saved and saved.boot_id == self._boot_id:
            self._advance(max(0, self._uptime_s - saved.uptime_s))

    def step(self) -> None:
        before, self._stepped_at, self.wall = self._stepped_at, time.monotonic(), time.time()
        self._uptime_s += self._stepped_at - before
        self._advance(min(self._stepped_at - before, MAX_STEP_S))

    def _advance(self, seconds: float) -> None:
        self.now += seconds
        caught_up = min(self.wall, self._believed_wall + 2 * seconds)
        self._believed_wall = max(self._believed_wall, caught_up)

    @property
    def believed_wall(self) -> float:
        """The date used to expire history. It follows a jump of the wall clock only gradually."""
        return min(self.wall, self._believed_wall)

    def reading(self) -> ClockReading:
        return ClockReading(self.now, self._boot_id, self._uptime_s, self._believed_wall)
