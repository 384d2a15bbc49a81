"""How a wide job gets its turn while small ones fill the gaps.

Whatever fits may start, until a group that does not fit starves, or time limits say when it could
start. It starves once it has been overtaken enough, and only what overtook it is still in its way:
while older work is, idling GPUs for it would gain nothing. It then claims the workers that are
nearest to holding it. On those, what it needs is held back as it comes free, and nothing else is:
other workers, spare cores and spare GPUs stay in use, and so does the rest for work that is sure
to end in time.

Its queue's limits are held back in the same way. While one of those is what stops it, it claims
that alone, and no worker.

A claim takes all of its workers at once and shares none with another, so claims cannot deadlock.
"""

import math
from collections import Counter

from gpuyard.model.states import WorkerState

from ..queues import fair_share
from ..resources.worker import Worker
from ..state import BackfillReservation, Cluster, GpusInUse, Group
from . import driver_limits, start_estimates

OVERTAKEN_LIMIT = 2
"""In multiples of the group's own size. Being no length of time, it suits jobs of any length."""

MAX_CLAIMS = 4
RECHOOSE_S = 10.0
WORKERS_PER_LOOK = 4


def promised(cluster: Cluster, group: Group) -> GpusInUse:
    """What is in use, and what earlier claims have been promised and do not lend to this group."""
    held = cluster.held
    for reservation in cluster.reservations.values():
        if reservation.group is group:
            break
        if not _yields(cluster, reservation, group):
            held = held.bearing_on(group.app.record) if held is cluster.held else held
            gpus = reservation.count * fair_share.least_gpus(cluster, reservation.group)
            held.add(reservation.group.app.record, gpus, reservation.group.preemptible)
    return held


def over_limit(cluster: Cluster, group: Group, gpus: int | None = None) -> str | None:
    """Why a group may not start, even where there is room."""
    if cluster.queues:
        gpus = fair_share.least_gpus(cluster, group) if gpus is None else gpus
        held = promised(cluster, group)
        if why := fair_share.over_limit(cluster, held, group.app, gpus, group.preemptible):
            reserved = held is not cluster.held and not why.hopeless
            return f"{why} or held back for earlier work" if reserved else str(why)
    return driver_limits.over_limit(cluster, group) if group.is_driver else None


def note_overtaking(overtaken: list[Group], starter: Group, workers: list[Worker]) -> None:
    theirs = starter.spec.ask
    for waiting in overtaken:
        mine = waiting.spec.ask
        each = theirs.gpus / mine.gpus if mine.gpus and theirs.gpus else 0
        each = each or theirs.millicores / max(1, mine.millicores)
        useful = sum(worker.hardware.suits(mine) for worker in workers)
        waiting.overtaken += min(1, min(1, each) * useful / waiting.width)


def consider(cluster: Cluster, group: Group, next_in_turn: bool) -> bool:
    """Other work is about to start while this group cannot. True if it has claimed."""
    if len(cluster.reservations) >= MAX_CLAIMS or group in cluster.reservations:
        return False
    overtaken = group.overtaken >= OVERTAKEN_LIMIT
    if cluster.placements < group.consider_from or not (
        overtaken or (next_in_turn and cluster.time_limited)
    ):
        return False
    # Looking is slow, and one start changes little in a large cluster.
    group.consider_from = cluster.placements + len(cluster.workers) // WORKERS_PER_LOOK
    group.overtaken = min(group.overtaken, OVERTAKEN_LIMIT - 0.5) if overtaken else group.overtaken
    if over_limit(cluster, group):
        if overtaken and _limited_by_smaller_work(cluster, group):
            reserve(cluster, group, [])
    else:
        when, workers = start_estimates.soonest(cluster, group)
        starving = overtaken and not any(
            start_estimates.blocked_by_older(worker, group) for worker in workers
        )
        if workers and (starving or when < math.inf):
            reserve(cluster, group, workers)
    return group in cluster.reservations


def _limited_by_smaller_work(cluster: Cluster, group: Group) -> bool:
    """Whether its queue would let it start, but for smaller work that came later."""
    needed, rest = fair_share.least_gpus(cluster, group), GpusInUse()
    for container in (c for worker in cluster.workers.values() for c in worker.containers.values()):
        other = cluster.group_of(container)
        smaller = container.allocation.gpus * other.width < needed
        if not (smaller and start_estimates.came_later(container, group)):
            rest.add(other.app.record, container.allocation.gpus, container.preemptible)
    limited = fair_share.over_limit(cluster, rest, group.app, needed, group.preemptible)
    return not (limited or (group.is_driver and driver_limits.over_limit(cluster, group)))


def reserve(
    cluster: Cluster, group: Group, workers: list[Worker], for_preemption: bool = False
) -> None:
    """A worker is listed once for each container that is to go there."""
    for other in list(cluster.reservations.values()):
        if other.group is group or not set(other.workers).isdisjoint(workers):
            for worker in other.workers:
                worker.hold_back(())
            other.workers = []  # it keeps its place, and `review` finds it others
    count = max(1, len(workers) // group.width)
    cluster.reservations[group] = BackfillReservation(
        group, workers, for_preemption, count, cluster.now
    )
    for worker, times in Counter(workers).items():
        worker.hold_back((group.spec.ask,) * times)
    cluster.worth_scheduling = True


def review(cluster: Cluster) -> None:
    """Drops claims that are moot, and now and then moves the rest to workers that are nearer."""
    for reservation in cluster.reservations.values():
        reservation.due = None
    for group, reservation in list(cluster.reservations.items()):
        if group.pending_list is None or (
            reservation.for_preemption and not _still_clearing(cluster, reservation)
        ):
            cluster.drop_reservation(group)
        elif reservation.for_preemption:
            continue
        elif over_limit(cluster, group):
            if not _limited_by_smaller_work(cluster, group):
                cluster.drop_reservation(group)
            elif reservation.workers:
                reserve(cluster, group, [])
        elif _needs_choosing(cluster, reservation):
            reservation.chosen_at = cluster.now
            if not (workers := start_estimates.soonest(cluster, group)[1]):
                cluster.drop_reservation(group)
                group.overtaken = OVERTAKEN_LIMIT
            elif set(workers) != set(reservation.workers):
                reserve(cluster, group, workers)


def _needs_choosing(cluster: Cluster, reservation: BackfillReservation) -> bool:
    sound = all(
        start_estimates.could_ever_hold(cluster, worker, reservation.group)
        for worker in reservation.workers
    )
    return not (reservation.workers and sound and cluster.now < reservation.chosen_at + RECHOOSE_S)


def _still_clearing(cluster: Cluster, reservation: BackfillReservation) -> bool:
    """If not, it is asked afresh what must make way."""
    group = reservation.group

    def will_fit(worker: Worker) -> bool:
        leaving = {container.id for container in worker.containers.values() if container.stopping}
        free = worker.free_beside(
            v for holder, v in worker.holdings.items() if holder not in leaving
        )
        fits = worker.state is WorkerState.ALIVE and worker.pick(free, group.shape) is not None
        return fits and driver_limits.could_go(cluster, group, worker)

    first = group.pending_list is not None and cluster.pending[group.pending_list][0] is group
    return first and not over_limit(cluster, group) and all(map(will_fit, set(reservation.workers)))


def let_in(cluster: Cluster, group: Group) -> set[Worker]:
    """The claimed workers on which this group may use what is held back."""
    claims = cluster.reservations.values()
    return {
        worker
        for reservation in claims
        if _yields(cluster, reservation, group)
        for worker in reservation.workers
    }


def outranks(cluster: Cluster, group: Group, other: Group) -> bool:
    """By priority within a queue, and between queues by a guarantee."""
    record = group.app.record
    if record.queue == other.app.record.queue:
        return record.priority > other.app.record.priority
    return fair_share.within_guarantee(
        cluster, cluster.held, record.queue, fair_share.least_gpus(cluster, group)
    )


def _yields(cluster: Cluster, reservation: BackfillReservation, group: Group) -> bool:
    owner, record = reservation.group, group.app.record
    if group.pending_list == owner.pending_list:  # an older one may have come back to the front
        return True
    if reservation.for_preemption:  # whatever came in would only have to be preempted in its turn
        return False
    if outranks(cluster, group, owner):
        return True
    # Something that is in the claim's way may be waiting for this very group.
    first_executor = group.spec.pool and not group.active
    awaiting = {record.parent, record.id if first_executor else None} & cluster.apps.keys()
    in_the_way = (
        container.app for worker in reservation.workers for container in worker.containers.values()
    )
    if awaiting and not (reservation.workers and awaiting.isdisjoint(in_the_way)):
        return True
    if (limit_s := group.app.spec.time_limit_s) is None or not reservation.workers:
        return False
    if reservation.due is None:
        reservation.due = max(
            start_estimates.free_by(cluster, worker, owner) for worker in reservation.workers
        )
    return cluster.now + limit_s + group.app.spec.stopping.grace_s <= reservation.due < math.inf
