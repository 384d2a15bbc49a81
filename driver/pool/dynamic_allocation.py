"""Decides how many executors an elastic application wants, by `spark.dynamicAllocation.*`."""

from gpuyard.model import keys
from gpuyard.model.settings import Settings

from ..submission import spark_spec
from .task_scheduler import TaskScheduler


class DynamicAllocation:
    """Adds executors in doubling steps while tasks wait, and releases those that stay idle."""

    def __init__(self, settings: Settings) -> None:
        self._min, self._max = settings[keys.MIN_EXECUTORS], settings[keys.MAX_EXECUTORS]
        self._first_wait_s = settings[keys.BACKLOG_TIMEOUT]
        self._later_wait_s = settings[keys.SUSTAINED_TIMEOUT] or self._first_wait_s
        self._idle_s = settings[keys.IDLE_TIMEOUT]
        self._slots = spark_spec.slots_per_executor(settings, settings[keys.EXECUTOR_CORES])
        self._step = 1
        self._grow_at: float | None = None
        self._seen_work = False
        stated = (settings[keys.INITIAL_EXECUTORS], settings[keys.EXECUTOR_INSTANCES] or 0)
        self.target = min(self._max, max(self._min, *stated))

    def decide(self, scheduler: TaskScheduler, now: float) -> list[str]:
        """Updates `target`, and returns the executors to release."""
        waiting, executors = len(scheduler.pending), scheduler.executors
        self._seen_work |= bool(waiting or scheduler.running)
        sizes = [len(each.slots) + len(each.unstarted) for each in executors.values()]
        slots = min(sizes, default=self._slots or max(1, waiting))
        shortfall = max(0, waiting + scheduler.running - sum(sizes))
        needed = min(self._max, max(self._min, len(sizes) - (-shortfall // slots)))

        if self.target >= needed:
            self._step, self._grow_at = 1, None
            if self._seen_work:  # Withdraw the requests that have not been granted yet.
                self.target = needed
        elif not shortfall:
            self.target = needed
        else:
            if self._grow_at is None:  # The first executor is requested without delay.
                self._grow_at = now + self._first_wait_s if self.target else now
            if now >= self._grow_at:
                self.target = min(needed, self.target + self._step)
                self._step, self._grow_at = 2 * self._step, now + self._later_wait_s

        release: list[str] = []
        spare = len(sizes) - self._min
        for container, executor in executors.items():
            if executor.running or waiting:
                executor.idle_since = None
            elif executor.idle_since is None:
                executor.idle_since = now
            elif now - executor.idle_since >= self._idle_s and len(release) < spare:
                release.append(container)
        self.target = max(self._min, self.target - len(release))
        return release
