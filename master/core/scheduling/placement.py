"""Which workers get a group's next containers, and how large those are."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from gpuyard.model.states import WorkerState

from ..queues import pending
from ..resources.fit import FreeResources, Picks
from ..resources.fragmentation import Cost
from ..resources.selection import choose_workers
from ..resources.worker import Worker
from ..state import Cluster, Group, Plan
from . import driver_limits

Fit = tuple[Cost, Worker, Picks]

_SPARK_ORDER: dict[str, Callable[[FreeResources], int]] = {
    "CORES_FREE": lambda free: free.millicores,
    "MEMORY_FREE": lambda free: free.memory_mib,
    "WORKER_ID": lambda free: 0,
}


def plan(cluster: Cluster, group: Group, let_in: set[Worker]) -> Plan:
    """One turn's worth. `let_in` has the workers on which it may use what is held back."""
    config, ask = cluster.config, group.spec.ask
    fits: Iterable[Fit] = fitting(cluster, group, let_in)
    if group.is_driver:
        fits = (fit for fit in fits if driver_limits.leaves_room(cluster, group, fit[1], fit[2]))
    if group.is_driver and group.spec.program and config.spread_drivers is not None:
        fits = sorted(fits, key=lambda fit: fit[1].name)
        if config.spread_drivers and fits:
            fits = [fits[cluster.driver_turn % len(fits)]]
    elif config.spark:
        policy = config.spark.policy
        value = _SPARK_ORDER[policy.removesuffix("_DESC").removesuffix("_ASC")]
        descending = policy.endswith("_DESC")
        fits = sorted(fits, key=lambda fit: (value(fit[1].free), fit[1].name), reverse=descending)
    if group.spec.prefer:
        named = filter(None, map(cluster.workers.get, dict.fromkeys(group.spec.prefer)))
        preferred = _one_by_one(cluster, group, named, let_in)
        if group.spec.gang:  # Its other ranks go wherever they fit.
            others = (fit for fit in fits if fit[1].name not in group.spec.prefer)
            fits = itertools.chain(preferred, others)
        else:
            fits = preferred or fits
    if group.spec.grows or (config.spark and not group.spec.gang):
        spread = config.spark.spread if config.spark else True
        return _in_steps(group, [worker for _, worker, _ in fits], let_in, spread)
    chosen = choose_workers(((worker, picks) for _, worker, picks in fits), group.width)
    return [(worker, worker.allocation(ask, picks)) for worker, picks in chosen.items()]


def fitting(cluster: Cluster, group: Group, let_in: set[Worker]) -> Iterator[Fit]:
    """Every worker with room for one container, those on which it strands the least GPU first."""
    shape = group.shape
    indexed: Iterable[Fit] = ()
    if shape.host_id is None:
        indexed = cluster.index.fitting(shape.ask)
        if let_in or shape.unfit:
            indexed = (fit for fit in indexed if fit[1] not in let_in and not fit[1].bars(shape))
    apart = let_in if shape.host_id is None else cluster.workers_on(shape.host_id)
    own = _one_by_one(cluster, group, apart, let_in)
    return heapq.merge(own, indexed, key=lambda fit: fit[0]) if own else iter(indexed)


def _one_by_one(
    cluster: Cluster, group: Group, workers: Iterable[Worker], let_in: set[Worker]
) -> list[Fit]:
    shape, found = group.shape, []
    for worker in workers:
        free = worker.free if worker in let_in else worker.unreserved
        if worker.state is WorkerState.ALIVE and (picks := worker.pick(free, shape)) is not None:
            found.append((cluster.index.profile.cost(free, shape.ask, picks), worker, picks))
    return sorted(found, key=lambda fit: (fit[0], fit[1].name))


def _in_steps(group: Group, workers: list[Worker], let_in: set[Worker], spread: bool) -> Plan:
    """Spark's algorithm.

    Cores are handed out in steps: one per worker in each round when spreading, or all that fit on
    a worker before the next. A step is a new container, unless the group grows, where it enlarges
    the one that this pass has put on that worker.
    """
    ask = group.spec.ask
    wanted, budget = pending.missing(group), pending.millicores_left(group)
    if group.progress.elements or group.spec.serving:  # these take turns with other work
        wanted = 1
    rooms = {worker: worker.free if worker in let_in else worker.unreserved for worker in workers}
    planned: Plan = []
    growing: dict[Worker, int] = {}
    places = {worker: worker.max_containers - len(worker.holdings) for worker in workers}

    def take_step(worker: Worker) -> bool:
        nonlocal budget
        free = rooms[worker]
        if min(budget, free.millicores) < ask.millicores:
            return False
        if (at := growing.get(worker)) is not None:
            so_far = planned[at][1]
            planned[at] = worker, replace(so_far, millicores=so_far.millicores + ask.millicores)
            rooms[worker] = free.less(ask.millicores, 0, ())
        elif len(planned) >= wanted or places[worker] <= 0:
            return False
        elif (picks := worker.pick(free, group.shape)) is not None:
            places[worker] -= 1
            if group.spec.grows:
                growing[worker] = len(planned)
            planned.append((worker, worker.allocation(ask, picks)))
            rooms[worker] = free.less(ask.millicores, ask.memory_mib, picks)
        else:
            return False
        budget -= ask.millicores
        return True

    if spread:
        while workers:
            workers = [worker for worker in workers if take_step(worker)]
    else:
        for worker in workers:
            while take_step(worker):
                pass
    return planned
