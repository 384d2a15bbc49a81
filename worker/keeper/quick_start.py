"""Starts an ordinary container with `vfork`, which is several milliseconds faster than a fork.

The start runs in a thread, since it touches the user's paths. If it fails, the keeper tries again
with `spawn`, which handles every other case and explains every failure.
"""

import os
import resource
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

from gpuyard.driver.host import processes

from ..files import logs
from . import spawn
from .protocol import LaunchOrder

_RELEASES_THE_GIL = sys.version_info >= (3, 11, 5)
_LEAST_TO_BORROW = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 256}
"""The keeper briefly sets these soft limits on itself, so that its child inherits them."""


def _can_borrow(which: int, limits: tuple[int, int]) -> bool:
    least = _LEAST_TO_BORROW.get(which)
    same_hard = limits[1] == resource.getrlimit(which)[1]
    return same_hard and least is not None and not 0 <= limits[0] < least


def can_start(order: LaunchOrder) -> bool:
    """Whether `subprocess` can do all that must be done between the fork and the exec."""
    confined = order["account"] or order["cpus"] or order["forbidden"] is not None
    plain = not (confined or order["terminal"] or order["fallback"] or order.get("environment"))
    in_place = order["env"].get("PWD") == order["cwd"] == os.path.normpath(order["cwd"])
    limits = all(_can_borrow(*each) for each in spawn.limits_to_set(order).items())
    return _RELEASES_THE_GIL and plain and in_place and limits and not spawn.nicer_by(order)


class QuickStart:
    def __init__(self, order: LaunchOrder, streams: tuple[int | None, int, int]) -> None:
        self._order, self._streams = order, streams
        self._decided = threading.Lock()  # Either `run` or `cancel` takes this, and keeps it.
        self.pid: int | None = None
        self.done = False

    def cancel(self) -> bool:
        """Returns True if the cancellation came in time, so that no process will start."""
        return self._decided.acquire(blocking=False)

    def run(self) -> None:
        """Starts the process. The calling thread must outlive it, in case of PR_SET_PDEATHSIG."""
        order = self._order
        argv, env, cwd = spawn.command_of(order)
        with suppress(OSError, ValueError, subprocess.SubprocessError), ExitStack() as restore:
            os.close(logs.create(order["folder"], logs.STREAMS[0]))
            program = spawn.find_program(argv[0], env, cwd)
            if self._decided.acquire(blocking=False):
                restore.enter_context(processes.tagging(order["tag"]))
                for which, limits in spawn.limits_to_set(order).items():
                    restore.callback(resource.setrlimit, which, resource.getrlimit(which))
                    resource.setrlimit(which, limits)
                stdin, stdout, stderr = self._streams
                child = subprocess.Popen(
                    argv,
                    executable=program,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                    umask=(order.get("inherited") or {}).get("umask", -1),
                )
                self.pid, child.returncode = child.pid, 0  # The keeper reaps it, and not Popen.
        self.done = True
