"""The container that a keeper holds, from its first process to the death of its last."""

import math
import os
import select
import signal
from collections.abc import Callable
from typing import Any

from gpuyard.driver.host import processes
from gpuyard.driver.host.threads import in_thread

from . import channels, device_locks, quick_start, shared_memory, spawn
from .memory import MemoryLimit
from .protocol import FORMAT, SHORTAGES, LaunchOrder, now
from .recorder import Recorder
from .spawn import CannotStart

RECORD_WITHIN_S = 3.0
"""An end is reported after this long even if the disk has not taken the last of the output."""


class KeptContainer:
    def __init__(self, order: LaunchOrder, wake: Callable[[], None]) -> None:
        self.order, self._wake = order, wake
        self.lease_until: float | None = order["lease_until"]
        self.outcome: dict[str, Any] | None = None
        self.started = self.lingering = False
        self.channels = channels.Channels(order)
        self._pid: int | None = None
        self._complaints: int | None = None  # open until the child has run the program, or failed
        self._memory = MemoryLimit(order["memory_limit"]) if order["memory_limit"] else None
        self._memory_used: int | None = None  # set once it is over the limit
        self._shared_memory = shared_memory.SharedMemory((order["account"] or [os.geteuid()])[0])
        self._attribute_at = now() + shared_memory.EVERY_S
        self._inspect_at = self._memory.due if self._memory else self._attribute_at
        self._cause: str | None = None
        self._shortage: str | None = None  # what the worker lacked, if that kept it from starting
        self._marks = [device_locks.mark_used(uuid, order["instance"]) for uuid in order["uuids"]]
        self._exit_code: int | None = None
        self._state = "EXITED"
        self._reason: str | None = None
        self._kill_at: float | None = None
        self._leader_alone = False
        self._ended_at: float | None = None
        self._emptied_at: float | None = None  # when the last process was gone
        self._quick: quick_start.QuickStart | None = None  # while that is under way
        try:
            self._pipes = channels.Pipes(order["terminal"], order["stdin"])
        except OSError as error:
            self._cannot_set_up(error)
            self.recorder = Recorder(order, [], wake, None)
            return
        if self._pipes.writer is not None:
            self.channels.open[channels.STDIN] = channels.Channel(self._pipes.writer, [])
        if not isinstance(self._pipes.streams, str) and quick_start.suits(order):
            self._quick = quick_start.QuickStart(order, self._pipes.streams)
        else:
            self._fork()
        self.recorder = Recorder(
            order, self._pipes.readers, wake, self._quick.run if self._quick else None
        )

    def _fork(self) -> None:
        try:
            self._complaints, to_complain = os.pipe()
            try:
                self._pid = spawn.start(self.order, self._pipes.streams, to_complain)
            finally:
                os.close(to_complain)
        except OSError as error:
            self._cannot_set_up(error)
        self._pipes.hand_over()

    def _follow_quick_start(self, quick: quick_start.QuickStart) -> None:
        stopping = self._kill_at is not None
        if not (quick.done or (stopping and quick.cancel())):
            return
        self._quick, self._pid = None, quick.pid
        self.started = self.channels.accepting = quick.pid is not None
        if stopping:
            self._signal()  # It may have missed the first.
        elif not self.started:
            self._fork()
        self._pipes.hand_over()

    def _cannot_set_up(self, error: OSError) -> None:
        self._shortage = error.strerror if error.errno in SHORTAGES else None
        where = f"on worker {self.order['worker']}"
        self._fail(CannotStart(125, f"cannot be set up {where}: {error.strerror}"))

    def _fail(self, error: CannotStart) -> None:
        self._state, self._exit_code, self._reason = "FAILED", error.exit_code, error.reason

    def _hear_from_child(self) -> None:
        if self._complaints is not None:
            complaint = os.read(self._complaints, 1 << 16)
            os.close(self._complaints)
            self._complaints, self.started = None, self._pid is not None and not complaint
            self.channels.accepting = self.started
            if complaint:
                self._fail(CannotStart.decode(complaint))

    def sources(self) -> channels.Sources:
        found: channels.Sources = {}
        if self._complaints is not None:
            found[self._complaints] = select.POLLIN, self._hear_from_child
        for channel in self.channels.open.values():
            found |= channel.sources()
        return found

    def stop(self, grace_s: float, state: str = "KILLED", reason: str | None = None) -> None:
        if self._kill_at is None:
            if self._exit_code is None:
                self._state, self._reason = state, reason
            self._kill_at = now() + grace_s
            if self._shared_memory.has_news():
                in_thread(self._shared_memory.attribute, wait_s=0.25)
            self._signal()
        self._kill_at = min(self._kill_at, now() + grace_s)

    def _signal(self) -> None:
        """The chosen signal is for a job that is being stopped, not for what one leaves behind."""
        running = self._exit_code is None
        self._leader_alone = running and self.order["target"] == "leader"
        chosen = signal.Signals[f"SIG{self.order['signal']}"] if running else signal.SIGTERM
        pids = [self._pid] if self._leader_alone and self._pid else processes.descendants()
        hang_up = [signal.SIGHUP] if self.order["terminal"] else []  # a shell ignores the others
        processes.signal_all(pids, chosen, *hang_up, signal.SIGCONT)

    @property
    def over(self) -> bool:
        """No process is left, and the disk has had its time."""
        if self._emptied_at is None:
            return False
        return self.recorder.done or now() >= self._emptied_at + RECORD_WITHIN_S

    def deadline(self) -> float | None:
        if not self.recorder.begun:
            return now() + 0.1
        if self._emptied_at is not None:
            return None if self.over else self._emptied_at + RECORD_WITHIN_S
        if self._kill_at is None:
            times = self.lease_until, self._inspect_at, self.channels.deadline()
            return min(at for at in times if at is not None)
        return max(self._kill_at, now() + (1 if self.lingering else 0.02))

    def advance(self) -> None:
        """Reaps, and kills what is due."""
        self.recorder.try_again()
        if self._emptied_at is not None:
            return
        if self._quick:
            self._follow_quick_start(self._quick)
        if not self._quick and self._reap():
            self._finish()
            return
        grace_s = self.order["grace_s"]
        if self._exit_code is not None:
            if self._leader_alone:
                self._signal()
            self.stop(grace_s)
        elif self.lease_until is not None and now() >= self.lease_until:
            grace_s = max(0, self.lease_until + grace_s - now())  # all that the master waits for
            self.stop(grace_s, "LOST", "was stopped when its lease ran out, the master being away")
        elif self._kill_at is None and self._memory and (used := self._memory_used):
            limit = (
                f"{used >> 20} MiB, over its memory limit of {self._memory.limit_bytes >> 20} MiB"
            )
            self._cause, self._exit_code, self._kill_at = "memory", 128 + signal.SIGKILL, now()
            self._reason = f"was killed on {self.order['worker']} for using {limit}"
        elif self._kill_at is None and now() >= self._inspect_at:
            self._inspect_at = math.inf
            if not in_thread(self._inspect):
                self._inspect_at = now() + 1
        if self._kill_at is not None and now() >= self._kill_at:
            left = processes.descendants()
            processes.signal_all(left, signal.SIGKILL)
            if left and not self.lingering and now() > self._kill_at + processes.UNKILLABLE_AFTER_S:
                self.lingering = True
                self._reason = "; ".join(filter(None, [self._reason, processes.survivors(left)]))
                self._conclude()

    def _inspect(self) -> None:
        """In a thread, since reading a process's memory map can hang with that process."""
        used = self._memory.exceeded() if self._memory else None
        if used or now() >= self._attribute_at:
            self._shared_memory.attribute()
            self._attribute_at = now() + shared_memory.EVERY_S
        self._memory_used = used
        self._inspect_at = self._memory.due if self._memory else self._attribute_at
        self._wake()

    def _reap(self) -> bool:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if pid == 0:
                return False
            code = os.waitstatus_to_exitcode(status)
            self.channels.exited(pid, shown := processes.exit_code(code))
            if pid == self._pid:
                self._hear_from_child()
            if pid == self._pid and self._exit_code is None:
                self._exit_code = shown
                if code < 0 and self._state == "EXITED":
                    name = f"signal {-code} ({signal.strsignal(-code)})"
                    self._reason = f"was ended by {name} on {self.order['worker']}"

    def _finish(self) -> None:
        self._hear_from_child()
        for resource in (*self._marks, self.channels):
            if resource:
                resource.close()
        killed = self._state != "EXITED" or 128 < (self._exit_code or 0) < 128 + signal.NSIG
        if killed and self._shared_memory.own:
            in_thread(self._shared_memory.remove, wait_s=1)
        self.lingering, self._emptied_at = False, now()
        self._conclude()

    def _conclude(self) -> None:
        if self.outcome is None:
            self.outcome = {"state": self._state, "exit_code": self._exit_code}
            self.outcome |= {"reason": self._reason, "cause": self._cause}
            self._ended_at = now()
        self.recorder.save(self._facts())

    def state(self) -> dict[str, Any] | None:
        """What the daemon may be told. None while the last of the output is being written."""
        if self._emptied_at is None:
            return self._facts()
        return self._facts() | {"unwritten": not self.recorder.done} if self.over else None

    def _facts(self) -> dict[str, Any]:
        return {
            "op": "state",
            "format": FORMAT,
            "outcome": self.outcome,
            "at": self._ended_at,
            "started": self.started,
            "pid": self._pid if self.started else None,
            "lingering": self.lingering,
            "shortage": self._shortage,
        }
