"""Copies a container's output to the files that --stdout and --stderr name.

Each file has a thread of its own, because a user's path can hang. On a root worker that thread
first takes the job's account. Linux keeps an account for each thread, but the C library changes the
account of all threads at once, so this module makes the system calls itself.
"""

import ctypes
import errno
import os
import stat
import threading
from collections import deque

from gpuyard.driver.host.threads import in_thread

from .protocol import LaunchOrder, now

MAX_BACKLOG_BYTES = 16 << 20
"""When this much is unwritten, the job waits for a slow file, and a hung file loses output."""
HUNG_S = 5.0
"""A file counts as hung when one operation on it has taken this long."""
WHOLE_LINE_S = 1.0
"""An unfinished line waits this long for its end, so that ranks which share a file do not mix."""
MAX_WRITE_BYTES = 256 << 10

_CLONE_FS = 0x200
_GENERIC = 159, 149, 147
_SYSTEM_CALLS = {"x86_64": (116, 119, 117), "ppc64le": (81, 169, 164), "aarch64": _GENERIC}
_SYSTEM_CALLS |= {"riscv64": _GENERIC, "loongarch64": _GENERIC}
"""The numbers of setgroups, setresgid and setresuid on each kind of machine."""
_libc = ctypes.CDLL(None, use_errno=True)


class LogFiles:
    """The files of one container. Only the recorder's thread calls these methods."""

    def __init__(self, order: LaunchOrder) -> None:
        self._problems: deque[str] = deque()
        self._files: dict[str, _LogFile] = {}
        self._of_stream: dict[int, _LogFile] = {}
        for stream, path in enumerate(order.get("log_files") or ()):
            if path and (name := os.path.normpath(path)) != os.devnull:
                if name not in self._files:
                    self._files[name] = _LogFile(order, path.encode("latin-1"), self._problems)
                self._of_stream[stream] = self._files[name]
        self.check_every_s = 0.5 if self._files else None

    def write(self, stream: int, data: bytes) -> None:
        if file := self._of_stream.get(stream):
            file.add(stream, data)

    def take_problems(self) -> list[str]:
        """Returns what the job's owner has yet to be told."""
        for file in self._files.values():
            file.check()
        return [self._problems.popleft() for _ in range(len(self._problems))]

    def finish(self, within_s: float) -> bool:
        """Writes the rest. Returns False if a file is still being written after that time."""
        deadline = now() + within_s
        for file in self._files.values():
            file.close()
        finished = [file.wait(deadline) for file in self._files.values()]
        return all(finished)


class _LogFile:
    def __init__(self, order: LaunchOrder, path: bytes, problems: deque[str]) -> None:
        self._order, self._path, self._problems = order, path, problems
        self._changed = threading.Condition()  # This guards the backlog and `_closing`.
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = self._skipped_bytes = 0
        self._unfinished: dict[int, tuple[bytes, float]] = {}  # By stream, with when it began.
        self._busy_since: float | None = now()
        self._closing = False
        self._done = threading.Event()
        self._told: set[str] = set()
        if not in_thread(self._run):
            self._tell("the worker cannot start a thread")
            self._done.set()

    def _tell(self, why: str) -> None:
        """Reports each kind of problem once."""
        if why not in self._told:
            self._told.add(why)
            path = repr(self._path[:1000].decode(errors="replace"))
            where = f"{path} on worker {self._order['worker']}"
            self._problems.append(f"cannot write {where}: {why}. `gpuyard logs` has the output")

    def _is_hung(self) -> bool:
        since = self._busy_since
        return since is not None and now() - since >= HUNG_S and not self._done.is_set()

    def add(self, stream: int, data: bytes) -> None:
        start, since = self._unfinished.pop(stream, (b"", now()))
        lines, newline, rest = (start + data).rpartition(b"\n")
        if len(rest) >= MAX_WRITE_BYTES or self._closing:
            lines, newline, rest = start + data, b"", b""
        if rest:
            self._unfinished[stream] = rest, now() if newline else since
        self._queue(lines + newline)

    def check(self) -> None:
        for stream, (rest, since) in list(self._unfinished.items()):
            if now() - since >= WHOLE_LINE_S:
                del self._unfinished[stream]
                self._queue(rest)
        if self._is_hung():
            self._tell(f"it has not answered for {HUNG_S:g} s")

    def _queue(self, data: bytes) -> None:
        with self._changed:
            while self._is_full() and not (self._is_hung() or self._closing):
                self._changed.wait(0.1)
            if self._done.is_set() or not data:
                return
            if self._is_full() and self._is_hung():
                self._skipped_bytes += len(data)
                self._tell("it is too far behind, so some output is left out of it")
                return
            self._append(data)

    def _is_full(self) -> bool:
        return self._backlog_bytes >= MAX_BACKLOG_BYTES and not self._done.is_set()

    def _append(self, data: bytes) -> None:
        data, self._skipped_bytes = _gap(self._skipped_bytes) + data, 0
        self._backlog.append(data)
        self._backlog_bytes += len(data)
        self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._append(b"".join(rest for rest, _ in self._unfinished.values()))
            self._unfinished.clear()

    def wait(self, deadline: float) -> bool:
        if not self._done.wait(max(0, deadline - now())):
            self._tell("it was not finished when the job ended, so it may lack the last output")
        return self._done.is_set()

    # The methods below run in the file's own thread.

    def _run(self) -> None:
        try:
            if self._order["account"]:
                _take_account(*self._order["account"])
            file = _open(self._order, self._path)
            try:
                self._copy(file)
            finally:
                os.close(file)  # This is when NFS reports a full quota.
        except (OSError, ValueError) as error:
            self._tell(getattr(error, "strerror", None) or str(error))
        finally:
            with self._changed:
                self._done.set()
                self._backlog.clear()

    def _copy(self, file: int) -> None:
        lost_bytes = 0
        while data := self._next_batch():
            try:
                if lost_bytes:
                    os.write(file, _gap(lost_bytes))
                    lost_bytes = 0
                while data:
                    data = data[os.write(file, data) :]
            except OSError as error:  # A full disk may have room again later.
                lost_bytes += len(data)
                self._tell(error.strerror or str(error))

    def _next_batch(self) -> bytes:
        """Waits for output. Returns nothing once the file is closed and all is written."""
        batch = bytearray()
        with self._changed:
            self._busy_since = None
            self._changed.wait_for(lambda: self._backlog or self._closing)
            while self._backlog and len(batch) < MAX_WRITE_BYTES:
                batch += self._backlog.popleft()
            self._backlog_bytes -= len(batch)
            self._busy_since = now()
            self._changed.notify_all()
        return bytes(batch)


def _gap(size: int) -> bytes:
    return f"\n[gpuyard: {size} bytes could not be written here]\n".encode() if size else b""


def _take_account(uid: int, gid: int, groups: list[int]) -> None:
    """Gives the calling thread only the account's rights.

    The real user id stays root's, so that the account can neither signal nor trace the keeper.
    """
    numbers = _SYSTEM_CALLS.get(machine := os.uname().machine)
    if numbers is None or ctypes.sizeof(ctypes.c_long) != 8:
        raise OSError(errno.ENOSYS, f"a worker that runs as root on {machine} cannot write files")
    listed = (ctypes.c_uint32 * len(groups))(*groups)
    arguments = (len(groups), ctypes.addressof(listed)), (-1, gid, -1), (-1, uid, -1)
    for number, values in zip(numbers, arguments, strict=True):
        if _libc.syscall(*map(ctypes.c_long, (number, *values))):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if (os.geteuid(), os.getegid(), set(os.getgroups())) != (uid, gid, set(groups)):
        raise OSError(errno.EPERM, "the worker cannot take the job's account")


def _open(order: LaunchOrder, path: bytes) -> int:
    """Opens a file to append to, and makes its folders, with the job's umask."""
    mode = 0o666
    if (umask := (order.get("inherited") or {}).get("umask")) is not None:
        if _libc.unshare(_CLONE_FS) == 0:  # The thread then has a umask of its own.
            os.umask(umask)
        else:
            mode &= ~umask
    cwd = os.path.join(order["cwd"].encode("latin-1"), b"")
    if path.startswith(cwd) and not os.path.isdir(cwd + b"."):
        # Making the working folder here would change where the job runs, or whether it does.
        if not (spare := order.get("spare_cwd")):
            raise OSError(errno.ENOENT, "the job's working folder cannot be entered")
        path = os.path.join(spare.encode("latin-1"), path.removeprefix(cwd))
    if not os.path.exists(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    not_regular = OSError(errno.EINVAL, "it is not a regular file")
    try:
        file = os.open(path, flags, mode)
    except OSError as error:
        raise not_regular if error.errno == errno.ENXIO else error from None
    if not stat.S_ISREG(os.fstat(file).st_mode):
        os.close(file)
        raise not_regular
    return file
