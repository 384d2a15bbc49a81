"""Tracks the client requests that the master passes on to a worker, such as reads of a log."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from gpuyard.model.errors import Unavailable
from gpuyard.wire.listener import Peer
from gpuyard.wire.messages.refusal import Refusal
from gpuyard.wire.messages.relayed import ReadLog, Relayed

from .log_ends import LogEnds
from .outbox import Call, Outbox

TIMEOUT_S = 3.0


@dataclass
class Relay:
    call: Call
    request: Relayed
    what: str
    worker: str
    deadline: float
    sent_to: Peer | None = None


def out_of_reach(what: str, worker_name: str) -> Refusal:
    return Refusal.of(Unavailable(f"{what} is on {worker_name}, now out of reach"))


class Relays:
    """Open relays survive a reload of the cluster from disk, so every caller gets an answer."""

    def __init__(self, outbox: Outbox, log_ends: LogEnds) -> None:
        self._outbox, self._log_ends = outbox, log_ends
        self._open: dict[int, Relay] = {}
        self._log_reads: dict[str, set[int]] = {}  # by container
        # The numbers start at random, because keepers may still hold those of an earlier master.
        self._refs = itertools.count(random.getrandbits(62))
        self._unsent: list[int] = []

    def add(self, call: Call, request: Relayed, what: str, worker_name: str, now: float) -> None:
        ref, deadline = next(self._refs), now + getattr(request, "wait_s", 0) + TIMEOUT_S
        self._open[ref] = Relay(call, request, what, worker_name, deadline)
        self._unsent.append(ref)
        if isinstance(request, ReadLog):
            self._log_reads.setdefault(request.container, set()).add(ref)

    def answered(self, ref: int, worker_name: str) -> Relay | None:
        """Closes and returns the relay, if this is the first answer and from the right worker."""
        relay = self._open.get(ref)
        return self._close(ref) if relay and relay.worker == worker_name else None

    def container_ended(self, container_id: str) -> None:
        """Sends the container's open log reads again, marked to say that no more output will come.

        A worker that does not know the container would otherwise hold a read until it times out.
        That happens if the container was never launched, or the worker was just told to forget it.
        """
        for ref in self._log_reads.get(container_id, ()):
            relay = self._open[ref]
            assert isinstance(relay.request, ReadLog)
            relay.request, relay.sent_to = replace(relay.request, live=False), None
            self._unsent.append(ref)

    def due(self, registered: Iterable[str]) -> Iterator[tuple[int, Relay]]:
        """The relays to send: new or changed ones, and those for workers that just registered."""
        refs, self._unsent = self._unsent, []
        if workers := set(registered):
            refs += (ref for ref, relay in self._open.items() if relay.worker in workers)
        return ((ref, self._open[ref]) for ref in refs if ref in self._open)

    def expire(self, now: float, is_away: Callable[[str, Relayed], bool]) -> None:
        for ref, relay in list(self._open.items()):
            if relay.deadline <= now or is_away(relay.worker, relay.request):
                call, refusal = self._close(ref).call, out_of_reach(relay.what, relay.worker)
                answer = self._log_ends.instead_of(refusal, relay.request, relay.worker)
                self._outbox.reply(call.peer, call.ref, answer or refusal)

    def _close(self, ref: int) -> Relay:
        relay = self._open.pop(ref)
        if isinstance(relay.request, ReadLog):
            self._log_reads[relay.request.container].remove(ref)
            if not self._log_reads[relay.request.container]:
                del self._log_reads[relay.request.container]
        return relay
