"""Follows containers that have no keeper connection, by finding their processes by tag.

This happens if the keeper was killed, or if its socket was deleted. It also applies to a
client-mode driver, which never has a keeper.
"""

import signal
import time
from collections.abc import Callable

from gpuyard.driver.host import processes
from gpuyard.wire.loop import Loop

from . import keeper_pool

FAST_POLL_S, SLOW_POLL_S = 0.05, 1.0
SAVE_TIMEOUT_S = 5.0  # A keeper has this long to save the outcome after the last process ends.


class Orphan:
    """Waits until no process with this tag is left.

    The processes keep running for as long as a keeper holds them. Without a keeper they are killed,
    since nothing would enforce their lease or collect their exit code.
    """

    def __init__(
        self, loop: Loop, tag: int, on_gone: Callable[[], None], on_stuck: Callable[[str], None]
    ) -> None:
        self._loop, self._tag = loop, tag
        self._on_gone, self._on_stuck = on_gone, on_stuck
        self.seen = self.stopped = False
        self._kill_at: float | None = None
        self._keepers: set[int] = set()
        self._seen_at, self._lingering = time.monotonic(), False
        self._next = loop.later(0, self._look)

    def stop(self, grace_s: float, *signals: signal.Signals) -> None:
        if not self.stopped:
            processes.signal_all(processes.tagged(self._tag) if signals else (), *signals)
        self.stopped, due = True, time.monotonic() + grace_s
        self._kill_at = due if self._kill_at is None else min(self._kill_at, due)

    def cancel(self) -> None:
        self._next.cancel()

    def _look(self) -> None:
        now = time.monotonic()
        if left := processes.tagged(self._tag):
            self.seen, self._seen_at = True, now
            if self._kill_at is None:
                self._keepers = keeper_pool.holding(left)
                self._kill_at = None if self._keepers else now
        elif now > self._seen_at + SAVE_TIMEOUT_S or not keeper_pool.any_alive(self._keepers):
            self._on_gone()
            return
        if left and self._kill_at is not None and now >= self._kill_at:
            processes.signal_all(left, signal.SIGKILL)
            if now > self._kill_at + processes.UNKILLABLE_AFTER_S and not self._lingering:
                self._lingering = True
                self._on_stuck(processes.survivors(left))
        poll_slowly = left and (self._kill_at is None or self._lingering)
        self._next = self._loop.later(SLOW_POLL_S if poll_slowly else FAST_POLL_S, self._look)
