"""Where a waiting group will fit first, and by when, as far as time limits tell."""

import itertools
import math
from collections.abc import Iterable

from gpuyard.model.spec import DRIVER
from gpuyard.model.states import WorkerState

from ..records import Container
from ..resources.fit import shortfall
from ..resources.selection import choose_workers
from ..resources.worker import Worker
from ..state import Cluster, Group
from ..timers import TimerKind
from . import driver_limits

SPARE_CANDIDATES = 32


def came_later(container: Container, group: Group) -> bool:
    return container.turn > group.waiting_from


def blocked_by_older(worker: Worker, group: Group) -> bool:
    later = {c.id for c in worker.containers.values() if came_later(c, group)}
    free = worker.free_beside(
        held for holder, held in worker.holdings.items() if holder not in later
    )
    return worker.pick(free, group.shape) is None


def ends_by(cluster: Cluster, container: Container) -> float:
    """On the core's clock, grace period included. Infinite for work with no time limit."""
    app = cluster.apps[container.app]
    if container.stop_grace_s is not None:
        return cluster.now + container.stop_grace_s
    if (limit_s := app.spec.time_limit_s) is None:
        return math.inf
    driver = app.groups.get(DRIVER)
    timed = next(iter(driver.live), "") if driver else container.id
    due = cluster.timers.get(TimerKind.CONTAINER_TIME_UP, timed)
    due = due or cluster.timers.get(TimerKind.APP_TIME_UP, app.id) or cluster.now + limit_s
    return due + app.spec.stopping.grace_s


def free_by(cluster: Cluster, worker: Worker, group: Group) -> float:
    """When this worker is sure to have room for one of the group's containers."""
    ends = dict.fromkeys(worker.holdings, math.inf)
    ends |= {container.id: ends_by(cluster, container) for container in worker.containers.values()}
    for when in sorted({cluster.now, *ends.values()} - {math.inf}):
        staying = (worker.holdings[holder] for holder, end in ends.items() if end > when)
        if worker.pick(worker.free_beside(staying), group.shape) is not None:
            return when
    return math.inf


def could_ever_hold(cluster: Cluster, worker: Worker, group: Group) -> bool:
    fits = (
        worker.state is WorkerState.ALIVE
        and worker.pick(worker.free_beside(()), group.shape) is not None
    )
    return fits and driver_limits.could_go(cluster, group, worker)


def candidates(cluster: Cluster, group: Group) -> list[Worker]:
    """Its own claimed workers, and the unclaimed ones that are nearest to holding it."""
    ask, reservation = group.spec.ask, cluster.reservations.get(group)
    others: Iterable[Worker]
    if group.shape.host_id:
        others = cluster.workers_on(group.shape.host_id)
    else:
        suitable = (b for b in cluster.index.buckets() if b.free.hardware.suits(ask))
        others = (
            worker
            for b in sorted(suitable, key=lambda b: shortfall(b.free, ask))
            for worker in b.workers
        )
    workers = itertools.chain(
        reservation.workers if reservation else (), (n for n in others if not n.held_back)
    )
    able = (worker for worker in workers if could_ever_hold(cluster, worker, group))
    return list(itertools.islice(able, 2 * group.width + SPARE_CANDIDATES))


def soonest(cluster: Cluster, group: Group) -> tuple[float, list[Worker]]:
    """The workers that will have room first, and by when, if time limits tell."""
    ask, reservation = group.spec.ask, cluster.reservations.get(group)
    own = set(reservation.workers if reservation else ())

    def nearness(worker: Worker) -> tuple[float, bool, float, bool, str]:
        when, lacking = free_by(cluster, worker, group), shortfall(worker.free, ask)
        return when, blocked_by_older(worker, group), lacking, worker not in own, worker.name

    ranked = sorted(map(nearness, candidates(cluster, group)))
    chosen = choose_workers(((cluster.workers[n], when) for when, *_, n in ranked), group.width)
    return max(chosen.values(), default=math.inf), list(chosen)
