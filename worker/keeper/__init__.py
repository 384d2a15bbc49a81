"""The keeper: a small process that holds one container at a time, and outlives the worker daemon.

It is a subreaper, so no descendant can leave its tree, and "I have no children" proves that every
process of the container is dead. Only then does it write the outcome to disk and report it.

It speaks lines of JSON to whichever daemon connects to its socket:

    in    start {...} | stop {grace_s} | renew {until} | watch | talk {ref, request}
    out   state {format, started, pid, outcome, at, lingering} | output | reply {ref, body}
          record {body}, first of all to a daemon that adopts it

A daemon may be newer or older than its keepers, so fields are only ever added. Everything is
imported at the start, and only from the standard library and a few small modules, so that
reinstalling the package cannot disturb a running keeper.
"""

import time

FORMAT = 1
EXIT_FILE = "exit.json"


def now() -> float:
    """Counts through a suspend, as a lease must, and is the same in every process."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
