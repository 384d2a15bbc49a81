"""Replies, held back until the batch that caused them is on disk."""

from collections.abc import Callable
from typing import NamedTuple

from gpuyard.master.keyring import Identity
from gpuyard.model.errors import GpuyardError
from gpuyard.wire.codec import Message
from gpuyard.wire.listener import Listener, Peer
from gpuyard.wire.requests import Refusal

Answer = Message | Callable[[], Message]
"""A function is called after the commit, so that it shows what the scheduler made of the batch."""


class Call(NamedTuple):
    peer: Peer
    ref: int
    who: Identity


class Outbox:
    def __init__(self) -> None:
        self._held: list[tuple[Peer, int, Answer]] = []

    def reply(self, peer: Peer, ref: int, answer: Answer) -> None:
        self._held.append((peer, ref, answer))

    def flush(self, listener: Listener) -> None:
        held, self._held = self._held, []
        for peer, ref, answer in held:
            try:
                message = answer if isinstance(answer, Message) else answer()
            except GpuyardError as error:
                message = Refusal.of(error)
            listener.send(peer.route, message, ref)

    def refuse_all(self, error: GpuyardError) -> None:
        self._held = [(peer, ref, Refusal.of(error)) for peer, ref, _ in self._held if ref]
