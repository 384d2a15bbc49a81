"""Starts one process of a container. A user's paths are touched only with that user's rights."""

import errno
import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuyard.driver import processes
from gpuyard.worker.keeper import landlock

Order = dict[str, Any]
Streams = tuple[int | None, int, int] | str
"""Descriptors for stdin, stdout and stderr; or the path of a terminal for all three."""

_RESET_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_Execute = Callable[[bytes, list[bytes], dict[bytes, bytes], Streams], int]


class CannotStart(Exception):
    def __init__(self, exit_code: int, reason: str) -> None:
        self.exit_code, self.reason = exit_code, reason


def start(order: Order, streams: Streams, aside: bool = False) -> int:
    """`posix_spawn` is the quicker, but only a fork can confine itself first.

    One that starts `aside` of a running job is not waited for, since a hung mount would then keep
    the job's lease from running out. It reports its own failure, as a shell would.
    """
    with processes.tagging(order["tag"]):
        if not (aside or order["account"] or order["cpus"] or order["forbidden"] is not None):
            try:
                return _run(order, streams, _spawn)
            finally:
                os.chdir("/")
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            exit_code = 125
            try:
                signal.set_wakeup_fd(-1)
                _take_streams(streams)
                _confine(order, streams)
                _run(order, (0, 1, 2), _exec)
            except CannotStart as error:
                exit_code, told = error.exit_code, json.dumps([error.exit_code, error.reason])
                os.write(
                    2 if aside else writer,
                    (f"gpuyard: {error.reason}\n" if aside else told).encode(),
                )
            finally:
                os._exit(exit_code)
    os.close(writer)
    with open(reader, "rb") as complaints:
        if not aside and (complaint := complaints.read()):
            raise CannotStart(*json.loads(complaint))
    return pid


def _take_streams(streams: Streams) -> None:
    os.setsid()
    sources = [os.open(streams, os.O_RDWR)] * 3 if isinstance(streams, str) else streams
    for number, source in enumerate(sources):
        if source is not None:
            os.dup2(source, number)


def _confine(order: Order, streams: Streams) -> None:
    try:
        if order["cpus"]:
            os.sched_setaffinity(0, order["cpus"])
        if order["forbidden"] is not None:
            landlock.forbid(order["forbidden"])
        if order["account"]:
            uid, gid, groups = order["account"]
            for stream in [streams] if isinstance(streams, str) else filter(None, streams):
                os.chown(stream, uid, -1)  # so that /dev/stdout can be opened
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
    except OSError as error:
        raise CannotStart(125, f"cannot be confined on worker {order['worker']}: {error}") from None


def _run(order: Order, streams: Streams, execute: _Execute) -> int:
    def raw(text: str) -> bytes:
        return text.encode("latin-1")

    where, cwd = f"on worker {order['worker']}", raw(order["cwd"])
    argv = list(map(raw, order["argv"]))
    env = {raw(name): raw(value) for name, value in order["env"].items()}
    if order.get("spare_cwd") and not os.access(cwd, os.X_OK):
        env[b"PWD"] = cwd = raw(order["spare_cwd"])
    try:
        os.chdir(cwd)
    except OSError as error:
        folder = cwd[:500].decode(errors="replace")
        reason = f"cannot enter the folder {folder} {where}: {error.strerror}; see --cwd"
        raise CannotStart(125, reason) from None
    if order["fallback"] and not os.access(argv[0], os.X_OK) and not isinstance(streams, str):
        argv[0], warning = map(raw, order["fallback"])
        os.write(streams[2], warning)
    try:
        return execute(_find_program(argv[0], env), argv, env, streams)
    except (OSError, ValueError) as error:
        raise _cannot_run(argv[0], where, error) from None


def _spawn(path: bytes, argv: list[bytes], env: dict[bytes, bytes], streams: Streams) -> int:
    actions: list[tuple[Any, ...]] = []
    sources = streams
    if isinstance(sources, str):  # a new session's first terminal becomes its own
        actions, sources = [(os.POSIX_SPAWN_OPEN, 0, sources, os.O_RDWR, 0)], (None, 0, 0)
    actions += [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate(sources) if fd is not None]
    signals: Any = {"setsigmask": (), "setsigdef": _RESET_SIGNALS}
    return os.posix_spawn(path, argv, env, file_actions=actions, setsid=True, **signals)


def _exec(path: bytes, argv: list[bytes], env: dict[bytes, bytes], streams: Streams) -> int:
    for number in _RESET_SIGNALS:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    os.execve(path, argv, env)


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
