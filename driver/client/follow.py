"""Merges an application's status changes and its containers' output into one stream of events."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from gpuyard.model.errors import Unavailable
from gpuyard.model.states import parse_id
from gpuyard.model.views import AppView, ContainerView
from gpuyard.wire.messages import relayed, replies, requests
from gpuyard.wire.messages.limits import LONG_POLL_S, PAGE_ROWS
from gpuyard.wire.session import Session, expect

MAX_READS = 256
STREAMS = ("stdout", "stderr")
SLOW_S, AVOID_S = 2.0, 10.0
"""A worker that took `SLOW_S` to fail a read is not asked for other logs for `AVOID_S`."""


class _Output(NamedTuple):
    container: ContainerView
    stream: str  # "stdout" or "stderr"
    data: bytes


class Output(_Output):
    """A piece of output. It unpacks as `(container, stream, data)`."""

    time: float | None = None  # When it was written, in epoch seconds on the worker's clock.

    def with_data(self, data: bytes) -> "Output":
        return _output(self.container, self.stream, data, self.time)


def _output(container: ContainerView, stream: str, data: bytes, at: float | None) -> Output:
    output = Output(container, stream, data)
    output.time = at
    return output


class Missing(NamedTuple):
    """Output that cannot be read now."""

    why: str
    has_end: bool = False  # The master's copy of the log's end follows.


class LogClosed(NamedTuple):
    """No more of this container's output will follow."""

    container: str


Event = AppView | Output | Missing | LogClosed


def timestamp(at: float | None) -> bytes:
    """Returns the prefix that shows a line's time. A dash stands for a time that is unknown."""
    if at is None:
        return b"- "
    return datetime.fromtimestamp(at).astimezone().isoformat("T", "milliseconds").encode() + b" "


def last_lines(outputs: list[Output], count: int) -> list[Output]:
    """Keeps the last lines of both streams together. A line counts from its last byte."""
    kept: list[Output] = []
    is_keeping: dict[str, bool] = {}  # Whether the line at the current position is kept, by stream.
    for output in reversed(outputs):
        data, stream = output.data, output.stream
        start = len(data)
        while start:
            if stream not in is_keeping or data.endswith(b"\n", 0, start):
                is_keeping[stream], count = count > 0, count - 1
            if not is_keeping[stream]:
                break
            start = data.rfind(b"\n", 0, start - 1) + 1
        if start < len(data):
            kept.append(output.with_data(data[start:]))
    return kept[::-1]


@dataclass
class _Log:
    container: ContainerView
    offsets: tuple[int, int]
    tail_lines: int | None  # This is cleared once the last lines have been found.
    asked_at: float | None = None
    answered: bool = False
    _held: list[Output] = field(default_factory=list)
    _trim_at: int = 0  # The number of bytes read at which `_held` is next cut down.

    def advance(self, data: relayed.LogData) -> list[Output]:
        """Returns the output to show. If the worker did not find the last lines, this does."""
        self.offsets = data.offsets
        outputs = [_output(self.container, STREAMS[n], part, at) for n, part, at in data.in_order()]
        if self.tail_lines is None or (data.tailed):
            self.tail_lines = None
            return outputs
        self._held += outputs
        if data.caught_up:
            return self.release()
        if sum(data.offsets) >= self._trim_at:
            self._held = last_lines(self._held, self.tail_lines)
            self._trim_at = sum(data.offsets) + sum(len(each.data) for each in self._held)
        return []

    def request(self, wait_s: float, tail: int | None, avoid_worker: bool) -> relayed.ReadLog:
        self.asked_at = time.monotonic()
        if self.tail_lines is not None and not self.answered:
            wait_s = 0  # An older worker would wait, and new lines would then count as old ones.
        return relayed.ReadLog(
            self.container.id,
            self.offsets,
            wait_s,
            tail,
            tail_lines=None if self._trim_at else self.tail_lines,
            saved_end="only" if avoid_worker else "fallback",
        )

    def release(self) -> list[Output]:
        held, count, self._held, self.tail_lines = self._held, self.tail_lines or 0, [], None
        return last_lines(held, count)


def events(
    session: Session,
    view: AppView,
    wanted: Callable[[ContainerView], bool],
    to_the_end: bool,
    tail: int | None = None,
    after: int = 0,
    tail_lines: int | None = None,
    stream: str | None = None,
) -> Iterator[Event]:
    """Yields the events so far or, with `to_the_end`, until the application ends and all is read.

    Reads are by offset, so a restart of the master or a worker neither drops nor repeats a byte.
    `tail_lines` applies to each container that has been launched already.
    """
    app_id, index = parse_id(view.id)
    wait_s = LONG_POLL_S if to_the_end else 0
    unread: dict[str, _Log] = {}
    reading: dict[int, _Log] = {}
    listed, listing_to = after, view.launched  # serial numbers
    launched_before = view.launched
    start = relayed.SKIP * (stream == "stderr"), relayed.SKIP * (stream == "stdout")
    avoid_until: dict[str | None, float] = {}  # by worker
    watching = None
    listing: int | None = session.post(requests.ListContainers(app_id, after, index))
    while True:
        for log in unread.values():
            if log.asked_at is None and len(reading) < MAX_READS:
                avoid = time.monotonic() < avoid_until.get(log.container.worker, 0)
                reading[session.post(log.request(wait_s, tail, avoid))] = log
            if log.container.state.ended or not to_the_end or len(reading) >= MAX_READS:
                break  # Finished logs are shown one after another, not interleaved.
        if listing is None and listed < view.launched and len(unread) < PAGE_ROWS:
            listing = session.post(requests.ListContainers(app_id, listed, index))
            listing_to = view.launched
        if to_the_end and watching is None and not view.state.ended:
            watch = requests.GetApp(app_id, view.version, wait_s, index=index, brief=True)
            watching = session.post(watch)
        if not unread and watching is None and listing is None:
            return
        answer = session.take()
        assert answer
        ref, reply = answer
        if ref == watching:
            watching, view = None, expect(reply, replies.AppStatus).app
            yield view
        elif ref == listing:
            listing, rows = None, expect(reply, replies.Containers).rows
            for c in rows:
                if c.has_logs and wanted(c):
                    lines = tail_lines if c.serial <= launched_before else None
                    unread[c.id] = _Log(c, start, lines)
            listed = int(rows[-1].id.partition("-")[2]) if rows else listed
            if len(rows) < PAGE_ROWS:
                listed = max(listed, listing_to)
        else:
            log = reading.pop(ref)
            name, waited_s = log.container.id, time.monotonic() - (log.asked_at or 0)
            log.asked_at, log.answered = None, True
            try:
                data = expect(reply, relayed.LogData)
            except Unavailable as error:
                if to_the_end and any(c.id == name and not c.state.ended for c in view.containers):
                    continue
                found: list[Event] = [*log.release(), Missing(str(error))]
                failed = closed = True
            else:
                found = [*_notes(log.container, data), *log.advance(data)]
                failed = data.note is not None
                closed = data.caught_up and (data.ended or not to_the_end)
            if failed and waited_s >= SLOW_S:
                avoid_until[log.container.worker] = time.monotonic() + AVOID_S
            yield from found
            if closed:
                del unread[name]
                yield LogClosed(name)


def _notes(container: ContainerView, data: relayed.LogData) -> Iterator[Missing]:
    if data.note:
        yield Missing(data.note, has_end=True)
    elif data.gone and container.started_at:
        yield Missing(f"worker {container.worker} has cleaned up the log of {container.id}")
