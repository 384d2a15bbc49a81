"""Deadlines on the core's own clock. None is stored: a restart sets each one afresh."""

import heapq
from enum import IntEnum


class TimerKind(IntEnum):
    WORKER_SILENT = 1  # by worker name
    WORKER_FORGOTTEN = 2  # by worker name
    CONTAINER_LOST = 3  # by container id
    DRIVER_GONE = 4  # by application id
    BACKOFF_OVER = 5  # by "application/group"
    CONTAINER_TIME_UP = 6  # by container id
    APP_TIME_UP = 7  # by application id, where its driver is no container
    DRAIN_DUE = 8  # by worker name
    GRANT_UNUSED = 9  # by container id
    NOT_READY = 10  # by container id
    SERVICE_DUE = 11  # by application id


Key = tuple[TimerKind, str]


class Timers:
    """Putting a deadline off, as every heartbeat does, is one dictionary write."""

    def __init__(self) -> None:
        self._due: dict[Key, float] = {}
        self._heap: list[tuple[float, Key]] = []

    def set(self, kind: TimerKind, subject: object, at: float) -> None:
        key = kind, str(subject)
        if key not in self._due or at < self._due[key]:
            heapq.heappush(self._heap, (at, key))
        self._due[key] = at

    def get(self, kind: TimerKind, subject: object) -> float | None:
        return self._due.get((kind, str(subject)))

    def cancel(self, kind: TimerKind, subject: object) -> None:
        self._due.pop((kind, str(subject)), None)
        if len(self._heap) > 2 * len(self._due) + 1000:  # short jobs with long time limits
            self._heap = sorted((at, key) for key, at in self._due.items())

    def pop(self, now: float) -> Key | None:
        while self._heap and self._heap[0][0] <= now:
            _, key = heapq.heappop(self._heap)
            if (at := self._due.get(key)) is None:
                continue
            if at <= now:
                del self._due[key]
                return key
            heapq.heappush(self._heap, (at, key))
        return None
