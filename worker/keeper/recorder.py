"""Writes a container's output and its outcome to disk, from a thread that the keeper can abandon.

If the disk hangs, the pipes fill and the job waits at its next print, as it would in a shell.
"""

import json
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuyard.driver.host.threads import in_thread

from ..files import logs
from ..files.logs import EXIT_FILE
from . import channels
from .protocol import LaunchOrder

_Action = Callable[[], None]

PIPE_READS = 32
"""This many reads empty a pipe. The limit matters if an outside process keeps writing to it."""

_WAKE_EVENT = os.eventfd(0)
"""Wakes the thread. It is opened in advance, so that a shortage of descriptors can be reported."""


class OutputRecorder:
    def __init__(
        self, order: LaunchOrder, readers: list[int], wake: _Action, first: _Action | None
    ) -> None:
        """The thread calls `first` before anything else."""
        self._first = first
        self.unread = False  # New output sets this, and the keeper's loop clears it.
        self.done = self.saved = self.no_output = False
        self._order, self._readers, self._wake = order, readers, wake
        self._state: dict[str, Any] = {}
        self._state_lock = threading.Lock()
        self.begun = in_thread(self._run)

    def try_again(self) -> None:
        self.begun = self.begun or in_thread(self._run)

    def save(self, state: dict[str, Any]) -> None:
        """Queues a state to save. One that is not lingering is final, and follows all output."""
        with self._state_lock:
            self._state = state
            os.eventfd_write(_WAKE_EVENT, 1)

    def _run(self) -> None:
        if self._first:
            self._first()
            self._wake()
        folder, limit = self._order["folder"], self._order["log_limit"]
        writers = [logs.LogWriter(folder, stream, limit) for stream in logs.STREAMS]
        pipes = dict(zip(self._readers, writers, strict=False))
        self._copy_until_the_end(pipes)
        for reader, writer in pipes.items():
            for _ in range(PIPE_READS):
                if not (data := channels.read(reader)):
                    break
                writer.write(data)
            os.close(reader)
        for writer in writers:
            writer.close()
        self.no_output = self._remove_unused_output()
        self.saved = self._write(self._state | {"no_output": self.no_output})
        self.done = True
        self._wake()

    def _copy_until_the_end(self, pipes: dict[int, logs.LogWriter]) -> None:
        poll = select.poll()
        for source in (_WAKE_EVENT, *pipes):
            poll.register(source, select.POLLIN)
        while True:
            for source, _ in poll.poll():
                if source == _WAKE_EVENT:
                    with self._state_lock:
                        os.eventfd_read(source)
                        state = self._state
                    if not state["lingering"]:
                        return
                    self._write(state)
                elif data := channels.read(source):
                    pipes[source].write(data)
                    if not self.unread:
                        self.unread = True
                        self._wake()
                elif data is not None:
                    poll.unregister(source)

    def _remove_unused_output(self) -> bool:
        """Returns True if the container never had any output, so the daemon has nothing to send."""
        output = self._order.get("output")
        if output and not os.path.exists(f"{self._order['folder']}/{logs.OUTPUT_STATE_FILE}"):
            with suppress(OSError):
                os.rmdir(output)
                return True
        return False

    def _write(self, state: dict[str, Any]) -> bool:
        path = f"{self._order['folder']}/{EXIT_FILE}"
        with suppress(OSError):
            os.unlink(f"{path}.new")
        with suppress(OSError):
            # If the work folder was deleted, the next daemon still looks for the outcome here.
            _make_private(self._order["folder"])
            with open(f"{path}.new", "x") as file:
                json.dump(state, file)
            os.replace(f"{path}.new", path)
            return True
        return False


def _make_private(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_private(os.path.dirname(folder))
        os.mkdir(folder, 0o700)
