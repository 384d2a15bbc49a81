"""The container that a keeper holds, from its first process to the death of its last."""

import json
import os
import select
import signal
from contextlib import suppress
from functools import partial
from typing import Any

from gpuyard.driver import processes
from gpuyard.worker import locks
from gpuyard.worker.keeper import EXIT_FILE, FORMAT, channels, now
from gpuyard.worker.keeper.memory import MemoryLimit
from gpuyard.worker.keeper.spawn import CannotStart
from gpuyard.worker.logs import STREAMS, LogWriter


class Job:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order = order
        self.lease_until: float | None = order["lease_until"]
        self.pid: int | None = None
        self.pipes: dict[int, LogWriter] = {}
        self.outcome: dict[str, Any] | None = None
        self.lingering = self.unread = False
        self.channels = channels.Channels(order)
        self._memory = MemoryLimit(order["memory_limit"]) if order["memory_limit"] else None
        self._cause: str | None = None
        self._logs: list[LogWriter] = []
        self._marks = [locks.mark_used(uuid, order["instance"]) for uuid in order["uuids"]]
        self._exit_code: int | None = None
        self._state = "EXITED"
        self._reason: str | None = None
        self._kill_at: float | None = None
        self._leader_alone = False
        self._ended_at: float | None = None
        try:
            self._spawn()
        except CannotStart as error:
            self._state, self._exit_code, self._reason = "FAILED", error.exit_code, error.reason

    def _spawn(self) -> None:
        order, where = self.order, f"on worker {self.order['worker']}"
        try:
            self._logs = [LogWriter(order["folder"], name, order["log_limit"]) for name in STREAMS]
            self.pid, writer, readers = channels.start(order, order["terminal"], order["stdin"])
        except OSError as error:
            raise CannotStart(125, f"cannot be set up {where}: {error.strerror}") from None
        self.pipes = dict(zip(readers, self._logs, strict=False))
        if writer is not None:
            self.channels.open[channels.STDIN] = channels.Channel(writer, [])

    def sources(self) -> channels.Sources:
        found: channels.Sources = {r: (select.POLLIN, partial(self.pump, r)) for r in self.pipes}
        for channel in self.channels.open.values():
            found |= channel.sources()
        return found

    def pump(self, reader: int) -> bool:
        if data := channels.read(reader):
            self.pipes[reader].write(data)
            self.unread = True
        elif data is not None:
            del self.pipes[reader]
            os.close(reader)
        return bool(data)

    def stop(self, grace_s: float, state: str = "KILLED", reason: str | None = None) -> None:
        if self._kill_at is None:
            if self._exit_code is None:
                self._state, self._reason = state, reason
            self._kill_at = now() + grace_s
            self._signal()
        self._kill_at = min(self._kill_at, now() + grace_s)

    def _signal(self) -> None:
        """The chosen signal is for a job that is being stopped, not for what one leaves behind."""
        running = self._exit_code is None
        self._leader_alone = running and self.order["target"] == "leader"
        chosen = signal.Signals[f"SIG{self.order['signal']}"] if running else signal.SIGTERM
        pids = [self.pid] if self._leader_alone and self.pid else processes.descendants()
        hang_up = [signal.SIGHUP] if self.order["terminal"] else []  # a shell ignores the others
        processes.signal_all(pids, chosen, *hang_up, signal.SIGCONT)

    def deadline(self) -> float | None:
        if self._kill_at is None:
            times = self.lease_until, self._memory and self._memory.due, self.channels.deadline()
            return min((at for at in times if isinstance(at, int | float)), default=None)
        return max(self._kill_at, now() + (1 if self.lingering else 0.02))

    def advance(self) -> bool:
        """Reaps, and kills what is due. True once no process is left."""
        if self._reap():
            self._finish()
            return True
        grace_s = self.order["grace_s"]
        if self._exit_code is not None:
            if self._leader_alone:
                self._signal()
            self.stop(grace_s)
        elif self.lease_until is not None and now() >= self.lease_until:
            grace_s = max(0, self.lease_until + grace_s - now())  # all that the master waits for
            self.stop(grace_s, "LOST", "was stopped when its lease ran out, the master being away")
        elif self._kill_at is None and self._memory and (used := self._memory.exceeded()):
            limit = (
                f"{used >> 20} MiB, over its memory limit of {self._memory.limit_bytes >> 20} MiB"
            )
            self._cause, self._exit_code = "memory", 128 + signal.SIGKILL
            self._reason, self._kill_at = (
                f"was killed on {self.order['worker']} for using {limit}",
                now(),
            )
        if self._kill_at is not None and now() >= self._kill_at:
            left = processes.descendants()
            processes.signal_all(left, signal.SIGKILL)
            if left and not self.lingering and now() > self._kill_at + processes.UNKILLABLE_AFTER_S:
                self.lingering = True
                self._reason = "; ".join(filter(None, [self._reason, processes.survivors(left)]))
                self._conclude()
        return False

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
            if pid == self.pid and self._exit_code is None:
                self._exit_code = shown
                if code < 0 and self._state == "EXITED":
                    name = f"signal {-code} ({signal.strsignal(-code)})"
                    self._reason = f"was ended by {name} on {self.order['worker']}"

    def _finish(self) -> None:
        for reader in list(self.pipes):
            for _ in range(32):  # a pipe's worth: a process outside the tree may hold it open
                if not self.pump(reader):
                    break
        for reader in self.pipes:
            os.close(reader)
        for resource in (*self._logs, *self._marks, self.channels):
            if resource:
                resource.close()
        self.lingering = False
        self._conclude()

    def _conclude(self) -> None:
        if self.outcome is None:
            self.outcome = {"state": self._state, "exit_code": self._exit_code}
            self.outcome |= {"reason": self._reason, "cause": self._cause}
            self._ended_at = now()
        path = f"{self.order['folder']}/{EXIT_FILE}"
        with suppress(OSError):  # the daemon still hears of it, if it is there
            with open(f"{path}.new", "w") as file:
                json.dump(self.state(), file)
            os.replace(f"{path}.new", path)

    def state(self) -> dict[str, Any]:
        known = {"started": self.pid is not None, "pid": self.pid, "lingering": self.lingering}
        return {
            "op": "state",
            "format": FORMAT,
            "outcome": self.outcome,
            "at": self._ended_at,
            **known,
        }
