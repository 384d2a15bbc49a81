"""The master's side of its connections to workers: their messages in, the core's orders out."""

import itertools
import random
from dataclasses import dataclass
from typing import assert_never

from gpuyard.master.core import launching, state, workers
from gpuyard.master.core.state import Cluster
from gpuyard.master.keyring import Keyring
from gpuyard.master.outbox import Call, Outbox
from gpuyard.model.errors import Unavailable
from gpuyard.model.states import Place, WorkerState
from gpuyard.wire import control
from gpuyard.wire.codec import Message
from gpuyard.wire.listener import Listener, Peer, Sent
from gpuyard.wire.requests import History, LogData, Ping, Refusal, Relayed, Written

RELAY_PATIENCE_S = 3.0
BEATS_A_SECOND = 200


@dataclass
class _Relay:
    """A client's request, on its way to the worker that has the answer."""

    call: Call
    request: Relayed
    what: str
    worker: str
    deadline: float
    sent_to: Peer | None = None


class Fleet:
    def __init__(self, cluster: Cluster, keyring: Keyring, outbox: Outbox, wire: Listener) -> None:
        self._cluster, self._keyring, self._outbox, self._wire = cluster, keyring, outbox, wire
        self._peers: dict[str, Peer] = {}
        self._names: dict[Peer, str] = {}
        self._registered: dict[str, tuple[str, float]] = {}  # by instance
        self._relays: dict[int, _Relay] = {}
        self._relay_ids = itertools.count(random.getrandbits(62))  # keepers may hold older ones
        self._unsent: list[int] = []
        self._welcomes: list[tuple[str, control.Welcome]] = []

    def handle(self, call: Call, message: control.FromWorker) -> None:
        cluster = self._cluster
        if isinstance(message, control.Register):
            self._register(call.peer, message)
            return
        node = cluster.nodes.get(self._names.get(call.peer, ""))
        if node is None or node.state is not WorkerState.ALIVE:
            self._outbox.reply(call.peer, 0, control.Resync())
            return
        match message:
            case control.Heartbeat(sent_at, readings):
                workers.heartbeat(cluster, node, readings)
                self._outbox.reply(call.peer, 0, control.Heard(sent_at, self._pace_s()))
            case control.Update(report):
                workers.report(cluster, node, report)
            case control.Prepared(container_id, port):
                if container := node.containers.get(container_id):
                    launching.prepared(cluster, container, port)
            case control.Goodbye():
                self._hang_up(node.name)
                workers.goodbye(cluster, node)
            case LogData() | History() | Written() | Refusal():
                relay = self._relays.get(call.ref)
                if relay and relay.worker == node.name:
                    del self._relays[call.ref]
                    if self._keyring.identify(relay.call.peer.key):
                        self._wire.send(relay.call.peer.route, message, relay.call.ref)
            case _:
                assert_never(message)

    def _pace_s(self) -> float:
        """A large cluster's heartbeats come less often, down to Spark's four in a timeout."""
        return min(
            len(self._cluster.nodes) / BEATS_A_SECOND, self._cluster.config.worker_timeout_s / 4
        )

    def _register(self, peer: Peer, message: control.Register) -> None:
        cluster, offer = self._cluster, message.offer
        # One from a connection that the worker has given up can arrive after its successor.
        boot_id, sent_at = self._registered.get(offer.instance, ("", 0))
        if boot_id == offer.boot_id and message.sent_at <= sent_at:
            return
        self._send(offer.name, Ping())  # finds out whether that name's last holder is still there
        if peer in self._names:
            self._hang_up(self._names[peer])
        node = workers.register(cluster, offer, message.reports, message.readings)
        self._registered[offer.instance] = offer.boot_id, message.sent_at
        self._hang_up(node.name)
        self._peers[node.name], self._names[peer] = peer, node.name
        welcome = control.Welcome(
            node.name, cluster.config.worker_timeout_s, message.sent_at, self._pace_s()
        )
        self._welcomes.append((node.name, welcome))

    def relay(self, call: Call, request: Relayed, what: str, worker: str) -> None:
        relay_id = next(self._relay_ids)
        deadline = self._cluster.now + getattr(request, "wait_s", 0) + RELAY_PATIENCE_S
        self._relays[relay_id] = _Relay(call, request, what, worker, deadline)
        node = self._cluster.nodes.get(worker)
        if node is None or node.state is WorkerState.DEAD:
            self._relays[relay_id].deadline = self._cluster.now
        self._unsent.append(relay_id)

    def _forward(self, relay_id: int) -> None:
        """Once for each connection, so a worker that comes back is asked again."""
        relay = self._relays[relay_id]
        if relay.sent_to != (peer := self._peers.get(relay.worker)):
            relay.sent_to = peer
            self._send(relay.worker, relay.request, relay_id)

    def dispatch(self, orders: list[state.Order]) -> None:
        """Call once the orders are on disk."""
        welcomes, self._welcomes = self._welcomes, []
        for name, welcome in welcomes:
            self._send(name, welcome)
        for order in orders:
            match order:
                case state.Prepare() | state.Start():
                    if order.container.outcome is None and not self._launch(order):
                        launching.withdraw(self._cluster, order.container)
                case state.Stop():
                    self._send(order.worker, control.Stop(order.container_id, order.grace_s))
                case state.Forget():
                    self._send(order.worker, control.Forget(order.container_id))
                case state.Pardon():
                    self._send(order.worker, control.Pardon(order.gpus))
        unsent, self._unsent = self._unsent, []
        if returned := {name for name, _ in welcomes}:
            unsent += (ref for ref, relay in self._relays.items() if relay.worker in returned)
        for relay_id in filter(self._relays.__contains__, unsent):
            self._forward(relay_id)

    def _launch(self, order: state.Prepare | state.Start) -> bool:
        container = order.container
        if isinstance(order, state.Prepare):
            return self._send(order.worker, control.Prepare(container.id))
        group, app = order.group, order.group.app
        nodes, rank = group.width if group.spec.gang else None, container.rank or 0
        launch = control.Launch(
            container.id,
            container.allocation,
            container.program or group.spec.program,
            Place(container.attempt, container.index, rank, nodes, group.progress.rendezvous),
            self._keyring.app_token(app.record).reveal(),
            self._keyring.tag(container.id),
            app.spec.stopping,
            container.lease_s,
            group.spec.serving,
            app.record.user,
            app.record.root,
            group.spec.firm,
        )
        return self._send(order.worker, launch)

    def tick(self) -> None:
        overdue = self._cluster.now - max(control.BEAT_S, self._pace_s()) - 1
        for node in self._cluster.nodes.values():
            if node.heard_at < overdue and node.state is WorkerState.ALIVE:
                self._send(node.name, Ping())  # so that one that has died stops showing as alive
        for relay_id, relay in list(self._relays.items()):
            if relay.deadline <= self._cluster.now:
                del self._relays[relay_id]
                why = f"{relay.what} is on {relay.worker}, now out of reach"
                self._outbox.reply(relay.call.peer, relay.call.ref, Refusal.of(Unavailable(why)))

    def dismiss(self) -> None:
        for peer in self._names:
            self._outbox.reply(peer, 0, control.Resync())

    def evict_revoked(self, refusal: Refusal) -> None:
        for peer, name in list(self._names.items()):
            if self._keyring.identify(peer.key) is None:
                self._outbox.reply(peer, 0, refusal)
                self._lost(name)

    def _send(self, worker: str, message: Message, ref: int = 0) -> bool:
        peer = self._peers.get(worker)
        if peer and self._wire.send(peer.route, message, ref) is Sent.YES:
            return True
        self._lost(worker)
        return False

    def _lost(self, worker: str) -> None:
        """Whatever it missed is made good when it registers again."""
        self._hang_up(worker)
        if node := self._cluster.nodes.get(worker):
            workers.disconnected(self._cluster, node)

    def _hang_up(self, worker: str) -> None:
        if peer := self._peers.pop(worker, None):
            del self._names[peer]
