"""Answers requests to read logs, and sends the master the end of each log.

A read that finds nothing new waits for the next output.
"""

import errno
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuyard.model.errors import Unavailable
from gpuyard.model.states import ContainerState, Report
from gpuyard.wire.background import Background, Result
from gpuyard.wire.loop import Loop, Timer
from gpuyard.wire.messages.control import LogEnd, SaveLogEnd
from gpuyard.wire.messages.refusal import Refusal
from gpuyard.wire.messages.relayed import LogData, ReadLog

from ..files import log_reader, logs
from ..files.logs import EXIT_FILE
from ..files.work_folder import WorkFolder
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
        has_news = any(data.streams) or data.ended or data.tailed
        if has_news or not (data.caught_up and request.wait_s):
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
    data = log_reader.read(str(folder), request)
    if cut_short:
        if not (any(data.streams) or data.tailed):
            raise OSError(errno.EAGAIN, "its end has not reached the worker's disk; read it later")
        return replace(data, caught_up=False)
    return replace(data, ended=ended, gone=ended and not logs.exists(str(folder)))


@dataclass
class LogEndSender:
    """Passes the end of each log to the master, and holds it until the container is forgotten."""

    _background: Background
    _folder: WorkFolder
    _send: Callable[[SaveLogEnd], object]
    _is_known: Callable[[str], bool]
    _master_wants_them: bool = False
    _held: dict[str, LogEnd] = field(default_factory=dict)
    _launched: set[str] = field(default_factory=set)  # The containers that this daemon started.

    def launched(self, container_id: str) -> None:
        self._launched.add(container_id)

    def from_keeper(self, container_id: str, body: msgspec.Raw) -> None:
        with suppress(msgspec.DecodeError):  # A later release's keeper may send a longer end.
            self._pass_on(container_id, msgspec.json.decode(body, type=LogEnd))

    def reported(self, report: Report) -> None:
        """Reads the end from the disk if the container has ended and no keeper could send it.

        The keeper may have been killed, be of release 0.1.0, or have finished with no daemon there.
        """
        if report.outcome is None or report.lingering or not report.started:
            return
        held = self._held.get(report.id)
        unheard = report.id not in self._launched or report.outcome.state is ContainerState.LOST
        if unheard and not (held and held.final):
            read = partial(log_reader.read_end, str(self._folder.container(report.id)))
            self._background.run(f"end of log {report.id}", read, partial(self._read, report.id))

    def _read(self, container_id: str, result: Result[LogEnd]) -> None:
        with suppress(OSError):
            if any((end := result()).streams):
                self._pass_on(container_id, end)

    def _pass_on(self, container_id: str, end: LogEnd) -> None:
        if self._is_known(container_id):
            self._held[container_id] = end
        if self._master_wants_them:
            self._send(SaveLogEnd(container_id, end))

    def connected(self, master_wants_them: bool) -> None:
        """Sends every end again, since the last connection or master may have lost any of them."""
        self._master_wants_them = master_wants_them
        self._launched = set(filter(self._is_known, self._launched))
        held, self._held = self._held, {}
        for container_id, end in held.items():
            self._pass_on(container_id, end)

    def disconnected(self) -> None:
        self._master_wants_them = False

    def forget(self, container_id: str) -> None:
        if not self._is_known(container_id):
            self._held.pop(container_id, None)
            self._launched.discard(container_id)
