"""One pass: start whatever may start, in turn. `explain` says in words what is decided here."""

from collections.abc import Iterable

from gpuyard.master.core import claims, launching, placement, policy, preemption, services, sharing
from gpuyard.master.core.placement import Plan
from gpuyard.master.core.state import Cluster, Group, Line

Lines = dict[Line, None]
"""A set that keeps its order, so that a run can be repeated."""


def schedule(cluster: Cluster) -> None:
    """Passes that order nothing are counted, so that no mistake can keep the master in here."""
    policy.tell_dependants(cluster)
    idle_passes = 0
    while cluster.worth_scheduling and idle_passes < 5:
        services.steer_all(cluster)
        cluster.worth_scheduling, before = False, (len(cluster.effects.orders), cluster.turns)
        _one_pass(cluster)
        policy.tell_dependants(cluster)
        idle_passes += (len(cluster.effects.orders), cluster.turns) == before


def plan_for(cluster: Cluster, group: Group) -> Plan:
    return placement.plan(cluster, group, claims.let_in(cluster, group))


def _one_pass(cluster: Cluster) -> None:
    """Room only shrinks during a pass, so a line that could not start is not asked again."""
    claims.review(cluster)
    stuck: Lines = {}
    hopeful = _sift(cluster, cluster.lines, stuck)
    preemption.reclaim_guarantees(cluster, stuck)
    while hopeful := {line: None for line in hopeful if line in cluster.lines}:
        line, passed_over = _next_line(cluster, hopeful, stuck)
        group = cluster.lines[line][0]
        plan = _within_limits(cluster, group, plan_for(cluster, group))
        if not plan:
            hopeful = _sift(cluster, hopeful, stuck)
            hopeful.pop(line, None)
            continue
        heads = (cluster.lines[each][0] for each in stuck if each in cluster.lines)
        overtaken = [
            head
            for head in heads
            if head in passed_over
            or (head.app.id < group.app.id and not claims.outranks(cluster, group, head))
        ]
        next_in_turn = next(iter(passed_over), None)
        if any(claims.consider(cluster, head, head is next_in_turn) for head in overtaken):
            continue  # what was planned may have just been held back
        for head in overtaken:
            claims.note_overtaking(head, group, [node for node, _ in plan])
        claims.drop(cluster, group)
        if any(node.held_back for node, _ in plan):  # whom that claim lets in may have changed
            cluster.worth_scheduling = True
        cluster.driver_turn += group.is_driver
        launching.launch(cluster, group, plan)
    preemption.reclaim_guarantees(cluster, stuck)


def _sift(cluster: Cluster, lines: Iterable[Line], stuck: Lines) -> Lines:
    """Returns the lines that could start now, and adds the rest to `stuck`."""
    hopeful: Lines = {}
    fits: dict[object, bool] = {}
    for line in lines:
        group = cluster.lines[line][0]
        let_in = claims.let_in(cluster, group)
        if (key := (line.shape, line.width, line.apart, frozenset(let_in))) not in fits:
            fits[key] = bool(placement.plan(cluster, group, let_in))
        (hopeful if fits[key] and not claims.over_limit(cluster, group) else stuck)[line] = None
    return hopeful


def _next_line(cluster: Cluster, hopeful: Lines, stuck: Lines) -> tuple[Line, dict[Group, None]]:
    """The line to serve, and the groups whose turn would come first if they could start."""
    passed_over: dict[Group, None] = {}
    for line in sharing.in_turn(cluster, [*hopeful, *(s for s in stuck if s in cluster.lines)]):
        head = cluster.lines[line][0]
        if line in hopeful:
            break
        passed_over[head] = None
    for owner in cluster.claims:
        if owner.line in hopeful and not claims.outranks(cluster, head, owner):
            return owner.line, {}
    return line, passed_over


def _within_limits(cluster: Cluster, group: Group, plan: Plan) -> Plan:
    while plan and claims.over_limit(cluster, group, sum(held.gpus for _, held in plan)):
        plan = [] if group.spec.gang else plan[:-1]
    return plan
