"""A queue below its guarantee takes GPUs back from preemptible work in queues above theirs.

The victims are those that lose the least: the fewest GPU-seconds since they last started.
"""

from collections import Counter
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
        if pending_list in cluster.pending and (
            count := _entitled_to(cluster, cluster.pending[pending_list])
        ):
            _Search(cluster, cluster.pending[pending_list][0]).reclaim(count)


def _entitled_to(cluster: Cluster, pending_list: list[Group]) -> int:
    """How many starts from this line its queue's guarantee and limits have room for."""
    head = pending_list[0]
    if (reservation := cluster.reservations.get(head)) and reservation.for_preemption:
        return 0
    wanted = sum(pending.missing(group) // group.width for group in pending_list[:MAX_AT_ONCE])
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
        self._doomed: dict[str, Container] = {}
        self._chosen: list[Worker] = []
        in_use = cluster.held.by_queue
        self._surplus = Counter(
            {q: n - fair_share.guarantee(cluster, q) for q, n in in_use.items()}
        )

    def reclaim(self, count: int) -> None:
        """Stops just enough for up to `count` starts, and claims the room; or stops nothing."""
        cluster, group = self._cluster, self._group
        for worker in cluster.workers.values():
            for container in (c for c in worker.containers.values() if c.stopping):
                if worker.state is WorkerState.UNKNOWN:  # the room may be on its way already
                    return
                self._surplus[self._queue(container)] -= container.allocation.gpus
        taken = {
            worker
            for reservation in cluster.reservations.values()
            if reservation.for_preemption
            for worker in reservation.workers
        }
        alive = (n for n in cluster.workers.values() if n.state is WorkerState.ALIVE)
        workers = [n for n in alive if n not in taken and driver_limits.could_go(cluster, group, n)]
        cheapest = self._cheapest_first(workers)
        starts = [
            choose_workers(cheapest, group.width) for _ in range(1 if group.spec.gang else count)
        ]
        if not (chosen := [worker for start in starts for worker in start]):
            return
        backfill.reserve(cluster, group, chosen, for_preemption=True)
        owner = f"application {group.app.id}, as queue {group.app.record.queue}"
        reason = f"preempted for {owner} is below its guarantee"
        for victim in self._doomed.values():
            if victim.outcome is None and not victim.stopping:
                cluster.audit("master", "preempt", victim.app, reason)
                own_s = cluster.apps[victim.app].spec.stopping.grace_s
                completion.interrupt(
                    cluster, victim, reason, min(own_s, cluster.config.max_grace_s)
                )

    def _cheapest_first(self, workers: list[Worker]) -> Iterator[tuple[Worker, None]]:
        """Yields a worker for each further container, after marking the victims that it needs.

        A worker's cost is computed again when a victim ran there, or just before it is chosen.
        """
        options = {
            worker: found for worker in workers if (found := self._victims(worker)) is not None
        }
        while options:
            worker = min(options, key=lambda each: self._loss(options[each]))
            touched = {worker.name}
            if self._victims(worker) == options[worker]:
                self._chosen.append(worker)
                for fallen in self._falling(options[worker]):
                    self._doomed[fallen.id] = fallen
                    self._surplus[self._queue(fallen)] -= fallen.allocation.gpus
                    touched.add(fallen.worker or "")
                yield worker, None
            for other in [each for each in options if each.name in touched]:
                used_up = self._group.spec.gang and other in self._chosen
                if used_up or (found := self._victims(other)) is None:
                    del options[other]
                else:
                    options[other] = found

    def _queue(self, container: Container) -> str:
        return self._cluster.apps[container.app].record.queue

    def _falling(self, victims: list[Container]) -> list[Container]:
        """A rank takes its gang with it, and a driver its executors."""
        fallen: dict[str, Container] = {}
        for victim in victims:
            group = self._cluster.group_of(victim)
            whole = group.spec.policy is Policy.DECIDE
            fallen |= group.app.containers if whole else {victim.id: victim}
        return [c for c in fallen.values() if not c.stopping and c.id not in self._doomed]

    def _loss(self, victims: list[Container]) -> float:
        """Cores only tell apart work that has no GPU."""
        now = self._cluster.wall
        return sum(
            (c.allocation.gpus + c.allocation.millicores) * (1 + max(0, now - c.placed_at))
            for c in self._falling(victims)
        )

    def _fits_without(self, worker: Worker, victims: list[Container]) -> bool:
        """Whether one more fits there, besides those already chosen."""
        gone = {c.id for c in self._falling(victims)} | self._doomed.keys()
        gone |= {container.id for container in worker.containers.values() if container.stopping}
        free = worker.free_beside(
            held for holder, held in worker.holdings.items() if holder not in gone
        )
        shape = self._group.shape
        for _ in range(self._chosen.count(worker) + 1):
            if (picks := worker.pick(free, shape)) is None:
                return False
            free = free.less(shape.ask.millicores, shape.ask.memory_mib, picks)
        return True

    def _fair_game(self, container: Container, before: list[Container]) -> bool:
        if not container.preemptible or container.stopping or container.id in self._doomed:
            return False
        queue, falling = self._queue(container), self._falling([container])
        if not any(
            each.allocation.gpus for each in falling
        ):  # it may hold the cores that GPUs need
            return True
        lost = sum(c.allocation.gpus for c in self._falling(before) if self._queue(c) == queue)
        return self._surplus[queue] > lost

    def _victims(self, worker: Worker) -> list[Container] | None:
        """The cheapest to stop on this worker, or None if none would do."""
        eligible = (c for c in worker.containers.values() if self._fair_game(c, []))
        cheapest_first = sorted(eligible, key=lambda container: self._loss([container]))
        if not self._fits_without(worker, cheapest_first):
            return None

        def starting_from(victims: list[Container]) -> list[Container] | None:
            for container in cheapest_first:
                if self._fits_without(worker, victims):
                    break
                if container not in victims and self._fair_game(container, victims):
                    victims.append(container)
            for container in victims[::-1]:  # a later, larger victim may have made it needless
                if self._fits_without(worker, fewer := [v for v in victims if v is not container]):
                    victims = fewer
            return victims if self._fits_without(worker, victims) else None

        firsts = [[], *([container] for container in cheapest_first[1:MAX_FIRST_VICTIMS])]
        found = [victims for victims in map(starting_from, firsts) if victims is not None]
        return min(found, key=self._loss, default=None)
