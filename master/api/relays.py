"""Clients' requests that only a worker can answer, on their way there and back."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from gpuyard.model.errors import Unavailable
from gpuyard.wire.listener import Peer
from gpuyard.wire.messages.refusal import Refusal
from gpuyard.wire.messages.relayed import ReadLog, Relayed

from .outbox import Call, Outbox

PATIENCE_S = 3.0


@dataclass
class Relay:
    call: Call
    request: Relayed
    what: str
    worker: str
    deadline: float
    sent_to: Peer | None = None


class Relays:
    """This outlives a reload of the cluster from disk, so no caller is left without an answer."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._open: dict[int, Relay] = {}
        self._log_reads: dict[str, set[int]] = {}  # by container
        self._refs = itertools.count(random.getrandbits(62))  # keepers may hold older ones
        self._unsent: list[int] = []

    def add(self, call: Call, request: Relayed, what: str, worker_name: str, now: float) -> None:
        ref, deadline = next(self._refs), now + getattr(request, "wait_s", 0) + PATIENCE_S
        self._open[ref] = Relay(call, request, what, worker_name, deadline)
        self._unsent.append(ref)
        if isinstance(request, ReadLog):
            self._log_reads.setdefault(request.container, set()).add(ref)

    def answered(self, ref: int, worker_name: str) -> Call | None:
        """Who asked, if this is the first answer and it comes from the right worker."""
        return (
            self._close(ref).call
            if ref in self._open and self._open[ref].worker == worker_name
            else None
        )

    def container_ended(self, container_id: str) -> None:
        """A worker that does not know the container would hold a read of its log to the end.

        That happens to a container that was never launched, and to one that the worker has just
        been told to forget. So the read is sent again, and now says that nothing more will come.
        """
        for ref in self._log_reads.get(container_id, ()):
            relay = self._open[ref]
            assert isinstance(relay.request, ReadLog)
            relay.request, relay.sent_to = replace(relay.request, live=False), None
            self._unsent.append(ref)

    def due(self, returned: Iterable[str]) -> Iterator[tuple[int, Relay]]:
        """Those that are new or have changed, and those for workers that have just registered."""
        refs, self._unsent = self._unsent, []
        if workers := set(returned):
            refs += (ref for ref, relay in self._open.items() if relay.worker in workers)
        return ((ref, self._open[ref]) for ref in refs if ref in self._open)

    def expire(self, now: float, dead: set[str]) -> None:
        for ref, relay in list(self._open.items()):
            if relay.deadline <= now or relay.worker in dead:
                why = f"{relay.what} is on {relay.worker}, now out of reach"
                call = self._close(ref).call
                self._outbox.reply(call.peer, call.ref, Refusal.of(Unavailable(why)))

    def workers(self) -> set[str]:
        return {relay.worker for relay in self._open.values()}

    def _close(self, ref: int) -> Relay:
        relay = self._open.pop(ref)
        if isinstance(relay.request, ReadLog):
            self._log_reads[relay.request.container].remove(ref)
            if not self._log_reads[relay.request.container]:
                del self._log_reads[relay.request.container]
        return relay
