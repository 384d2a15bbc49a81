"""Decides which task runs in which slot, and what happens when a slot or an executor dies.

The scheduler has no socket or clock of its own. `IoThread` feeds it messages from one thread.
"""

import itertools
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.wire.codec import Message
from gpuyard.wire.messages import tasks

from .. import functions
from ..submission import spark_spec


class PoolBroken(GpuyardError, BrokenExecutor):
    """Raised when a Context can run no more tasks."""


class Send(Protocol):
    def __call__(self, route: bytes, message: Message, ref: int, /, *blobs: bytes) -> object: ...


BATCH_S = 0.005
BATCH_BYTES = 1 << 20


@dataclass(eq=False, slots=True)
class Pace:
    """The batch size of one `map`: the number of calls that have been taking about `BATCH_S`."""

    calls: int = 1


@dataclass(eq=False, slots=True)
class Task:
    id: int
    future: Future[Any]
    function: bytes
    arguments: bytes
    pace: "Pace | None" = None  # set if the task may be batched with others of its `map`
    attempts: int = 0
    failures: int = 0

    def begin(self) -> bool:
        return self.future.running() or self.future.set_running_or_notify_cancel()


@dataclass(eq=False)
class Executor:
    hello: tasks.ExecutorHello
    route: bytes
    unstarted: deque[dict[str, list[str]]]  # the devices of slots that have no process
    idle_since: float | None = None  # maintained by `DynamicAllocation`
    running: int = 0
    slots: dict[int, "Slot"] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"executor {self.hello.container} on worker {self.hello.worker}"


@dataclass(eq=False)
class Slot:
    ticket: int
    executor: Executor
    addresses: dict[str, list[str]]
    route: bytes | None = None
    ready: bool = False
    batch: list[Task] = field(default_factory=list)
    function: bytes | None = None  # the function that was last sent to this slot
    surroundings: tasks.Surroundings | None = None


class TaskScheduler:
    def __init__(
        self,
        settings: Settings,
        send: Send,
        initializer: bytes,
        surroundings: Callable[[], tasks.Surroundings],
    ) -> None:
        self.pending: deque[Task] = deque()  # other threads may append
        self.executors: dict[str, Executor] = {}
        self.running = 0
        self.broken: BaseException | None = None
        self._settings, self._send = settings, send
        self._initializer, self._surroundings = initializer, surroundings
        self._max_failures = settings[keys.TASK_MAX_FAILURES]
        self._tickets = itertools.count(1)
        self._slots: dict[int, Slot] = {}
        self._by_route: dict[bytes, Slot] = {}
        self._idle: list[Slot] = []
        self._starting = 0
        self._failed_starts = 0
        self._gone: set[str] = set()

    def receive(self, route: bytes, message: tasks.ToDriver, frames: list[memoryview]) -> None:
        match message:
            case tasks.Done() if slot := self._by_route.get(route):
                self._done(slot, message, frames[0])
            case tasks.ExecutorHello(container) if container not in self._gone:
                self._drop(container, "lost its connection")
                cores, held = message.millicores, message.addresses
                slots = spark_spec.slot_addresses(self._settings, cores, held)
                self.executors[container] = Executor(message, route, deque(slots))
                self._send(route, tasks.Accepted(), 0)
            case tasks.SlotHello(ticket) if slot := self._slots.get(ticket):
                slot.route, self._by_route[route] = route, slot
                self._send_to(slot, tasks.Setup(), self._initializer)
            case tasks.SlotEnded(ticket, how) if slot := self._slots.get(ticket):
                why = f"its process in {slot.executor} {how}"
                self._remove(slot, why)
                slot.executor.unstarted.append(slot.addresses)
                self._failed_starts += not slot.ready
                if self._failed_starts >= self._max_failures * max(1, len(self._slots)):
                    self.abort(PoolBroken(f"task slots keep dying as they start; last, {why}"))

    def lose(self, container: str, how: str, counts: bool = True) -> None:
        """Drops an executor for good. `counts` says whether its tasks are charged a failure."""
        self._gone.add(container)
        self._drop(container, how, counts)

    def dispatch(self) -> None:
        while self.pending and self.broken:
            task = self.pending.popleft()
            if task.begin():
                task.future.set_exception(self.broken)
        while self.pending and self._idle:
            if batch := self._next_batch():
                self._run(self._idle.pop(), batch)  # Reuse the latest, so others can stay idle.
        if len(self.pending) > self._starting:
            self._start_slots()

    def abort(self, error: BaseException) -> None:
        """Fails every task, including those that are added later."""
        self.broken = self.broken or error
        for slot in self._slots.values():
            for task in self._take_batch(slot):
                task.future.set_exception(self.broken)
        self.dispatch()

    def _start_slots(self) -> None:
        """Starts slots only for waiting tasks, since each costs memory and an initializer run."""
        open_executors = deque(each for each in self.executors.values() if each.unstarted)
        while open_executors and len(self.pending) > self._starting and not self.broken:
            executor = open_executors.popleft()
            slot = Slot(next(self._tickets), executor, executor.unstarted.popleft())
            self._slots[slot.ticket] = executor.slots[slot.ticket] = slot
            self._starting += 1
            self._send(executor.route, tasks.StartSlot(slot.ticket, slot.addresses), 0)
            if executor.unstarted:
                open_executors.append(executor)

    def _next_batch(self) -> list[Task]:
        """Takes at most half of one slot's share of the tasks. A task that crashed runs alone."""
        pending = self.pending
        batch = [first := pending.popleft()]
        if first.pace and not first.failures:
            most = min(first.pace.calls, len(pending) // (2 * len(self._slots)))
            bytes_left = BATCH_BYTES
            while len(batch) < most and pending[0].pace is first.pace and not pending[0].failures:
                if (bytes_left := bytes_left - len(pending[0].arguments)) < 0:
                    break
                batch.append(pending.popleft())
        return [task for task in batch if task.begin()]

    def _run(self, slot: Slot, batch: list[Task]) -> None:
        slot.batch, slot.executor.idle_since = batch, None
        slot.executor.running += 1
        self.running += 1
        frames = [functions.bundle([task.arguments for task in batch])]
        if slot.function != batch[0].function:
            frames.append(batch[0].function)
        slot.function = batch[0].function
        self._send_to(slot, tasks.Run([(task.id, task.attempts + 1) for task in batch]), *frames)

    def _send_to(self, slot: Slot, message: Message, *frames: bytes) -> None:
        assert slot.route
        if slot.surroundings is not (now := self._surroundings()):
            slot.surroundings = now
            self._send(slot.route, now, 0)
        self._send(slot.route, message, 0, *frames)

    def _take_batch(self, slot: Slot) -> list[Task]:
        batch, slot.batch = slot.batch, []
        if batch:
            slot.executor.running -= 1
            self.running -= 1
        return batch

    def _done(self, slot: Slot, done: tasks.Done, frame: memoryview) -> None:
        where, finished = f"in {slot.executor}", len(done.tracebacks)
        if not slot.ready and done.tracebacks[0] is not None:
            error = functions.unpack_error(done.tracebacks[0], frame, where)
            broken = PoolBroken(f"the initializer failed {where}: {error!r}")
            broken.__cause__ = error
            self.abort(broken)
            return
        if not slot.ready:
            slot.ready, self._starting, self._failed_starts = True, self._starting - 1, 0
        batch = self._take_batch(slot)
        self.pending.extendleft(reversed(batch[finished:]))
        if batch and (pace := batch[0].pace):
            fitting = int(finished * BATCH_S / (done.seconds + 1e-9))
            pace.calls = max(1, min(2 * pace.calls, 1024, fitting))
        self._idle.append(slot)
        self.dispatch()  # first, so that the slot works while the results are unpickled
        results = functions.unbundle(frame, finished)
        for task, text, data in zip(batch, done.tracebacks, results, strict=False):
            try:
                result = pickle.loads(data) if text is None else None
            except Exception as unreadable:
                task.future.set_exception(unreadable)
                continue
            if text is None:
                task.future.set_result(result)
            else:
                task.future.set_exception(functions.unpack_error(text, data, where))

    def _drop(self, container: str, how: str, counts: bool = True) -> None:
        if executor := self.executors.pop(container, None):
            for slot in list(executor.slots.values()):
                self._remove(slot, f"{executor} {how}", counts)

    def _remove(self, slot: Slot, why: str, counts: bool = True) -> None:
        del self._slots[slot.ticket], slot.executor.slots[slot.ticket]
        self._by_route.pop(slot.route or b"", None)
        self._starting -= not slot.ready
        if slot in self._idle:
            self._idle.remove(slot)
        batch = self._take_batch(slot)
        for task in reversed(batch):
            task.attempts, task.failures = task.attempts + 1, task.failures + counts
            if task.failures < self._max_failures:
                self.pending.appendleft(task)
            else:
                limit = f"{keys.TASK_MAX_FAILURES.name}={self._max_failures}"
                error = GpuyardError(f"gave up on task {task.id} ({limit}): {why}")
                task.future.set_exception(error)
