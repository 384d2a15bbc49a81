"""Runs blocking work in threads, so that a hung disk delays neither heartbeats nor kills.

A *lane* is a named queue of work that runs in order. A lane that hangs delays no other lane.
"""

import errno
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from .loop import Loop, Timer

T = TypeVar("T")
Result = Callable[[], T]
"""A function that returns what the work returned, or raises what the work raised."""
Callback = Callable[[Result[T]], object]

SPARE_THREADS = 4


def _raise(error: BaseException) -> Any:
    raise error


def outcome_of(work: Callable[[], T]) -> Result[T]:
    try:
        value = work()
    except Exception as error:
        return partial(_raise, error)
    return lambda: value


class _Work(Generic[T]):
    def __init__(self, run: Callable[[], T], then: Callback[T] | None) -> None:
        self.run, self._then = run, then
        self.timer: Timer | None = None

    def deliver(self, result: Result[T]) -> None:
        then, self._then = self._then, None
        if self.timer:
            self.timer.cancel()
        if then:
            then(result)


class Background:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._lanes: dict[str, deque[_Work[Any]]] = {}
        self._ready: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._idle = 0

    def waiting(self, lane: str) -> int:
        return len(self._lanes.get(lane, ()))

    def run(
        self,
        lane: str,
        run: Callable[[], T],
        then: Callback[T] | None = None,
        within_s: float | None = None,
    ) -> None:
        """Queues `run`. The loop calls `then` once, with a `TimeoutError` after `within_s`."""
        work = _Work(run, then)
        if within_s is not None:
            late = TimeoutError(errno.ETIMEDOUT, f"there was no answer in {within_s:g} s")
            work.timer = self._loop.later(within_s, lambda: work.deliver(partial(_raise, late)))
        self._lanes.setdefault(lane, deque()).append(work)
        if self.waiting(lane) == 1:
            self._begin(lane)

    def _begin(self, lane: str) -> None:
        run = self._lanes[lane][0].run
        self.execute(lambda: self._loop.soon(partial(self._finished, lane, outcome_of(run))))

    def _finished(self, lane: str, result: Result[Any]) -> None:
        self._idle += 1
        work = self._lanes[lane].popleft()
        if self._lanes[lane]:
            self._begin(lane)
        else:
            del self._lanes[lane]
        if self._idle > SPARE_THREADS:
            self._idle -= 1
            self._ready.put(None)
        work.deliver(result)

    def execute(self, step: Callable[[], object]) -> None:
        if self._idle <= 0:
            with suppress(RuntimeError):  # If no thread can start, the step waits for a busy one.
                threading.Thread(target=self._serve, daemon=True).start()
                self._idle += 1
        self._idle -= 1
        self._ready.put(step)

    def _serve(self) -> None:
        for step in iter(self._ready.get, None):
            step()
