"""How a wide job gets its turn while small ones fill the gaps.

Whatever fits may start, until a group that does not fit starves, or time limits say when it could
start. It starves once it has been overtaken enough, and only what overtook it is still in its way:
while older work is, idling GPUs for it would gain nothing. It then claims the workers that are
nearest to holding it. On those, what it needs is held back as it comes free, and nothing else is:
other workers, spare cores and spare GPUs stay in use, and so does the rest for work that is sure
to end in time.

A claim takes all of its workers at once and shares none with another, so claims cannot deadlock.
"""

import itertools
import math
from collections.abc import Iterable

from gpuyard.master.core import drivers, sharing
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import Container
from gpuyard.master.core.room import shortfall
from gpuyard.master.core.state import Claim, Cluster, Group
from gpuyard.master.core.timers import Alarm
from gpuyard.model.spec import DRIVER, Policy
from gpuyard.model.states import WorkerState

OVERTAKEN_LIMIT = 2
"""In multiples of the group's own size. Being no length of time, it suits jobs of any length."""

MAX_CLAIMS = 4
SPARE_CANDIDATES = 32
RECHOOSE_S = 10.0


def note_overtaking(waiting: Group, starter: Group, nodes: Iterable[Node]) -> None:
    mine, theirs = waiting.spec.ask, starter.spec.ask
    same_queue = waiting.app.record.queue == starter.app.record.queue
    if starter.app.id <= waiting.app.id or (same_queue and _outranks(starter, waiting)):
        return
    each = theirs.gpus / mine.gpus if mine.gpus and theirs.gpus else 0
    each = each or theirs.millicores / max(1, mine.millicores)
    useful = sum(not isinstance(node.hardware.wants(mine), str) for node in nodes)
    waiting.overtaken += min(1, min(1, each) * useful / waiting.width)


def _outranks(one: Group, other: Group) -> bool:
    return one.app.record.priority > other.app.record.priority


def _blocked_by_older(node: Node, group: Group) -> bool:
    later = {container.id for container in node.containers.values() if container.app > group.app.id}
    room = node.room_beside(held for holder, held in node.holdings.items() if holder not in later)
    return node.pick(room, group.shape) is None


def _starving(cluster: Cluster, group: Group) -> bool:
    if group.overtaken < OVERTAKEN_LIMIT:
        return False
    group.overtaken = OVERTAKEN_LIMIT - 0.5  # so that every worker is not asked at every start
    clear = (node for node in candidates(cluster, group) if not _blocked_by_older(node, group))
    return sum(1 for _ in clear) >= group.width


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


def _could_ever_hold(cluster: Cluster, node: Node, group: Group) -> bool:
    fits = (
        node.state is WorkerState.ALIVE and node.pick(node.room_beside(()), group.shape) is not None
    )
    return fits and drivers.could_go(cluster, group, node)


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
    nodes = itertools.chain(
        claim.nodes if claim else (), (n for n in others if n.held_back is None)
    )
    able = (node for node in nodes if _could_ever_hold(cluster, node, group))
    return list(itertools.islice(able, 2 * group.width + SPARE_CANDIDATES))


def soonest(cluster: Cluster, group: Group) -> tuple[float, list[Node]]:
    """The workers that will have room first, and by when, if time limits tell."""
    ask, claim = group.spec.ask, cluster.claims.get(group)
    own = set(claim.nodes if claim else ())

    def nearness(node: Node) -> tuple[float, bool, float, bool, str]:
        when, lacking = free_by(cluster, node, group), shortfall(node.room, ask)
        return when, _blocked_by_older(node, group), lacking, node not in own, node.name

    ranked = sorted(map(nearness, candidates(cluster, group)))[: group.width]
    if len(ranked) < group.width:
        return math.inf, []
    return ranked[-1][0], [cluster.nodes[name] for *_, name in ranked]


def stake(cluster: Cluster, group: Group, nodes: list[Node], by_right: bool = False) -> None:
    drop(cluster, group)
    for other in [c for c in cluster.claims.values() if not set(c.nodes).isdisjoint(nodes)]:
        drop(cluster, other.group)
    cluster.claims[group] = Claim(group, nodes, by_right, cluster.now)
    for node in nodes:
        node.hold_back(group.spec.ask)
    cluster.worth_scheduling = True


def drop(cluster: Cluster, group: Group) -> None:
    if claim := cluster.claims.pop(group, None):
        for node in claim.nodes:
            node.hold_back(None)
        cluster.worth_scheduling = True


def consider(cluster: Cluster, group: Group, next_in_turn: bool) -> bool:
    """Later work is about to start while this group does not fit. True if it has claimed."""
    if group in cluster.claims or len(cluster.claims) >= MAX_CLAIMS:
        return False
    hungry = _starving(cluster, group)
    if not (hungry or (next_in_turn and cluster.time_limited)):
        return False
    when, nodes = soonest(cluster, group)
    if nodes and (hungry or when < math.inf):
        stake(cluster, group, nodes)
    return group in cluster.claims


def review(cluster: Cluster) -> None:
    """Drops claims that are moot, and now and then moves the rest to workers that are nearer."""
    for group, claim in list(cluster.claims.items()):
        sound = _clearing_for if claim.by_right else _could_ever_hold
        if group.line is None or not all(sound(cluster, node, group) for node in claim.nodes):
            drop(cluster, group)
            group.overtaken = OVERTAKEN_LIMIT if group.line else 0  # it has not lost its place
            continue
        if not claim.by_right and cluster.now >= claim.chosen_at + RECHOOSE_S:
            claim.chosen_at = cluster.now
            if set(nodes := soonest(cluster, group)[1]) != set(claim.nodes):
                stake(cluster, group, nodes)
        cluster.claims[group].due = None


def _clearing_for(cluster: Cluster, node: Node, group: Group) -> bool:
    leaving = {container.id for container in node.containers.values() if container.stopping}
    room = node.room_beside(held for holder, held in node.holdings.items() if holder not in leaving)
    fits = node.state is WorkerState.ALIVE and node.pick(room, group.shape) is not None
    return fits and drivers.could_go(cluster, group, node)


def let_in(cluster: Cluster, group: Group) -> set[Node]:
    """The claimed workers on which this group may use what is held back."""
    claims = cluster.claims.values()
    return {node for claim in claims if _yields(cluster, claim, group) for node in claim.nodes}


def _yields(cluster: Cluster, claim: Claim, group: Group) -> bool:
    owner, record = claim.group, group.app.record
    if group is owner:
        return True
    if claim.by_right:  # whatever came in would only have to be preempted in its turn
        return False
    if record.queue == owner.app.record.queue:
        if _outranks(group, owner):
            return True
    elif sharing.within_guarantee(cluster, record.queue, sharing.least_gpus(group)):
        return True
    # Something that is in the claim's way may be waiting for this very group.
    first_executor = group.spec.policy is Policy.REPLACE and not group.active
    awaiting = {record.parent, record.id if first_executor else None} - {None}
    if awaiting and any(c.app in awaiting for n in claim.nodes for c in n.containers.values()):
        return True
    if (limit_s := group.app.spec.time_limit_s) is None:
        return False
    if claim.due is None:
        claim.due = max(free_by(cluster, node, owner) for node in claim.nodes)
    return cluster.now + limit_s + group.app.spec.stopping.grace_s <= claim.due < math.inf
