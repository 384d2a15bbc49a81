"""The keeper: a small process that holds one container at a time, and outlives the worker daemon.

It is a subreaper, so no descendant can leave its tree, and "I have no children" proves that every
process of the container is dead. Only then does it write the outcome to disk and report it.

Its loop enforces leases and kills, so it never waits for a disk or for a user's path. A child or a
thread enters the folder and finds the program, and a thread writes the logs and the outcome.

It speaks lines of JSON to whichever daemon connects to its socket:

    in    start {...} | stop {grace_s} | renew {until} | watch | talk {ref, request}
    out   state {format, started, pid, outcome, at, lingering, shortage, unwritten}
          output | reply {ref, body} | record {body}, first of all to a daemon that adopts it

A daemon may be newer or older than its keepers, so fields are only ever added. Everything is
imported at the start, and only from the standard library and a few small modules, so that
reinstalling the package cannot disturb a running keeper.
"""

import errno
import threading
import time
from collections.abc import Callable

FORMAT = 1
EXIT_FILE = "exit.json"
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
"""A launch that fails with one of these is the worker's fault, so the job is placed again."""


def now() -> float:
    """Counts through a suspend, as a lease must, and is the same in every process."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def in_thread(work: Callable[[], object], wait_s: float = 0) -> bool:
    """Starts work that may hang, and waits for it no longer than `wait_s`.

    Returns False if there is no thread to be had, as when a job has used up the limit of processes.
    """
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return False
    if wait_s:
        thread.join(wait_s)
    return True
