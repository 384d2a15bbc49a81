"""Runs work that may hang in a thread that its caller can abandon."""

import threading
from collections.abc import Callable


def in_thread(work: Callable[[], object], wait_s: float = 0) -> bool:
    """Starts work that may hang, and waits for it no longer than `wait_s`.

    Returns False if no thread can be started, as when a job has used up the limit on processes.
    """
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return False
    if wait_s:
        thread.join(wait_s)
    return True
