"""Events that come from workers, or from their silence."""

from msgspec.structs import replace

from gpuyard.model import features
from gpuyard.model.devices import GPU, Health, Reading
from gpuyard.model.spec import DEFAULT_GRACE_S
from gpuyard.model.states import ContainerState, Offer, Outcome, Report, WorkerState
from gpuyard.model.units import WHOLE

from ..lifecycle import completion, containers, idle_gpus, launching
from ..records import Container
from ..resources.worker import Node
from ..state import Cluster, Forget, Recover, Stop
from ..timers import Alarm
from . import duplicate_gpus, services, worker_identity

LEASE_MARGIN_S = 2.0
"""Covers a keeper's last SIGKILL, and clocks that run at slightly different rates."""


def register(
    cluster: Cluster, offer: Offer, reports: list[Report], readings: dict[str, Reading]
) -> Node:
    """A worker says all that it has and runs, and the master's view is made to match."""
    offer = replace(offer, name=worker_identity.name_for(cluster, offer))
    before = cluster.nodes[offer.name].offer if offer.name in cluster.nodes else offer
    node = enrol(cluster, offer)
    set_state(cluster, node, WorkerState.ALIVE)
    cluster.effects.workers[node.name] = node
    cluster.note(f"worker {node.name} registered from {offer.host}")
    if offer.refusing:
        cluster.note(f"worker {node.name} takes no work: {offer.refusing}", warning=True)
    cluster.timers.cancel(Alarm.WORKER_FORGOTTEN, node.name)
    cluster.worth_scheduling = True

    for holder in node.holdings.keys() - node.containers.keys():
        node.release(holder)
    for driver in cluster.unmanaged.get(offer.host_id, {}).values():
        node.hold(driver.id, driver.allocation)

    reported = {each.id for each in reports}
    _end_given_up(cluster, node, before, reported)
    _account_for_unreported(cluster, node, before, reported)
    for container in node.containers.values():
        cluster.timers.cancel(Alarm.CONTAINER_LOST, container.id)
        if container.stop_grace_s is not None:
            cluster.effects.orders.append(Stop(node.name, container.id, container.stop_grace_s))
    for each in reports:
        report(cluster, node, each)
    node.quiet_since, node.idle = {}, set()
    heartbeat(cluster, node, readings)
    duplicate_gpus.review(cluster)
    return node


def visit(cluster: Cluster, node: Node, readings: dict[str, Reading]) -> Node:
    """A known worker connects to a read-only master, which can renew leases and relay logs."""
    set_state(cluster, node, WorkerState.ALIVE)
    node.heard_at = cluster.now
    node.set_readings(readings)
    return node


def _end_given_up(cluster: Cluster, node: Node, before: Offer, reported: set[str]) -> None:
    """A worker that has lost its records may still run what the master has given up."""
    can_look = features.RECOVER in node.offer.features and before.boot_id == node.offer.boot_id
    for name in sorted(node.given_up.keys() - reported):
        if can_look:
            node.hold(name, node.given_up[name])
            look = Recover(node.name, name, node.given_up[name], Outcome(ContainerState.LOST))
            cluster.effects.orders += [look, Stop(node.name, name, DEFAULT_GRACE_S)]
        else:
            del node.given_up[name]


def _account_for_unreported(
    cluster: Cluster, node: Node, before: Offer, reported: set[str]
) -> None:
    """The launch may never have arrived, or the worker may have lost its record.

    A master that was restored from a backup also lacks ends that the worker has long forgotten.
    So a worker that is able to is asked to look, and the resources stay booked until it answers.
    """
    offer, lost = node.offer, []
    what = "has no record of it" if before.boot_id == offer.boot_id else "was rebooted"
    reason = f"worker {node.name} {what}"
    remembers = (before.instance, before.boot_id) == (offer.instance, offer.boot_id)
    for container in list(node.containers.values()):
        if container.unused or container.outcome or container.id in reported:
            continue
        if not (remembers or container.doubt):  # The doubt must outlast this registration.
            container.doubt = reason
            cluster.changed(cluster.apps[container.app], container)
        never_came = container.started_at is None and not container.doubt
        belongs_here = container.rank is not None or container.program
        if cluster.group_of(container).spec.reservation and before.boot_id == offer.boot_id:
            launching.start(cluster, container)  # It is only a record, which can be made again.
        elif features.RECOVER in offer.features and not (never_came and belongs_here):
            otherwise = Outcome(ContainerState.LOST, reason=container.doubt or reason)
            otherwise = Outcome(ContainerState.WITHDRAWN) if never_came else otherwise
            cluster.effects.orders.append(
                Recover(node.name, container.id, container.allocation, otherwise)
            )
        elif never_came:
            launching.withdraw(cluster, container)
        else:
            lost.append(container)
    _lose(cluster, lost, reason)


def enrol(cluster: Cluster, offer: Offer) -> Node:
    """Enters a worker, or its new offer, in everything that counts it."""
    hardware = cluster.index.hardware(offer)
    if node := cluster.nodes.get(offer.name):
        _count(cluster, node, -1)
        worker_identity.remove(cluster, node.offer)
        duplicate_gpus.remove(cluster, node, frozenset(d.uuid for d in offer.devices.get(GPU, ())))
        node.duplicates = {}
        node.set_offer(offer, hardware)
    else:
        node = cluster.nodes[offer.name] = Node(offer, hardware, cluster.node_changed)
    _count(cluster, node, 1)
    worker_identity.add(cluster, offer)
    duplicate_gpus.add(cluster, node)
    return node


def _count(cluster: Cluster, node: Node, sign: int) -> None:
    cluster.index.kinds[node.hardware] += sign
    if sign < 0:
        cluster.index.kinds = +cluster.index.kinds
    if node.state is not WorkerState.DEAD:
        cluster.capacity += sign * node.hardware.gpus * WHOLE


def set_state(cluster: Cluster, node: Node, state: WorkerState) -> None:
    _count(cluster, node, -1)
    node.set_state(state)
    _count(cluster, node, 1)
    cluster.worth_scheduling = True


def heartbeat(cluster: Cluster, node: Node, readings: dict[str, Reading] | None = None) -> None:
    node.heard_at = cluster.now
    deadline = cluster.now + cluster.config.worker_timeout_s
    cluster.timers.set(Alarm.WORKER_SILENT, node.name, deadline)
    if readings is not None:
        _note_health(cluster, node, readings)
        cluster.worth_scheduling |= node.set_readings(readings)
        cluster.effects.touched.add(node.name)
    if node.duplicates:  # The other worker's jobs may have ended.
        duplicate_gpus.review(cluster)
    idle_gpus.review(cluster, node)


def _note_health(cluster: Cluster, node: Node, readings: dict[str, Reading]) -> None:
    for address in sorted(node.reported.keys() | readings.keys()):
        before, now = (each.get(address, Reading()) for each in (node.reported, readings))
        if now.health is not before.health and not (now.usable and before.usable):
            how = "is back in service" if now.usable else f"is {now.health}: {now.reason}"
            cluster.note(f"GPU {address} of {node.name} {how}", now.health is not Health.OK)


def report(cluster: Cluster, node: Node, news: Report) -> None:
    if container := node.containers.get(news.id):
        if news.started:
            containers.started(cluster, container, news.pid, news.folder, news.port)
        if news.outcome is None:
            if news.ready is not None:
                services.heard(cluster, container, news.ready)
            return
        outcome = news.outcome
        begun = container.started_at is not None or container.rank is not None
        if outcome.state is ContainerState.WITHDRAWN and begun:
            reason = outcome.reason or f"worker {node.name} lost track of it"
            outcome = Outcome(ContainerState.LOST, reason=reason)
        completion.ended(cluster, container, outcome)
    else:
        _never_reuse(cluster, news.id)
    if news.holding:
        # It is over for the master, but what it holds is not free until the worker says so.
        node.hold(news.id, news.allocation)
        if news.id not in node.given_up:
            node.given_up[news.id], cluster.effects.workers[node.name] = news.allocation, node
        if news.outcome is None:
            cluster.effects.orders.append(Stop(node.name, news.id, DEFAULT_GRACE_S))
    else:
        cluster.worth_scheduling |= node.release(news.id)
        if node.given_up.pop(news.id, None) is not None:
            cluster.effects.workers[node.name] = node
        cluster.effects.orders.append(Forget(node.name, news.id))


def _never_reuse(cluster: Cluster, container_id: str) -> None:
    """After a restore from a backup, a worker can hold an id that the master has yet to give."""
    app_id, serial = map(int, container_id.split("-"))
    if (app := cluster.apps.get(app_id)) and app.record.launched < serial < 1 << 47:
        app.record.launched = serial
        cluster.changed(app)


def disconnected(cluster: Cluster, node: Node) -> None:
    """Its containers run on. It gets no more, and has until the timeout to come back."""
    if node.state is WorkerState.ALIVE:
        set_state(cluster, node, WorkerState.UNKNOWN)
        cluster.note(f"worker {node.name} is disconnected", warning=True)


def goodbye(cluster: Cluster, node: Node) -> None:
    disconnected(cluster, node)
    if not node.containers:
        declare_dead(cluster, node)


def declare_dead(cluster: Cluster, node: Node) -> None:
    """Executors are replaced at once. A job or a rank may well be running, so it is waited for."""
    set_state(cluster, node, WorkerState.DEAD)
    cluster.effects.workers[node.name] = node
    cluster.note(f"worker {node.name} is dead", warning=True)
    cluster.timers.cancel(Alarm.WORKER_SILENT, node.name)
    forget_at = cluster.now + cluster.config.dead_persistence_s
    cluster.timers.set(Alarm.WORKER_FORGOTTEN, node.name, forget_at)
    reason, lost = f"worker {node.name} went silent", []
    for container in list(node.containers.values()):
        if container.outcome:
            continue
        group = cluster.group_of(container)
        if group.gathering:
            launching.withdraw(cluster, container)
        elif completion.awaits_lease(cluster, container):
            wait_s = (container.lease_s or 0) + group.app.spec.stopping.grace_s + LEASE_MARGIN_S
            cluster.timers.set(Alarm.CONTAINER_LOST, container.id, node.heard_at + wait_s)
        elif container.stopping or group.spec.pool:
            lost.append(container)
        else:
            wait_s = cluster.config.return_grace_s
            cluster.timers.set(Alarm.CONTAINER_LOST, container.id, cluster.now + wait_s)
    _lose(cluster, lost, reason)
    duplicate_gpus.review(cluster)


def give_up(cluster: Cluster, container: Container) -> None:
    _lose(cluster, [container], f"worker {container.worker} went silent and did not return")


def forget(cluster: Cluster, node: Node) -> None:
    if node.containers or node.drain:  # one that is away for repair must come back drained
        again = cluster.now + cluster.config.dead_persistence_s
        cluster.timers.set(Alarm.WORKER_FORGOTTEN, node.name, again)
        return
    _count(cluster, node, -1)
    worker_identity.remove(cluster, node.offer)
    duplicate_gpus.remove(cluster, node)
    duplicate_gpus.review(cluster)
    cluster.index.forget(node)
    del cluster.nodes[node.name]
    cluster.effects.workers[node.name] = None


def _lose(cluster: Cluster, lost: list[Container], reason: str) -> None:
    """One lost worker is one failure for a group, however many of its executors were there."""
    last = {(container.app, container.group): container for container in lost}
    for container in lost:
        if container.outcome is None:
            counts = last[container.app, container.group] is container
            completion.ended(
                cluster, container, Outcome(ContainerState.LOST, reason=reason), counts
            )
