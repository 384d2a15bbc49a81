"""Whether a replica answers. Each is asked from a thread of its own, since it may hang."""

import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from gpuyard.model.spec import Serving

STARTING_EVERY_S, READY_EVERY_S = 0.1, 1.0
ANSWER_WITHIN_S = 5.0
MISSES = 2
UNCHECKED_AFTER_S = 1.0
"""With no check to make, one that is still running after this long counts as ready."""


def is_taken(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except PermissionError:
        return False
    except OSError:
        return True
    return False


def _answers(serving: Serving, host: str, port: int) -> bool:
    import http.client

    connection = http.client.HTTPConnection(host, port, ANSWER_WITHIN_S)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        if serving.path is None:
            connection.connect()
            return True
        connection.request("GET", serving.path)
        return connection.getresponse().status in range(200, 400)
    return False


def watch(
    serving: Serving, host: str, port: int, on_change: Callable[[bool], object]
) -> threading.Event:
    """Set the result to end it."""
    done = threading.Event()

    def run() -> None:
        hosts, ready, misses = list(dict.fromkeys(["localhost", host])), None, 0
        while not done.wait(
            READY_EVERY_S if ready else STARTING_EVERY_S * min(10, 1 + misses / 50)
        ):
            answered = any(_answers(serving, each, port) for each in hosts)
            misses = 0 if answered else misses + 1
            if ready is not answered and (answered or misses >= MISSES):
                on_change(ready := answered)

    def assume() -> None:
        if not done.wait(UNCHECKED_AFTER_S):
            on_change(True)

    threading.Thread(target=run if serving.checked else assume, daemon=True).start()
    return done
