"""Replies, held back until the batch that caused them is on disk."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from gpuyard.model.errors import Denied, GpuyardError
from gpuyard.wire.codec import Message
from gpuyard.wire.listener import Listener, Peer
from gpuyard.wire.messages.refusal import Refusal

from ..auth.keyring import Identity

log = logging.getLogger(__name__)

Answer = Message | Callable[[], Message]
"""A function is called after the commit, so that it shows what the scheduler made of the batch."""

REVOKED = Refusal.of(
    Denied("the token was revoked, or its application has ended; ask an admin for a new one")
)


class Call(NamedTuple):
    peer: Peer
    ref: int
    who: Identity


class Outbox:
    def __init__(self) -> None:
        self._held: list[tuple[Peer, int, Answer, bool]] = []
        self._kept = 0  # so many of them were saved

    def reply(self, peer: Peer, ref: int, answer: Answer, promises: bool = False) -> None:
        """`promises`: the answer says that a change was made."""
        self._held.append((peer, ref, answer, promises))

    def flush(self, listener: Listener) -> None:
        held, self._held, self._kept = self._held, [], 0
        for peer, ref, answer, _ in held:
            try:
                message = answer if isinstance(answer, Message) else answer()
            except GpuyardError as error:
                message = Refusal.of(error)
            except Exception as error:  # a query changes nothing, so its bug need stop nothing
                log.exception("a query failed")
                message = Refusal(f"the master failed to answer ({error!r}); its log has more")
            listener.send(peer.route, message, ref)

    def kept_promises(self) -> None:
        self._kept = len(self._held)

    def break_promises(self, error: GpuyardError) -> None:
        """The batch was not saved. Queries still stand, and will show what is on disk."""
        refusal = Refusal.of(error)
        self._held[self._kept :] = [
            (peer, ref, refusal if promises else answer, False)
            for peer, ref, answer, promises in self._held[self._kept :]
        ]
