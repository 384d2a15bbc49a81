"""Preempts work in queues above their guarantee, to free GPUs for a queue that is below its own.

The victims are the containers that lose the least: the fewest GPU-seconds since they last started.
"""

from collections.abc import Iterable, Iterator

from gpuyard.model.spec import Policy
from gpuyard.model.states import WorkerState

from ..lifecycle import completion
from ..queues import fair_share, pending
from ..records import Container
from ..resources.selection import choose_workers
from ..resources.worker import Worker
from ..state import Cluster, Group, PendingList
from . import backfill, driver_limits

MAX_AT_ONCE = 64
MAX_FIRST_VICTIMS = 16


def reclaim_guarantees(cluster: Cluster, stuck: Iterable[PendingList]) -> None:
    for pending_list in list(fair_share.FairShareOrder(cluster, stuck)):
        waiting = cluster.pending.get(pending_list)
        if waiting and (count := _entitled_to(cluster, waiting)):
            _Search(cluster, waiting[0]).reclaim(count)


def _entitled_to(cluster: Cluster, waiting: list[Group]) -> int:
    """Returns how many starts from this pending list the queue's guarantee and limits allow."""
    head = waiting[0]
    if (reservation := cluster.reservations.get(head)) and reservation.for_preemption:
        return 0
    wanted = sum(pending.missing(group) // group.width for group in waiting[:MAX_AT_ONCE])
    each, held, count = fair_share.least_gpus(cluster, head), backfill.promised(cluster, head), 0
    while count < min(wanted, MAX_AT_ONCE):
        gpus = (count + 1) * each
        within = fair_share.within_guarantee(cluster, held, head.app.record.queue, gpus)
        if not within or backfill.over_limit(cluster, head, gpus):
            break
        count += 1
    return count


class _Search:
    def __init__(self, cluster: Cluster, group: Group) -> None:
        self._cluster, self._group = cluster, group
        self._marked: dict[str, Container] = {}
        self._chosen: list[Worker] = []
        self._surplus = cluster.held.by_queue.copy()  # The shares above each queue's guarantee.
        self._surplus.subtract({q: fair_share.guarantee(cluster, q) for q in self._surplus})

    def reclaim(self, count: int) -> None:
        """Stops just enough work for up to `count` starts, and reserves the workers it ran on."""
        cluster, group = self._cluster, self._group
        for worker in cluster.workers.values():
            for container in (c for c in worker.containers.values() if c.stopping):
                if worker.state is WorkerState.UNKNOWN:  # It may have made room already.
                    return
                self._surplus[self._queue(container)] -= container.allocation.gpus
        preempting = (each for each in cluster.reservations.values() if each.for_preemption)
        taken = {worker for reservation in preempting for worker in reservation.workers}
        alive = (w for w in cluster.workers.values() if w.state is WorkerState.ALIVE)
        workers = [w for w in alive if w not in taken and driver_limits.could_go(cluster, group, w)]
        cheapest = self._cheapest_first(workers)
        starts = range(1 if group.spec.gang else count)
        if not (chosen := [w for _ in starts for w in choose_workers(cheapest, group.width)]):
            return
        backfill.reserve(cluster, group, chosen, for_preemption=True)
        owner = f"application {group.app.id}, as queue {group.app.record.queue}"
        reason = f"preempted for {owner} is below its guarantee"
        for victim in self._marked.values():
            if victim.outcome is None and not victim.stopping:
                cluster.audit("master", "preempt", victim.app, reason)
                own_s = cluster.apps[victim.app].spec.stopping.grace_s
                grace_s = min(own_s, cluster.config.max_grace_s)
                completion.interrupt(cluster, victim, reason, grace_s)

    def _cheapest_first(self, workers: list[Worker]) -> Iterator[tuple[Worker, None]]:
        """Yields a worker for each further container, after marking the victims that it needs.

        A worker's cost is computed again when a victim ran there, or just before it is chosen.
        """
        options = {w: victims for w in workers if (victims := self._victims(w)) is not None}
        while options:
            worker = min(options, key=lambda each: self._loss(options[each]))
            touched = {worker.name}
            if self._victims(worker) == options[worker]:
                self._chosen.append(worker)
                for stopped in self._affected(options[worker]):
                    self._marked[stopped.id] = stopped
                    self._surplus[self._queue(stopped)] -= stopped.allocation.gpus
                    touched.add(stopped.worker or "")
                yield worker, None
            for other in [each for each in options if each.name in touched]:
                used_up = self._group.spec.gang and other in self._chosen
                if used_up or (found := self._victims(other)) is None:
                    del options[other]
                else:
                    options[other] = found

    def _queue(self, container: Container) -> str:
        return self._cluster.apps[container.app].record.queue

    def _affected(self, victims: list[Container]) -> list[Container]:
        """Returns all that stops with the victims: a rank's whole gang, or a driver's executors."""
        stopped: dict[str, Container] = {}
        for victim in victims:
            group = self._cluster.group_of(victim)
            whole = group.spec.policy is Policy.DECIDE
            stopped |= group.app.containers if whole else {victim.id: victim}
        return [c for c in stopped.values() if not c.stopping and c.id not in self._marked]

    def _loss(self, victims: list[Container]) -> float:
        """Returns the work that would be lost. Cores matter only for work that has no GPU."""
        now = self._cluster.wall
        return sum(
            (c.allocation.gpus + c.allocation.millicores) * (1 + max(0, now - c.placed_at))
            for c in self._affected(victims)
        )

    def _fits_without(self, worker: Worker, victims: list[Container]) -> bool:
        """Whether one more container fits on the worker, besides those already planned there."""
        gone = {c.id for c in self._affected(victims)} | self._marked.keys()
        gone |= {container.id for container in worker.containers.values() if container.stopping}
        free, shape = worker.free_without(gone), self._group.shape
        for _ in range(self._chosen.count(worker) + 1):
            if (picks := worker.pick(free, shape)) is None:
                return False
            free = free.less(shape.ask.millicores, shape.ask.memory_mib, picks)
        return True

    def _may_preempt(self, container: Container, before: list[Container]) -> bool:
        if not container.preemptible or container.stopping or container.id in self._marked:
            return False
        queue, affected = self._queue(container), self._affected([container])
        if not any(c.allocation.gpus for c in affected):  # It may hold the cores that GPUs need.
            return True
        lost = sum(c.allocation.gpus for c in self._affected(before) if self._queue(c) == queue)
        return self._surplus[queue] > lost

    def _victims(self, worker: Worker) -> list[Container] | None:
        """Returns the cheapest containers to stop on this worker, or None if none make room."""
        eligible = (c for c in worker.containers.values() if self._may_preempt(c, []))
        cheapest_first = sorted(eligible, key=lambda container: self._loss([container]))
        if not self._fits_without(worker, cheapest_first):
            return None

        def starting_from(victims: list[Container]) -> list[Container] | None:
            for container in cheapest_first:
                if self._fits_without(worker, victims):
                    break
                if container not in victims and self._may_preempt(container, victims):
                    victims.append(container)
            for container in victims[::-1]:  # A later, larger victim may make this one needless.
                if self._fits_without(worker, fewer := [v for v in victims if v is not container]):
                    victims = fewer
            return victims if self._fits_without(worker, victims) else None

        firsts = [[], *([container] for container in cheapest_first[1:MAX_FIRST_VICTIMS])]
        found = [victims for victims in map(starting_from, firsts) if victims is not None]
        return min(found, key=self._loss, default=None)
