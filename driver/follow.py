"""An application's changes and its containers' output, as one stream of events."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuyard.model.errors import Unavailable
from gpuyard.model.views import AppView, ContainerView
from gpuyard.wire.requests import LONG_POLL_S, AppStatus, GetApp, LogData, ReadLog
from gpuyard.wire.session import Session, expect


class Output(NamedTuple):
    container: ContainerView
    stream: str  # "stdout" or "stderr"
    data: bytes


class Missing(NamedTuple):
    """Output that cannot be read now."""

    why: str


Event = AppView | Output | Missing


def events(
    session: Session, view: AppView, wanted: Callable[[ContainerView], bool], to_the_end: bool
) -> Iterator[Event]:
    """With `to_the_end`, until the application is over and all is read; else what there is now.

    Reads are by offset, so a restart of the master or a worker neither drops nor repeats a byte.
    """
    offsets: dict[str, tuple[int, int]] = {}
    finished: set[str] = set()
    reading: dict[int, str] = {}
    watching = None
    while True:
        unread = {
            c.id: c for c in view.containers if c.has_logs and wanted(c) and c.id not in finished
        }
        busy = set(reading.values())
        for name, container in unread.items():
            if name not in busy:
                request = ReadLog(name, offsets.get(name, (0, 0)), LONG_POLL_S * to_the_end)
                reading[session.post(request)] = name
            if container.state.ended or not to_the_end:
                break  # what is over is shown whole, and in order
        if to_the_end and watching is None and not view.state.ended:
            watching = session.post(GetApp(view.id, view.version, LONG_POLL_S))
        if not unread and watching is None:
            return
        answer = session.take()
        assert answer
        ref, reply = answer
        if ref == watching:
            watching, view = None, expect(reply, AppStatus).app
            yield view
        elif container_now := unread.get(reading.pop(ref)):
            name = container_now.id
            try:
                data = expect(reply, LogData)
            except Unavailable as error:
                if container_now.state.ended or not to_the_end:
                    finished.add(name)
                    yield Missing(str(error))
                continue
            offsets[name] = data.offsets
            if data.caught_up and (data.ended or not to_the_end):
                finished.add(name)
            for stream, chunk in zip(("stdout", "stderr"), data.streams, strict=True):
                if chunk:
                    yield Output(container_now, stream, chunk)
