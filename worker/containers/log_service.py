"""Answers requests to read logs. A read that finds nothing new waits for the next output."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpuyard.model.errors import Unavailable
from gpuyard.wire.background import Background, Result
from gpuyard.wire.loop import Loop, Timer
from gpuyard.wire.messages.limits import CHUNK_BYTES
from gpuyard.wire.messages.refusal import Refusal
from gpuyard.wire.messages.relayed import LogData, ReadLog

from ..files import logs
from ..files.logs import EXIT_FILE
from .runner import Runner

MAX_QUEUED = 256
"""How many reads of one log may queue up behind a hung disk."""


@dataclass
class LogService:
    _loop: Loop
    _background: Background
    _runner: Runner
    _send: Callable[[LogData | Refusal, int], object]
    _waiting: dict[str, dict[int, tuple[ReadLog, Timer]]] = field(default_factory=dict)

    def read(self, request: ReadLog, ref: int) -> None:
        self._stop_waiting(request.container, ref)  # The master may repeat a read that is waiting.
        lane, folder = f"log {request.container}", self._runner.folder.container(request.container)
        if self._background.waiting(lane) < MAX_QUEUED:
            # Check for the end before reading, so that "ended" never comes before the last bytes.
            in_doubt = self._runner.output_was_unwritten(request.container)
            fetch = partial(_fetch, folder, request, self._has_ended(request), in_doubt)
            self._background.run(lane, fetch, partial(self._fetched, request, ref))

    def _has_ended(self, request: ReadLog) -> bool:
        """Trusts the master's view only for a container that this worker does not know."""
        ended = self._runner.has_ended(request.container)
        return not request.live if ended is None else ended

    def _fetched(self, request: ReadLog, ref: int, result: Result[LogData]) -> None:
        try:
            data = result()
        except OSError as error:
            why = f"cannot read the log of {request.container}: {error.strerror}"
            self._loop.later(1, partial(self._send, Refusal.of(Unavailable(why)), ref))
            return
        if any(data.streams) or data.ended or not (data.caught_up and request.wait_s):
            self._send(data, ref)
        elif self._has_ended(request):
            self.read(request, ref)
        else:
            self._stop_waiting(request.container, ref)
            last_read = partial(self.read, replace(request, wait_s=0), ref)
            timer = self._loop.later(request.wait_s, last_read)
            self._waiting.setdefault(request.container, {})[ref] = request, timer
            self._runner.watch_output(request.container)

    def wake(self, container_id: str) -> None:
        """Retries the waiting reads, after any running read, which may have missed the change."""
        if self._background.waiting(lane := f"log {container_id}"):
            self._background.run(lane, lambda: None, lambda _: self._read_again(container_id))
        else:
            self._read_again(container_id)

    def _read_again(self, container_id: str) -> None:
        for ref, (request, _) in list(self._waiting.get(container_id, {}).items()):
            self.read(request, ref)

    def forget_readers(self) -> None:
        """Drops the waiting reads when the connection is lost. The master sends them again."""
        for readers in self._waiting.values():
            for _, timer in readers.values():
                timer.cancel()
        self._waiting.clear()

    def _stop_waiting(self, container_id: str, ref: int) -> None:
        readers = self._waiting.get(container_id, {})
        if ref in readers:
            readers.pop(ref)[1].cancel()
            if not readers:
                del self._waiting[container_id]


def _fetch(folder: Path, request: ReadLog, ended: bool, in_doubt: bool) -> LogData:
    cut_short = in_doubt and folder.exists() and not (folder / EXIT_FILE).exists()
    read = logs.read_tail if request.tail else logs.read
    (out, out_at, out_all), (err, err_at, err_all) = (
        read(str(folder), stream, offset, min(request.tail or CHUNK_BYTES, CHUNK_BYTES))
        for stream, offset in zip(logs.STREAMS, request.offsets, strict=True)
    )
    if cut_short:
        if not (out or err):
            raise OSError(errno.EAGAIN, "its end has not reached the worker's disk; read it later")
        return LogData((out, err), (out_at, err_at), caught_up=False, ended=False)
    gone = ended and not logs.exists(str(folder))
    return LogData((out, err), (out_at, err_at), out_all and err_all, ended, gone=gone)
