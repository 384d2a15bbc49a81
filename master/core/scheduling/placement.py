"""Which workers get a group's next containers, and how large those are."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from gpuyard.model.states import WorkerState

from ..queues import pending
from ..resources.fit import Picks, Room
from ..resources.fragmentation import Cost
from ..resources.worker import Node
from ..state import Cluster, Group, Plan
from . import driver_limits

Fit = tuple[Cost, Node, Picks]

_SPARK_ORDER: dict[str, Callable[[Room], int]] = {
    "CORES_FREE": lambda room: room.millicores,
    "MEMORY_FREE": lambda room: room.memory_mib,
    "WORKER_ID": lambda room: 0,
}


def plan(cluster: Cluster, group: Group, let_in: set[Node]) -> Plan:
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
        fits = sorted(fits, key=lambda fit: (value(fit[1].room), fit[1].name), reverse=descending)
    if group.spec.prefer:
        named = filter(None, map(cluster.nodes.get, dict.fromkeys(group.spec.prefer)))
        preferred = _one_by_one(cluster, group, named, let_in)
        if group.spec.gang:  # Its other ranks go wherever they fit.
            others = (fit for fit in fits if fit[1].name not in group.spec.prefer)
            fits = itertools.chain(preferred, others)
        else:
            fits = preferred or fits
    if group.spec.grows or (config.spark and not group.spec.gang):
        spread = config.spark.spread if config.spark else True
        return _in_steps(group, [node for _, node, _ in fits], let_in, spread)
    chosen = list(itertools.islice(fits, group.width))
    if len(chosen) < group.width:
        return []
    return [(node, node.allocation(ask, picks)) for _, node, picks in chosen]


def fitting(cluster: Cluster, group: Group, let_in: set[Node]) -> Iterator[Fit]:
    """Every worker with room for one container, those on which it strands the least GPU first."""
    shape = group.shape
    indexed: Iterable[Fit] = ()
    if shape.host_id is None:
        indexed = cluster.index.fitting(shape.ask)
        if let_in or shape.unfit:
            indexed = (fit for fit in indexed if fit[1] not in let_in and not fit[1].bars(shape))
    apart = let_in if shape.host_id is None else cluster.nodes_on(shape.host_id)
    own = _one_by_one(cluster, group, apart, let_in)
    return heapq.merge(own, indexed, key=lambda fit: fit[0]) if own else iter(indexed)


def _one_by_one(
    cluster: Cluster, group: Group, nodes: Iterable[Node], let_in: set[Node]
) -> list[Fit]:
    shape, found = group.shape, []
    for node in nodes:
        room = node.room if node in let_in else node.open_room
        if node.state is WorkerState.ALIVE and (picks := node.pick(room, shape)) is not None:
            found.append((cluster.index.appetite.cost(room, shape.ask, picks), node, picks))
    return sorted(found, key=lambda fit: (fit[0], fit[1].name))


def _in_steps(group: Group, nodes: list[Node], let_in: set[Node], spread: bool) -> Plan:
    """Spark's algorithm.

    Cores are handed out in steps: one per worker in each round when spreading, or all that fit on
    a worker before the next. A step is a new container, unless the group grows, where it enlarges
    the one that this pass has put on that worker.
    """
    ask = group.spec.ask
    wanted, budget = pending.missing(group), pending.millicores_left(group)
    if group.progress.elements or group.spec.serving:  # these take turns with other work
        wanted = 1
    rooms = {node: node.room if node in let_in else node.open_room for node in nodes}
    planned: Plan = []
    growing: dict[Node, int] = {}
    places = {node: node.max_containers - len(node.holdings) for node in nodes}

    def take_step(node: Node) -> bool:
        nonlocal budget
        room = rooms[node]
        if min(budget, room.millicores) < ask.millicores:
            return False
        if (at := growing.get(node)) is not None:
            so_far = planned[at][1]
            planned[at] = node, replace(so_far, millicores=so_far.millicores + ask.millicores)
            rooms[node] = room.less(ask.millicores, 0, ())
        elif len(planned) >= wanted or places[node] <= 0:
            return False
        elif (picks := node.pick(room, group.shape)) is not None:
            places[node] -= 1
            if group.spec.grows:
                growing[node] = len(planned)
            planned.append((node, node.allocation(ask, picks)))
            rooms[node] = room.less(ask.millicores, ask.memory_mib, picks)
        else:
            return False
        budget -= ask.millicores
        return True

    if spread:
        while nodes:
            nodes = [node for node in nodes if take_step(node)]
    else:
        for node in nodes:
            while take_step(node):
                pass
    return planned
