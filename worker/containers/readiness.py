"""Checks whether replicas answer. Each has its own thread, because a check may hang."""

import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from gpuyard.driver.host.threads import in_thread
from gpuyard.model.spec import Serving
from gpuyard.wire.loop import Loop

START_POLL_S, READY_POLL_S = 0.1, 1.0
ANSWER_WITHIN_S = 5.0
MAX_MISSES = 2
ASSUME_READY_AFTER_S = 1.0
"""A replica that has no readiness check counts as ready once it has run for this long."""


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
    loop: Loop, serving: Serving, host: str, port: int, on_change: Callable[[bool], object]
) -> threading.Event:
    """Calls `on_change` on the loop when readiness changes, until the returned event is set."""
    done = threading.Event()

    def run() -> None:
        hosts, ready, misses = list(dict.fromkeys(["localhost", host])), None, 0
        while not done.wait(READY_POLL_S if ready else START_POLL_S * min(10, 1 + misses / 50)):
            answered = any(_answers(serving, each, port) for each in hosts)
            misses = 0 if answered else misses + 1
            if ready is not answered and (answered or misses >= MAX_MISSES):
                loop.soon(partial(on_change, ready := answered))

    def assume() -> None:
        if not done.wait(ASSUME_READY_AFTER_S):
            loop.soon(partial(on_change, True))

    def start() -> None:
        if not (done.is_set() or in_thread(run if serving.checked else assume)):
            loop.later(1, start)

    start()
    return done
