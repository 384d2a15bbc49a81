"""The keeper: a small process that holds one container at a time, and outlives the worker daemon.

It is a subreaper, so no descendant can leave its tree, and "I have no children" proves that every
process of the container is dead. Only then does it write the outcome to disk and report it.

It speaks lines of JSON to whichever daemon connects to its socket:

    in    start {...} | stop {grace_s} | renew {until} | watch
    out   state {format, started, pid, outcome, at, lingering} | output

A daemon may be newer than its keepers, so fields are only ever added. Everything is imported
here at the top, and only from the standard library and three small modules, so that reinstalling
the package cannot disturb a running keeper.
"""

import ctypes
import errno
import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from gpuyard.driver import processes
from gpuyard.worker import locks
from gpuyard.worker.logs import STREAMS, LogWriter

FORMAT = 1
EXIT_FILE = "exit.json"
PR_SET_CHILD_SUBREAPER = 36


def now() -> float:
    """Counts through a suspend, as a lease must, and is the same in every process."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _bytes(text: str) -> bytes:
    return text.encode("latin-1")


class CannotStart(Exception):
    def __init__(self, exit_code: int, reason: str) -> None:
        self.exit_code, self.reason = exit_code, reason


class Job:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order = order
        self.lease_until: float | None = order["lease_until"]
        self.pid: int | None = None
        self.pipes: dict[int, LogWriter] = {}
        self.outcome: dict[str, Any] | None = None
        self.lingering = False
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
        except OSError as error:
            raise CannotStart(125, f"cannot write its log {where}: {error.strerror}") from None
        if order["note"]:
            self._logs[1].write(order["note"].encode())
        argv = [_bytes(arg) for arg in order["argv"]]
        env = {_bytes(name): _bytes(value) for name, value in order["env"].items()}
        cwd = _bytes(order["cwd"])
        try:
            os.chdir(cwd)
        except OSError as error:
            folder = cwd[:500].decode(errors="replace")
            reason = f"cannot enter the folder {folder} {where}: {error.strerror}; see --cwd"
            raise CannotStart(125, reason) from None
        pipes = [os.pipe(), os.pipe()]
        for (reader, _), log in zip(pipes, self._logs, strict=True):
            os.set_blocking(reader, False)
            self.pipes[reader] = log
        try:
            with processes.tagging(order["tag"]):
                self.pid = os.posix_spawn(
                    _find_program(argv[0], env),
                    argv,
                    env,
                    file_actions=[(os.POSIX_SPAWN_DUP2, w, n) for n, (_, w) in enumerate(pipes, 1)],
                    setsid=True,
                    setsigmask=(),
                    setsigdef=_RESET_SIGNALS,
                )
        except (OSError, ValueError) as error:
            raise _cannot_run(argv[0], where, error) from None
        finally:
            os.chdir("/")
            for _, writer in pipes:
                os.close(writer)

    def pump(self, reader: int) -> bool:
        try:
            data = os.read(reader, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self.pipes[reader].write(data)
        else:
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
        processes.signal_all(pids, chosen, signal.SIGCONT)

    def deadline(self) -> float | None:
        if self._kill_at is None:
            return self.lease_until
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
            self.stop(grace_s, "LOST", "was stopped when its lease ran out, the master being away")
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
            if pid == self.pid and self._exit_code is None:
                code = os.waitstatus_to_exitcode(status)
                self._exit_code = code if code >= 0 else 128 - code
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
        for resource in (*self._logs, *self._marks):
            if resource:
                resource.close()
        self.lingering = False
        self._conclude()

    def _conclude(self) -> None:
        if self.outcome is None:
            self.outcome = {"state": self._state, "exit_code": self._exit_code}
            self.outcome["reason"] = self._reason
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


_RESET_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def _find_program(name: bytes, env: dict[bytes, bytes]) -> bytes:
    """As a shell would, but on the job's PATH and not the keeper's."""
    if b"/" in name:
        return name
    for folder in env.get(b"PATH", os.defpath.encode()).split(b":"):
        path = os.path.join(folder or b".", name)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    raise FileNotFoundError(errno.ENOENT, "it is not on the PATH")


def _cannot_run(program: bytes, where: str, error: OSError | ValueError) -> CannotStart:
    number, why = (error.errno, error.strerror) if isinstance(error, OSError) else (0, str(error))
    if number == errno.ENOEXEC:
        why = "it is not a program for this machine; a script needs a #! line"
    elif number == errno.ENOENT and b"/" in program and os.path.exists(program):
        why = "the interpreter on its #! line is missing, or that line ends in CRLF"
    elif number == errno.ENOENT and os.path.isfile(program):
        why = "it is not on the PATH; write ./ before a program in the working folder"
    name = program[:500].decode(errors="replace")
    return CannotStart(127 if number == errno.ENOENT else 126, f"cannot run {name} {where}: {why}")


class Keeper:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._daemon: socket.socket | None = listener.accept()[0]
        self._inbox = b""
        self._job: Job | None = None
        self._watched = self._unread = self._terminated = False
        self._signals, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        while self._job or (self._daemon and not self._terminated):
            self._wait()
            if job := self._job:
                was_lingering = job.lingering
                if job.advance():
                    self._job = None
                if self._job is None or job.lingering != was_lingering:
                    self._tell(job.state())
            if self._watched and self._unread:
                self._watched = self._unread = False
                self._tell({"op": "output"})

    def _wait(self) -> None:
        job, peer = self._job, self._daemon or self._listener
        poll = select.poll()
        for source in (self._signals, peer.fileno(), *(job.pipes if job else ())):
            poll.register(source, select.POLLIN)
        deadline = job.deadline() if job else None
        # Capped, because poll's own clock stops during a suspend.
        timeout_ms = None if deadline is None else min(max(0, deadline - now()), 1) * 1000
        for source, _ in poll.poll(timeout_ms):
            if source == self._signals:
                if set(os.read(source, 4096)) - {signal.SIGCHLD}:
                    self._terminate()
            elif job and source in job.pipes:
                self._unread |= job.pump(source)
            elif self._daemon:
                self._listen(self._daemon)
            else:
                self._daemon, self._inbox, self._unread = self._listener.accept()[0], b"", True
                if job:
                    self._tell(job.state())

    def _terminate(self) -> None:
        self._terminated = True
        if job := self._job:
            reason = f"was stopped because its keeper on {job.order['worker']} was told to exit"
            job.stop(job.order["grace_s"], "LOST", reason)

    def _listen(self, daemon: socket.socket) -> None:
        data = b""
        with suppress(OSError):
            data = daemon.recv(1 << 20)
        if not data:
            daemon.close()
            self._daemon = None
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for line in lines:
            self._obey(json.loads(line))

    def _obey(self, order: dict[str, Any]) -> None:
        match order["op"], self._job:
            case "start", None:
                self._job, self._watched, self._unread = Job(order), False, bool(order["note"])
                if self._job.pid is not None:
                    self._tell(self._job.state())
            case "stop", Job() as job:
                job.stop(order["grace_s"])
            case "renew", Job() as job:
                job.lease_until = order["until"]
            case "watch", Job():
                self._watched = True

    def _tell(self, news: dict[str, Any]) -> None:
        if self._daemon:
            with suppress(OSError):
                self._daemon.sendall(json.dumps(news).encode() + b"\n")


def main() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit(f"cannot become a subreaper: {os.strerror(ctypes.get_errno())}")
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    Keeper(listener).run()
    with suppress(OSError):
        os.unlink(sys.argv[2])


if __name__ == "__main__":
    main()
