"""Containers that the daemon has no connection to, whose processes are found by their tag.

Their keeper was killed, or it lives on behind a socket that has been deleted, or they are a
client-mode driver, which never had a keeper.
"""

import signal
import time
from collections.abc import Callable

from gpuyard.driver.host import processes
from gpuyard.wire.loop import Loop

from . import keeper_pool

KILLING_EVERY_S, WATCHING_EVERY_S = 0.05, 1.0
KEEPER_SAVES_WITHIN_S = 5.0


class Orphan:
    """Waits until no process with this tag is left.

    The processes run on for as long as a keeper holds them. Without one they are killed, since
    nothing would enforce their lease or hear their exit code.
    """

    def __init__(
        self,
        loop: Loop,
        tag: int,
        on_gone: Callable[[], object],
        on_unkillable: Callable[[str], object],
    ) -> None:
        self._loop, self._tag = loop, tag
        self._on_gone, self._on_unkillable = on_gone, on_unkillable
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
        elif now > self._seen_at + KEEPER_SAVES_WITHIN_S or not keeper_pool.any_alive(
            self._keepers
        ):
            self._on_gone()
            return
        if left and self._kill_at is not None and now >= self._kill_at:
            processes.signal_all(left, signal.SIGKILL)
            if now > self._kill_at + processes.UNKILLABLE_AFTER_S and not self._lingering:
                self._lingering = True
                self._on_unkillable(processes.survivors(left))
        calm = left and (self._kill_at is None or self._lingering)
        self._next = self._loop.later(WATCHING_EVERY_S if calm else KILLING_EVERY_S, self._look)
