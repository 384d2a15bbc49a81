"""What a keeper and the worker daemon say to each other.

A keeper speaks lines of JSON to whichever daemon connects to its socket:

    in    start {...} | stop {grace_s} | renew {until} | watch | talk {ref, request}
    out   state {format, started, pid, outcome, at, lingering, shortage, unwritten}
          output | reply {ref, body} | record {body}, first of all to a daemon that adopts it

A daemon may be newer or older than its keepers, so fields are only ever added.
"""

import errno
import time

FORMAT = 1
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
"""A launch that fails with one of these is the worker's fault, so the job is placed again."""


def now() -> float:
    """Counts through a suspend, as a lease must, and is the same in every process."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
