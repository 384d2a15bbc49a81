"""One pass: start whatever may start, in turn. `explain` says in words what is decided here."""

from collections.abc import Iterable

from gpuyard.master.core import claims, drivers, launching, placement, policy, preemption, sharing
from gpuyard.master.core.placement import Plan
from gpuyard.master.core.state import Cluster, Group, Line


def schedule(cluster: Cluster) -> None:
    """Passes that order nothing are counted, so that no mistake can keep the master in here."""
    policy.tell_dependants(cluster)
    idle_passes = 0
    while cluster.worth_scheduling and idle_passes < 3:
        cluster.worth_scheduling, orders = False, len(cluster.effects.orders)
        _one_pass(cluster)
        policy.tell_dependants(cluster)
        idle_passes += len(cluster.effects.orders) == orders


def over_limit(cluster: Cluster, group: Group, gpus: int | None = None) -> str | None:
    """Why a group may not start, even where there is room."""
    gpus = sharing.least_gpus(group) if gpus is None else gpus
    limited = sharing.over_limit(cluster, group.app, gpus, group.preemptible)
    return limited or (drivers.over_limit(cluster, group) if group.is_driver else None)


def plan_for(cluster: Cluster, group: Group) -> Plan:
    return placement.plan(cluster, group, claims.let_in(cluster, group))


def _one_pass(cluster: Cluster) -> None:
    """Room only shrinks during a pass, so a line that did not fit is not asked again."""
    claims.review(cluster)
    misfits: dict[Line, None] = {}
    hopeful = _sift(cluster, cluster.lines, misfits)
    _reclaim_guarantees(cluster, misfits)
    while hopeful := {line: None for line in hopeful if line in cluster.lines}:
        line, passed_over = _next_line(cluster, hopeful, misfits)
        group = cluster.lines[line][0]
        plan = _within_limits(cluster, group, plan_for(cluster, group))
        if not plan:
            hopeful = _sift(cluster, hopeful, misfits)
            hopeful.pop(line, None)
            continue
        waiting = [cluster.lines[each][0] for each in misfits if each in cluster.lines]
        if any(claims.consider(cluster, misfit, misfit is passed_over) for misfit in waiting):
            continue  # what was planned may have just been held back
        for misfit in waiting:
            claims.note_overtaking(misfit, group, [node for node, _ in plan])
        claims.drop(cluster, group)
        if any(node.held_back for node, _ in plan):  # whom that claim lets in may have changed
            cluster.worth_scheduling = True
        cluster.driver_turn += group.is_driver
        launching.launch(cluster, group, plan)
    _reclaim_guarantees(cluster, misfits)


def _sift(cluster: Cluster, lines: Iterable[Line], misfits: dict[Line, None]) -> dict[Line, None]:
    """Returns the lines that could start now, and adds to `misfits` those that lack only room."""
    hopeful: dict[Line, None] = {}
    fits: dict[object, bool] = {}
    for line in lines:
        group = cluster.lines[line][0]
        if over_limit(cluster, group):
            claims.drop(cluster, group)
            continue
        let_in = claims.let_in(cluster, group)
        if (key := (line.shape, line.width, line.apart, frozenset(let_in))) not in fits:
            fits[key] = bool(placement.plan(cluster, group, let_in))
        (hopeful if fits[key] else misfits)[line] = None
    return hopeful


def _next_line(
    cluster: Cluster, hopeful: dict[Line, None], misfits: dict[Line, None]
) -> tuple[Line, Group | None]:
    """The line to serve, and the group whose turn it would be if that fitted."""
    for group in cluster.claims:
        if group.line in hopeful and cluster.lines[group.line][0] is group:
            return group.line, None
    passed_over = None
    for line in sharing.in_turn(cluster, [*hopeful, *(m for m in misfits if m in cluster.lines)]):
        if line in hopeful:
            return line, passed_over
        passed_over = passed_over or cluster.lines[line][0]
    raise AssertionError("every hopeful line is in the order")


def _within_limits(cluster: Cluster, group: Group, plan: Plan) -> Plan:
    while plan and over_limit(cluster, group, sum(allocation.gpus for _, allocation in plan)):
        plan = [] if group.spec.gang else plan[:-1]
    return plan


def _reclaim_guarantees(cluster: Cluster, misfits: dict[Line, None]) -> None:
    if not cluster.queues:
        return
    coming: dict[str, int] = {}
    for line in list(sharing.in_turn(cluster, (line for line in misfits if line in cluster.lines))):
        for group in cluster.lines.get(line, [])[:64]:
            more = coming.get(line.queue, 0) + group.width * group.spec.ask.gpus
            if not sharing.within_guarantee(cluster, line.queue, more):
                break
            coming[line.queue] = more
            claim = cluster.claims.get(group)
            if not (claim and claim.by_right):
                preemption.reclaim(cluster, group)
                if group not in cluster.claims:
                    break
