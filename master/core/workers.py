"""Events that come from workers, or from their silence."""

import itertools

from msgspec.structs import replace

from gpuyard.master.core import containers, idleness, launching, policy, services
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import Container
from gpuyard.master.core.state import Cluster, Forget, Stop
from gpuyard.master.core.timers import Alarm
from gpuyard.model.devices import Health, Reading
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import DEFAULT_GRACE_S
from gpuyard.model.states import ContainerState, Offer, Outcome, Report, WorkerState
from gpuyard.model.units import WHOLE

LEASE_MARGIN_S = 2.0
"""Covers a keeper's last SIGKILL, and clocks that run at slightly different rates."""


def register(
    cluster: Cluster, offer: Offer, reports: list[Report], readings: dict[str, Reading]
) -> Node:
    """A worker says all that it has and runs, and the master's view is made to match."""
    offer = replace(offer, name=_name_for(cluster, offer))
    before = cluster.nodes[offer.name].offer if offer.name in cluster.nodes else offer
    node = enrol(cluster, offer)
    _set_state(cluster, node, WorkerState.ALIVE)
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

    # Only a worker that cannot have lost a record is believed when it says "never started".
    remembers = (before.instance, before.boot_id) == (offer.instance, offer.boot_id)
    reported = {each.id for each in reports}
    sent = (c for c in node.containers.values() if not c.unused)
    unknown = [container for container in sent if container.id not in reported]
    for container in unknown:
        if remembers and container.started_at is None:
            launching.withdraw(cluster, container)
    what = "has no record of it" if before.boot_id == offer.boot_id else "was rebooted"
    gone = [c for c in unknown if not (remembers and c.started_at is None)]
    _lose(cluster, gone, f"worker {node.name} {what}")

    for container in node.containers.values():
        cluster.timers.cancel(Alarm.CONTAINER_LOST, container.id)
        if container.stop_grace_s is not None:
            cluster.effects.orders.append(Stop(node.name, container.id, container.stop_grace_s))
    for each in reports:
        report(cluster, node, each)
    node.quiet_since, node.idle = {}, set()
    heartbeat(cluster, node, readings)
    return node


def enrol(cluster: Cluster, offer: Offer) -> Node:
    """Enters a worker, or its new offer, in everything that counts it."""
    hardware = cluster.index.hardware(offer)
    if node := cluster.nodes.get(offer.name):
        _count(cluster, node, -1)
        node.set_offer(offer, hardware)
    else:
        node = cluster.nodes[offer.name] = Node(offer, hardware, cluster.node_changed)
    _count(cluster, node, 1)
    return node


def _count(cluster: Cluster, node: Node, sign: int) -> None:
    cluster.index.kinds[node.hardware] += sign
    if sign > 0:
        cluster.names[node.offer.instance] = node.name
    else:
        del cluster.names[node.offer.instance]
        cluster.index.kinds = +cluster.index.kinds
    if node.state is not WorkerState.DEAD:
        cluster.capacity += sign * node.hardware.gpus * WHOLE


def _set_state(cluster: Cluster, node: Node, state: WorkerState) -> None:
    _count(cluster, node, -1)
    node.set_state(state)
    _count(cluster, node, 1)
    cluster.worth_scheduling = True


def _name_for(cluster: Cluster, offer: Offer) -> str:
    if offer.instance in cluster.names:
        return cluster.names[offer.instance]
    for number in itertools.count(1):
        name = offer.name if number == 1 else f"{offer.name[:120]}-{number}"
        other = cluster.nodes.get(name)
        if other is None or (other.state is not WorkerState.ALIVE and not other.containers):
            return name
        if not offer.name_is_default:
            break
    raise GpuyardError(
        f"a worker named {offer.name} is registered already, at {cluster.nodes[name].offer.host}. "
        "Give this one another --name, or first stop that one and kill its applications"
    )


def heartbeat(cluster: Cluster, node: Node, readings: dict[str, Reading] | None = None) -> None:
    node.heard_at = cluster.now
    deadline = cluster.now + cluster.config.worker_timeout_s
    cluster.timers.set(Alarm.WORKER_SILENT, node.name, deadline)
    if readings is not None:
        _note_health(cluster, node, readings)
        cluster.worth_scheduling |= node.set_readings(readings)
        cluster.effects.touched.add(node.name)
    idleness.review(cluster, node)


def _note_health(cluster: Cluster, node: Node, readings: dict[str, Reading]) -> None:
    for address in sorted(node.readings.keys() | readings.keys()):
        before, now = (each.get(address, Reading()) for each in (node.readings, readings))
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
        policy.ended(cluster, container, outcome)
    if news.holding:
        # It is over for the master, but what it holds is not free until the worker says so.
        node.hold(news.id, news.allocation)
        if news.outcome is None:
            cluster.effects.orders.append(Stop(node.name, news.id, DEFAULT_GRACE_S))
    else:
        cluster.worth_scheduling |= node.release(news.id)
        cluster.effects.orders.append(Forget(node.name, news.id))


def disconnected(cluster: Cluster, node: Node) -> None:
    """Its containers run on. It gets no more, and has until the timeout to come back."""
    if node.state is WorkerState.ALIVE:
        _set_state(cluster, node, WorkerState.UNKNOWN)
        cluster.note(f"worker {node.name} is disconnected", warning=True)


def goodbye(cluster: Cluster, node: Node) -> None:
    disconnected(cluster, node)
    if not node.containers:
        declare_dead(cluster, node)


def declare_dead(cluster: Cluster, node: Node) -> None:
    """Executors are replaced at once. A lone job may well be running still, so it is waited for."""
    _set_state(cluster, node, WorkerState.DEAD)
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
        elif policy.awaits_lease(cluster, container):
            wait_s = (container.lease_s or 0) + group.app.spec.stopping.grace_s + LEASE_MARGIN_S
            cluster.timers.set(Alarm.CONTAINER_LOST, container.id, node.heard_at + wait_s)
            if group.width > 1:
                policy.interrupt(cluster, container, f"rank {container.rank}: {reason}")
        elif container.stopping or group.width > 1 or group.spec.pool:
            lost.append(container)
        else:
            wait_s = cluster.config.return_grace_s
            cluster.timers.set(Alarm.CONTAINER_LOST, container.id, cluster.now + wait_s)
    _lose(cluster, lost, reason)


def give_up(cluster: Cluster, container: Container) -> None:
    _lose(cluster, [container], f"worker {container.worker} went silent and did not return")


def forget(cluster: Cluster, node: Node) -> None:
    if node.containers or node.drain:  # one that is away for repair must come back drained
        again = cluster.now + cluster.config.dead_persistence_s
        cluster.timers.set(Alarm.WORKER_FORGOTTEN, node.name, again)
        return
    _count(cluster, node, -1)
    cluster.index.forget(node)
    del cluster.nodes[node.name]
    cluster.effects.workers[node.name] = None


def _lose(cluster: Cluster, lost: list[Container], reason: str) -> None:
    """One lost worker is one failure for a group, however many of its executors were there."""
    last = {(container.app, container.group): container for container in lost}
    for container in lost:
        if container.outcome is None:
            counts = last[container.app, container.group] is container
            policy.ended(cluster, container, Outcome(ContainerState.LOST, reason=reason), counts)
