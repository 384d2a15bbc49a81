"""Where a waiting group will fit first, and by when, as far as time limits tell."""

import itertools
import math
from collections.abc import Iterable

from gpuyard.model.spec import DRIVER
from gpuyard.model.states import WorkerState

from ..records import Container
from ..resources.fit import shortfall
from ..resources.worker import Node
from ..state import Cluster, Group
from ..timers import Alarm
from . import driver_limits

SPARE_CANDIDATES = 32


def came_later(container: Container, group: Group) -> bool:
    return container.turn > group.waiting_from


def blocked_by_older(node: Node, group: Group) -> bool:
    later = {c.id for c in node.containers.values() if came_later(c, group)}
    room = node.room_beside(held for holder, held in node.holdings.items() if holder not in later)
    return node.pick(room, group.shape) is None


def ends_by(cluster: Cluster, container: Container) -> float:
    """On the core's clock, grace period included. Infinite for work with no time limit."""
    app = cluster.apps[container.app]
    if container.stop_grace_s is not None:
        return cluster.now + container.stop_grace_s
    if (limit_s := app.spec.time_limit_s) is None:
        return math.inf
    driver = app.groups.get(DRIVER)
    timed = next(iter(driver.live), "") if driver else container.id
    due = cluster.timers.get(Alarm.CONTAINER_TIME_UP, timed)
    due = due or cluster.timers.get(Alarm.APP_TIME_UP, app.id) or cluster.now + limit_s
    return due + app.spec.stopping.grace_s


def free_by(cluster: Cluster, node: Node, group: Group) -> float:
    """When this worker is sure to have room for one of the group's containers."""
    ends = dict.fromkeys(node.holdings, math.inf)
    ends |= {container.id: ends_by(cluster, container) for container in node.containers.values()}
    for when in sorted({cluster.now, *ends.values()} - {math.inf}):
        staying = (node.holdings[holder] for holder, end in ends.items() if end > when)
        if node.pick(node.room_beside(staying), group.shape) is not None:
            return when
    return math.inf


def could_ever_hold(cluster: Cluster, node: Node, group: Group) -> bool:
    fits = (
        node.state is WorkerState.ALIVE and node.pick(node.room_beside(()), group.shape) is not None
    )
    return fits and driver_limits.could_go(cluster, group, node)


def candidates(cluster: Cluster, group: Group) -> list[Node]:
    """Its own claimed workers, and the unclaimed ones that are nearest to holding it."""
    ask, claim = group.spec.ask, cluster.claims.get(group)
    others: Iterable[Node]
    if group.shape.host_id:
        others = cluster.nodes_on(group.shape.host_id)
    else:
        suitable = (
            b for b in cluster.index.buckets() if not isinstance(b.room.hardware.wants(ask), str)
        )
        others = (
            node for b in sorted(suitable, key=lambda b: shortfall(b.room, ask)) for node in b.nodes
        )
    nodes = itertools.chain(claim.nodes if claim else (), (n for n in others if not n.held_back))
    able = (node for node in nodes if could_ever_hold(cluster, node, group))
    return list(itertools.islice(able, 2 * group.width + SPARE_CANDIDATES))


def soonest(cluster: Cluster, group: Group) -> tuple[float, list[Node]]:
    """The workers that will have room first, and by when, if time limits tell."""
    ask, claim = group.spec.ask, cluster.claims.get(group)
    own = set(claim.nodes if claim else ())

    def nearness(node: Node) -> tuple[float, bool, float, bool, str]:
        when, lacking = free_by(cluster, node, group), shortfall(node.room, ask)
        return when, blocked_by_older(node, group), lacking, node not in own, node.name

    ranked = sorted(map(nearness, candidates(cluster, group)))[: group.width]
    if len(ranked) < group.width:
        return math.inf, []
    return ranked[-1][0], [cluster.nodes[name] for *_, name in ranked]
