"""A queue below its guarantee takes GPUs back from preemptible work in queues above theirs.

The victims are those that lose the least: the fewest GPU-seconds since they last started.
"""

from collections import Counter

from gpuyard.master.core import claims, drivers, policy, sharing
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import Container
from gpuyard.master.core.state import Cluster, Group
from gpuyard.model.spec import Policy
from gpuyard.model.states import WorkerState


def reclaim(cluster: Cluster, group: Group) -> None:
    """Stops just enough for `group` to start, and claims the room, or else stops nothing."""
    queue = group.app.record.queue
    surplus = Counter(
        {q: n - sharing.guarantee(cluster, q) for q, n in cluster.held.by_queue.items()}
    )
    if not any(
        surplus[q] > 0 and n > cluster.held.firmly[q] for q, n in cluster.held.by_queue.items()
    ):
        return
    others = (
        claim for claim in cluster.claims.values() if claim.by_right and claim.group is not group
    )
    taken = {node for claim in others for node in claim.nodes}
    nodes = [n for n in cluster.nodes.values() if n.state is WorkerState.ALIVE and n not in taken]
    for container in (c for node in nodes for c in node.containers.values() if c.stopping):
        surplus[cluster.apps[container.app].record.queue] -= container.allocation.gpus
    nodes = [node for node in nodes if drivers.could_go(cluster, group, node)]

    doomed: dict[str, Container] = {}
    chosen: list[Node] = []
    while len(chosen) < group.width:
        found = ((node, _victims(cluster, group, node, doomed, surplus)) for node in nodes)
        options = [(node, victims) for node, victims in found if victims is not None]
        if not options:
            return
        node, victims = min(options, key=lambda option: sum(_loss(cluster, c) for c in option[1]))
        nodes = [other for other, _ in options if other is not node]
        chosen.append(node)
        for fallen in (each for victim in victims for each in _falls_with(cluster, victim)):
            doomed[fallen.id] = fallen
            surplus[cluster.apps[fallen.app].record.queue] -= fallen.allocation.gpus

    claims.stake(cluster, group, chosen, by_right=True)
    reason = f"preempted for application {group.app.id}, whose queue {queue} is below its guarantee"
    for victim in doomed.values():
        if victim.outcome is None and not victim.stopping:
            cluster.audit("master", "preempt", victim.app, reason)
            policy.interrupt(cluster, victim, reason)


def _falls_with(cluster: Cluster, victim: Container) -> list[Container]:
    """A rank takes its gang with it, and a driver its executors."""
    group = cluster.group_of(victim)
    together = group.app.containers.values() if group.spec.policy is Policy.DECIDE else [victim]
    return [container for container in together if not container.stopping]


def _loss(cluster: Cluster, victim: Container) -> float:
    falling = _falls_with(cluster, victim)
    return sum(c.allocation.gpus * (1 + max(0, cluster.wall - c.placed_at)) for c in falling)


def _victims(
    cluster: Cluster, group: Group, node: Node, doomed: dict[str, Container], surplus: Counter[str]
) -> list[Container] | None:
    """The cheapest to stop so that one container fits on this worker, or None if none would do."""
    staying = [c for c in node.containers.values() if not c.stopping and c.id not in doomed]
    fixed = [held for holder, held in node.holdings.items() if holder not in node.containers]

    def fits_without(victims: list[Container]) -> bool:
        gone = {each.id for victim in victims for each in _falls_with(cluster, victim)}
        rest = (container.allocation for container in staying if container.id not in gone)
        return node.pick(node.room_beside([*fixed, *rest]), group.shape) is not None

    def fair_game(container: Container, before: list[Container]) -> bool:
        queue = cluster.apps[container.app].record.queue
        same = (v for v in before if cluster.apps[v.app].record.queue == queue)
        lost = sum(each.allocation.gpus for v in same for each in _falls_with(cluster, v))
        return container.preemptible and surplus[queue] > lost

    def starting_from(victims: list[Container]) -> list[Container] | None:
        for container in cheapest_first:
            if (
                not fits_without(victims)
                and container not in victims
                and fair_game(container, victims)
            ):
                victims.append(container)
        if not fits_without(victims):
            return None
        for container in victims[::-1]:  # a later, larger victim may have made it needless
            if fits_without(fewer := [victim for victim in victims if victim is not container]):
                victims = fewer
        return victims

    cheapest_first = sorted(
        (c for c in staying if fair_game(c, [])), key=lambda c: _loss(cluster, c)
    )
    tries = (starting_from(first) for first in [[], *([c] for c in cheapest_first[:16])])
    found = [victims for victims in tries if victims is not None]
    return min(found, key=lambda victims: sum(_loss(cluster, c) for c in victims), default=None)
