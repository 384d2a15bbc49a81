"""Tracks clients that long-poll an application, or are attached as its driver or its input."""

from collections.abc import Callable
from dataclasses import dataclass

from gpuyard.wire.listener import Listener, Peer, Sent
from gpuyard.wire.messages.replies import Ping

from ..auth.keyring import Keyring
from ..core.events import apps
from ..core.state import App, Cluster, Effects
from .outbox import REVOKED, Answer, Call, Outbox


@dataclass
class _Watch:
    call: Call
    deadline: float
    answer: Answer


class Watches:
    def __init__(self, cluster: Cluster, keyring: Keyring, outbox: Outbox, wire: Listener) -> None:
        self._cluster, self._keyring, self._outbox, self._wire = cluster, keyring, outbox, wire
        self._watches: dict[int, list[_Watch]] = {}
        self._drivers: dict[int, Peer] = {}

    def hold(self, call: Call, app_id: int, wait_s: float, answer: Answer) -> None:
        watch = _Watch(call, self._cluster.now + wait_s, answer)
        self._watches.setdefault(app_id, []).append(watch)

    def attach(self, call: Call, app: App | None) -> None:
        """Ties a client-mode application, or an attended job, to the caller's connection."""
        if app and app.needs_client:
            self._drivers[app.id] = call.peer
            apps.client_connected(self._cluster, app)

    def after_commit(self, effects: Effects) -> None:
        for app in effects.apps.values():
            for watch in self._watches.pop(app.id, ()):
                self._answer(watch)
            if app.record.state.ended:
                self._drivers.pop(app.id, None)

    def tick(self) -> None:
        now = self._cluster.now
        self.release(lambda watch: watch.deadline <= now or not self._allowed(watch.call.peer))
        # Only the connection is tested, so a driver in a debugger or a long C call stays attached.
        for app_id, peer in list(self._drivers.items()):
            if not self._allowed(peer) or self._wire.send(peer.route, Ping()) is Sent.GONE:
                del self._drivers[app_id]
                if app := self._cluster.apps.get(app_id):
                    apps.client_disconnected(self._cluster, app)

    def release(self, due: Callable[[_Watch], bool]) -> None:
        for app_id, watches in list(self._watches.items()):
            self._watches[app_id] = []
            for watch in watches:
                if due(watch):
                    self._answer(watch)
                else:
                    self._watches[app_id].append(watch)
            if not self._watches[app_id]:
                del self._watches[app_id]

    def _allowed(self, peer: Peer) -> bool:
        return self._keyring.identify(peer.key) is not None

    def _answer(self, watch: _Watch) -> None:
        peer = watch.call.peer
        self._outbox.reply(peer, watch.call.ref, watch.answer if self._allowed(peer) else REVOKED)
