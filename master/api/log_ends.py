"""Receives the ends of logs from workers, and answers a read with one when the worker cannot.

An end waits for the next commit. A worker sends a container's last end just before it reports the
outcome, so one commit saves both, and a job that is known to have ended has its end on disk.
"""

import math
from functools import partial

from gpuyard.model.errors import Unavailable
from gpuyard.model.units import format_bytes
from gpuyard.wire.codec import Message
from gpuyard.wire.messages.control import LogEnd, SaveLogEnd
from gpuyard.wire.messages.refusal import Refusal
from gpuyard.wire.messages.relayed import LogData, Piece, ReadLog, Relayed

from ..core.state import Cluster
from ..storage import log_ends
from ..storage.store import Store
from .outbox import Answer

SAVE_WITHIN_S = 1.0
"""If nothing else needs a commit for this long, the waiting ends get one of their own."""


def accepts_saved_end(request: Relayed) -> bool:
    """A reader that follows a live container waits for the worker, which may come back."""
    if not isinstance(request, ReadLog) or request.saved_end == "never":
        return False
    return not (request.live and request.wait_s)


class LogEnds:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: dict[str, log_ends.Saved] = {}
        self._due_at = math.inf

    def receive(self, cluster: Cluster, worker_name: str, message: SaveLogEnd) -> None:
        app_id, serial = map(int, message.id.split("-"))
        container = cluster.container(message.id) or cluster.effects.containers.get(message.id)
        container = container or self._store.container(app_id, serial)
        if container and container.worker == worker_name:
            self._unsaved[container.id] = log_ends.Saved(app_id, serial, cluster.wall, message.end)
            # Once a container has ended, its worker forgets it and would not send the end again.
            wait_s = 0 if container.outcome else SAVE_WITHIN_S
            self._due_at = min(self._due_at, cluster.now + wait_s)

    def is_due(self, now: float) -> bool:
        return now >= self._due_at

    def take(self) -> list[log_ends.Saved]:
        """Returns the ends to save. If the save fails, workers send theirs again."""
        unsaved, self._unsaved, self._due_at = self._unsaved, {}, math.inf
        return list(unsaved.values())

    def instead_of(self, reply: Message, request: Relayed, worker_name: str) -> Answer | None:
        """Returns a better answer than `reply`, if that says that a log cannot be read."""
        if not (isinstance(request, ReadLog) and accepts_saved_end(request)):
            return None
        if isinstance(reply, LogData) and reply.gone:
            why = f"worker {worker_name} has cleaned up the log of {request.container}"
            return partial(self._read, request, why, reply)
        if isinstance(reply, Refusal) and isinstance(reply.error(), Unavailable):
            return partial(self._read, request, reply.text, reply)
        return None

    def _read(self, request: ReadLog, why: str, otherwise: Message) -> Message:
        if unsaved := self._unsaved.get(request.container):
            return _as_log_data(unsaved.end, request, why)
        end = log_ends.find(self._store.db, *map(int, request.container.split("-")))
        return _as_log_data(end, request, why) if end else otherwise


def _as_log_data(end: LogEnd, request: ReadLog, why: str) -> LogData:
    """Returns the part of the end that the reader has not seen, with a note of what is missing."""
    starts = [offset - len(data) for offset, data in zip(end.offsets, end.streams, strict=True)]
    seen = [offset - start for offset, start in zip(request.offsets, starts, strict=True)]
    missing = sum(max(0, -count) for count in seen)
    out, err = (data[max(0, count) :] for data, count in zip(end.streams, seen, strict=True))
    pieces: list[Piece] = []
    for stream, size, at in end.pieces:
        if size > seen[stream]:
            pieces.append((stream, size - max(0, seen[stream]), at))
        seen[stream] -= size
    note = f"{why}. The master keeps only the end of a log, and shows that"
    lacks = [f"{format_bytes(missing)} of earlier output"] * bool(missing)
    lacks += ["anything printed since the worker last sent it"] * (not end.final)
    note += f"; it lacks {' and '.join(lacks)}" if lacks else "; nothing is missing"
    offsets = max(request.offsets[0], end.offsets[0]), max(request.offsets[1], end.offsets[1])
    return LogData((out, err), offsets, True, not request.live, pieces=tuple(pieces), note=note)
