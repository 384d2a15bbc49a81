"""Merges an application's status changes and its containers' output into one stream of events."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpuyard.model.errors import Unavailable
from gpuyard.model.states import parse_id
from gpuyard.model.views import AppView, ContainerView
from gpuyard.wire.messages import relayed, replies, requests
from gpuyard.wire.messages.limits import LONG_POLL_S, PAGE_ROWS
from gpuyard.wire.session import Session, expect

MAX_READS = 256


class Output(NamedTuple):
    container: ContainerView
    stream: str  # "stdout" or "stderr"
    data: bytes


class Missing(NamedTuple):
    """Output that cannot be read now."""

    why: str


Event = AppView | Output | Missing


@dataclass
class _Log:
    container: ContainerView
    offsets: tuple[int, int] = (0, 0)
    asked: bool = False


def events(
    session: Session,
    view: AppView,
    wanted: Callable[[ContainerView], bool],
    to_the_end: bool,
    tail: int | None = None,
    after: int = 0,
) -> Iterator[Event]:
    """Yields the events so far or, with `to_the_end`, until the application ends and all is read.

    Reads are by offset, so a restart of the master or a worker neither drops nor repeats a byte.
    """
    app_id, index = parse_id(view.id)
    wait_s = LONG_POLL_S if to_the_end else 0
    unread: dict[str, _Log] = {}
    reading: dict[int, _Log] = {}
    listed, listing_to = after, view.launched  # serial numbers
    watching = None
    listing: int | None = session.post(requests.ListContainers(app_id, after, index))
    while True:
        for log in unread.values():
            if not log.asked and len(reading) < MAX_READS:
                log.asked = True
                read = relayed.ReadLog(log.container.id, log.offsets, wait_s, tail)
                reading[session.post(read)] = log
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
            unread |= {c.id: _Log(c) for c in rows if c.has_logs and wanted(c)}
            listed = int(rows[-1].id.partition("-")[2]) if rows else listed
            if len(rows) < PAGE_ROWS:
                listed = max(listed, listing_to)
        else:
            log = reading.pop(ref)
            log.asked, name = False, log.container.id
            try:
                data = expect(reply, relayed.LogData)
            except Unavailable as error:
                live = any(c.id == name and not c.state.ended for c in view.containers)
                if not (live and to_the_end):
                    del unread[name]
                    yield Missing(str(error))
                continue
            if data.gone and log.container.started_at:
                yield Missing(f"worker {log.container.worker} has cleaned up the log of {name}")
            log.offsets = data.offsets
            if data.caught_up and (data.ended or not to_the_end):
                del unread[name]
            for stream, chunk in zip(("stdout", "stderr"), data.streams, strict=True):
                if chunk:
                    yield Output(log.container, stream, chunk)
