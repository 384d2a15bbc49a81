"""Events that come from workers, or from their silence."""

from msgspec.structs import replace

from gpuyard.model import features
from gpuyard.model.devices import GPU, Health, Reading
from gpuyard.model.spec import DEFAULT_GRACE_S
from gpuyard.model.states import ContainerState, Offer, Outcome, Report, WorkerState
from gpuyard.model.units import WHOLE

from ..lifecycle import completion, containers, idle_gpus, launching
from ..records import Container
from ..resources.worker import Worker
from ..state import Cluster, Forget, Recover, Stop
from ..timers import TimerKind
from . import duplicate_gpus, services, worker_identity

LEASE_MARGIN_S = 2.0
"""Covers a keeper's last SIGKILL, and clocks that run at slightly different rates."""


def register(
    cluster: Cluster, offer: Offer, reports: list[Report], readings: dict[str, Reading]
) -> Worker:
    """A worker says all that it has and runs, and the master's view is made to match."""
    offer = replace(offer, name=worker_identity.name_for(cluster, offer))
    before = cluster.workers[offer.name].offer if offer.name in cluster.workers else offer
    worker = enrol(cluster, offer)
    set_state(cluster, worker, WorkerState.ALIVE)
    cluster.effects.workers[worker.name] = worker
    cluster.note(f"worker {worker.name} registered from {offer.host}")
    if offer.refusing:
        cluster.note(f"worker {worker.name} takes no work: {offer.refusing}", warning=True)
    cluster.timers.cancel(TimerKind.WORKER_FORGOTTEN, worker.name)
    cluster.worth_scheduling = True

    for holder in worker.holdings.keys() - worker.containers.keys():
        worker.release(holder)
    for driver in cluster.unmanaged.get(offer.host_id, {}).values():
        worker.hold(driver.id, driver.allocation)

    reported = {each.id for each in reports}
    _end_given_up(cluster, worker, before, reported)
    _account_for_unreported(cluster, worker, before, reported)
    for container in worker.containers.values():
        cluster.timers.cancel(TimerKind.CONTAINER_LOST, container.id)
        if container.stop_grace_s is not None:
            cluster.effects.orders.append(Stop(worker.name, container.id, container.stop_grace_s))
    for each in reports:
        report(cluster, worker, each)
    worker.quiet_since, worker.idle = {}, set()
    heartbeat(cluster, worker, readings)
    duplicate_gpus.review(cluster)
    return worker


def visit(cluster: Cluster, worker: Worker, readings: dict[str, Reading]) -> Worker:
    """A known worker connects to a read-only master, which can renew leases and relay logs."""
    set_state(cluster, worker, WorkerState.ALIVE)
    worker.heard_at = cluster.now
    worker.set_readings(readings)
    return worker


def _end_given_up(cluster: Cluster, worker: Worker, before: Offer, reported: set[str]) -> None:
    """A worker that has lost its records may still run what the master has given up."""
    can_look = features.RECOVER in worker.offer.features and before.boot_id == worker.offer.boot_id
    for name in sorted(worker.given_up.keys() - reported):
        if can_look:
            worker.hold(name, worker.given_up[name])
            look = Recover(worker.name, name, worker.given_up[name], Outcome(ContainerState.LOST))
            cluster.effects.orders += [look, Stop(worker.name, name, DEFAULT_GRACE_S)]
        else:
            del worker.given_up[name]


def _account_for_unreported(
    cluster: Cluster, worker: Worker, before: Offer, reported: set[str]
) -> None:
    """The launch may never have arrived, or the worker may have lost its record.

    A master that was restored from a backup also lacks ends that the worker has long forgotten.
    So a worker that is able to is asked to look, and the resources stay booked until it answers.
    """
    offer, lost = worker.offer, []
    what = "has no record of it" if before.boot_id == offer.boot_id else "was rebooted"
    reason = f"worker {worker.name} {what}"
    remembers = (before.instance, before.boot_id) == (offer.instance, offer.boot_id)
    for container in list(worker.containers.values()):
        if container.unused or container.outcome or container.id in reported:
            continue
        if not (remembers or container.doubt):  # The doubt must outlast this registration.
            container.doubt = reason
            cluster.changed(cluster.apps[container.app], container)
        never_came = container.started_at is None and not container.doubt
        belongs_here = container.rank is not None or container.program
        if cluster.group_of(container).spec.is_client_driver and before.boot_id == offer.boot_id:
            launching.start(cluster, container)  # It is only a record, which can be made again.
        elif features.RECOVER in offer.features and not (never_came and belongs_here):
            otherwise = Outcome(ContainerState.LOST, reason=container.doubt or reason)
            otherwise = Outcome(ContainerState.WITHDRAWN) if never_came else otherwise
            cluster.effects.orders.append(
                Recover(worker.name, container.id, container.allocation, otherwise)
            )
        elif never_came:
            launching.withdraw(cluster, container)
        else:
            lost.append(container)
    _lose(cluster, lost, reason)


def enrol(cluster: Cluster, offer: Offer) -> Worker:
    """Enters a worker, or its new offer, in everything that counts it."""
    hardware = cluster.index.hardware(offer)
    if worker := cluster.workers.get(offer.name):
        _count(cluster, worker, -1)
        worker_identity.remove(cluster, worker.offer)
        duplicate_gpus.remove(
            cluster, worker, frozenset(d.uuid for d in offer.devices.get(GPU, ()))
        )
        worker.duplicates = {}
        worker.set_offer(offer, hardware)
    else:
        worker = cluster.workers[offer.name] = Worker(offer, hardware, cluster.worker_changed)
    _count(cluster, worker, 1)
    worker_identity.add(cluster, offer)
    duplicate_gpus.add(cluster, worker)
    return worker


def _count(cluster: Cluster, worker: Worker, sign: int) -> None:
    cluster.index.hardware_counts[worker.hardware] += sign
    if sign < 0:
        cluster.index.hardware_counts = +cluster.index.hardware_counts
    if worker.state is not WorkerState.DEAD:
        cluster.capacity += sign * worker.hardware.gpus * WHOLE


def set_state(cluster: Cluster, worker: Worker, state: WorkerState) -> None:
    _count(cluster, worker, -1)
    worker.set_state(state)
    _count(cluster, worker, 1)
    cluster.worth_scheduling = True


def heartbeat(cluster: Cluster, worker: Worker, readings: dict[str, Reading] | None = None) -> None:
    worker.heard_at = cluster.now
    deadline = cluster.now + cluster.config.worker_timeout_s
    cluster.timers.set(TimerKind.WORKER_SILENT, worker.name, deadline)
    if readings is not None:
        _note_health(cluster, worker, readings)
        cluster.worth_scheduling |= worker.set_readings(readings)
        cluster.effects.touched.add(worker.name)
    if worker.duplicates:  # The other worker's jobs may have ended.
        duplicate_gpus.review(cluster)
    idle_gpus.review(cluster, worker)


def _note_health(cluster: Cluster, worker: Worker, readings: dict[str, Reading]) -> None:
    for address in sorted(worker.reported.keys() | readings.keys()):
        before, now = (each.get(address, Reading()) for each in (worker.reported, readings))
        if now.health is not before.health and not (now.usable and before.usable):
            how = "is back in service" if now.usable else f"is {now.health}: {now.reason}"
            cluster.note(f"GPU {address} of {worker.name} {how}", now.health is not Health.OK)


def report(cluster: Cluster, worker: Worker, news: Report) -> None:
    if container := worker.containers.get(news.id):
        if news.started:
            containers.started(cluster, container, news.pid, news.folder, news.port)
        if news.outcome is None:
            if news.ready is not None:
                services.heard(cluster, container, news.ready)
            return
        outcome = news.outcome
        begun = container.started_at is not None or container.rank is not None
        if outcome.state is ContainerState.WITHDRAWN and begun:
            reason = outcome.reason or f"worker {worker.name} lost track of it"
            outcome = Outcome(ContainerState.LOST, reason=reason)
        completion.ended(cluster, container, outcome)
    else:
        _never_reuse(cluster, news.id)
    if news.holding:
        # It is over for the master, but what it holds is not free until the worker says so.
        worker.hold(news.id, news.allocation)
        if news.id not in worker.given_up:
            worker.given_up[news.id], cluster.effects.workers[worker.name] = news.allocation, worker
        if news.outcome is None:
            cluster.effects.orders.append(Stop(worker.name, news.id, DEFAULT_GRACE_S))
    else:
        cluster.worth_scheduling |= worker.release(news.id)
        if worker.given_up.pop(news.id, None) is not None:
            cluster.effects.workers[worker.name] = worker
        cluster.effects.orders.append(Forget(worker.name, news.id))


def _never_reuse(cluster: Cluster, container_id: str) -> None:
    """After a restore from a backup, a worker can hold an id that the master has yet to give."""
    app_id, serial = map(int, container_id.split("-"))
    if (app := cluster.apps.get(app_id)) and app.record.launched < serial < 1 << 47:
        app.record.launched = serial
        cluster.changed(app)


def disconnected(cluster: Cluster, worker: Worker) -> None:
    """Its containers run on. It gets no more, and has until the timeout to come back."""
    if worker.state is WorkerState.ALIVE:
        set_state(cluster, worker, WorkerState.UNKNOWN)
        cluster.note(f"worker {worker.name} is disconnected", warning=True)


def goodbye(cluster: Cluster, worker: Worker) -> None:
    disconnected(cluster, worker)
    if not worker.containers:
        declare_dead(cluster, worker)


def declare_dead(cluster: Cluster, worker: Worker) -> None:
    """Executors are replaced at once. A job or a rank may well be running, so it is waited for."""
    set_state(cluster, worker, WorkerState.DEAD)
    cluster.effects.workers[worker.name] = worker
    cluster.note(f"worker {worker.name} is dead", warning=True)
    cluster.timers.cancel(TimerKind.WORKER_SILENT, worker.name)
    forget_at = cluster.now + cluster.config.dead_persistence_s
    cluster.timers.set(TimerKind.WORKER_FORGOTTEN, worker.name, forget_at)
    reason, lost = f"worker {worker.name} went silent", []
    for container in list(worker.containers.values()):
        if container.outcome:
            continue
        group = cluster.group_of(container)
        if group.gathering:
            launching.withdraw(cluster, container)
        elif completion.awaits_lease(cluster, container):
            wait_s = (container.lease_s or 0) + group.app.spec.stopping.grace_s + LEASE_MARGIN_S
            cluster.timers.set(TimerKind.CONTAINER_LOST, container.id, worker.heard_at + wait_s)
        elif container.stopping or group.spec.pool:
            lost.append(container)
        else:
            wait_s = cluster.config.return_grace_s
            cluster.timers.set(TimerKind.CONTAINER_LOST, container.id, cluster.now + wait_s)
    _lose(cluster, lost, reason)
    duplicate_gpus.review(cluster)


def give_up(cluster: Cluster, container: Container) -> None:
    _lose(cluster, [container], f"worker {container.worker} went silent and did not return")


def forget(cluster: Cluster, worker: Worker) -> None:
    if worker.containers or worker.drain:  # one that is away for repair must come back drained
        again = cluster.now + cluster.config.dead_persistence_s
        cluster.timers.set(TimerKind.WORKER_FORGOTTEN, worker.name, again)
        return
    _count(cluster, worker, -1)
    worker_identity.remove(cluster, worker.offer)
    duplicate_gpus.remove(cluster, worker)
    duplicate_gpus.review(cluster)
    cluster.index.forget(worker)
    del cluster.workers[worker.name]
    cluster.effects.workers[worker.name] = None


def _lose(cluster: Cluster, lost: list[Container], reason: str) -> None:
    """One lost worker is one failure for a group, however many of its executors were there."""
    last = {(container.app, container.group): container for container in lost}
    for container in lost:
        if container.outcome is None:
            counts = last[container.app, container.group] is container
            completion.ended(
                cluster, container, Outcome(ContainerState.LOST, reason=reason), counts
            )
