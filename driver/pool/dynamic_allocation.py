"""How many executors an elastic application wants: `spark.dynamicAllocation.*`."""

from gpuyard.model import keys
from gpuyard.model.settings import Settings

from ..submission import spark_spec
from .task_scheduler import TaskScheduler


class DynamicAllocation:
    """Grows in doubling steps while tasks wait, and lets go of executors that stay idle."""

    def __init__(self, settings: Settings) -> None:
        self._least, self._most = settings[keys.MIN_EXECUTORS], settings[keys.MAX_EXECUTORS]
        self._first_wait_s = settings[keys.BACKLOG_TIMEOUT]
        self._later_wait_s = settings[keys.SUSTAINED_TIMEOUT] or self._first_wait_s
        self._idle_s = settings[keys.IDLE_TIMEOUT]
        self._slots = spark_spec.slots_per_executor(settings, settings[keys.EXECUTOR_CORES])
        self._step = 1
        self._grow_at: float | None = None
        self._seen_work = False
        stated = (settings[keys.INITIAL_EXECUTORS], settings[keys.EXECUTOR_INSTANCES] or 0)
        self.target = min(self._most, max(self._least, *stated))

    def decide(self, pool: TaskScheduler, now: float) -> list[str]:
        """Moves `target`, and returns the executors to release."""
        waiting, executors = len(pool.pending), pool.executors
        self._seen_work |= bool(waiting or pool.running)
        sizes = [len(each.slots) + len(each.vacancies) for each in executors.values()]
        slots = min(sizes, default=self._slots or max(1, waiting))
        shortfall = max(0, waiting + pool.running - sum(sizes))
        needed = min(self._most, max(self._least, len(sizes) - (-shortfall // slots)))

        if self.target >= needed:
            self._step, self._grow_at = 1, None
            if self._seen_work:  # withdraws what was asked for and has not come
                self.target = needed
        elif not shortfall:
            self.target = needed
        else:
            if self._grow_at is None:  # with no executor at all there is nothing to wait for
                self._grow_at = now + self._first_wait_s if self.target else now
            if now >= self._grow_at:
                self.target = min(needed, self.target + self._step)
                self._step, self._grow_at = 2 * self._step, now + self._later_wait_s

        release: list[str] = []
        for container, executor in executors.items():
            if executor.running or waiting:
                executor.idle_since = None
            elif executor.idle_since is None:
                executor.idle_since = now
            elif (
                now - executor.idle_since >= self._idle_s
                and len(sizes) - len(release) > self._least
            ):
                release.append(container)
        self.target = max(self._least, self.target - len(release))
        return release
