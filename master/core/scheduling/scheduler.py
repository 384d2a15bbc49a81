"""One pass: start whatever may start, in turn. `explain` says in words what is decided here.

Room only shrinks during a pass, so what could not start is not asked again. A pass in which
nothing fits looks at each kind of line once, and at no user.
"""

import heapq
import itertools

from ..lifecycle import completion, launching
from ..queues import fair_share
from ..state import Cluster, Group, Kind, Line, Plan
from . import backfill, placement, preemption, rolling_update

WATCHED = 12
"""Of the groups that cannot start, so many of the next in turn, and of the oldest, may claim."""


def schedule(cluster: Cluster) -> None:
    """Passes that order nothing are counted, so that no mistake can keep the master in here."""
    completion.tell_dependants(cluster)
    idle_passes = 0
    while cluster.worth_scheduling and idle_passes < 5:
        rolling_update.steer_all(cluster)
        cluster.worth_scheduling, before = False, (len(cluster.effects.orders), cluster.turns)
        backfill.review(cluster)
        if cluster.lines:
            _Pass(cluster).run()
        completion.tell_dependants(cluster)
        idle_passes += (len(cluster.effects.orders), cluster.turns) == before


def plan_for(cluster: Cluster, group: Group) -> Plan:
    return placement.plan(cluster, group, backfill.let_in(cluster, group))


class _Pass:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._hopeful = dict.fromkeys(cluster.kinds)
        self._owners = [owner.line for owner in cluster.claims if owner.line]
        self._passed_over: dict[Line, None] = {}
        self._oldest: list[Line] | None = None

    def run(self) -> None:
        cluster = self._cluster
        self._sift()
        self._reclaim()
        if self._hopeful or self._owners:
            turns = fair_share.Turns(cluster, cluster.lines)
            while (self._hopeful or self._owners) and (line := turns.first()):
                if line in self._owners or (line.kind in self._hopeful and self._allowed(line)):
                    if not self._serve(line):
                        self._owners = [each for each in self._owners if each != line]
                        turns.drop(line)
                        self._sift()
                else:
                    turns.drop(line)
                    self._passed_over[line] = None
            self._reclaim()

    def _head(self, line: Line) -> Group:
        return self._cluster.lines[line][0]

    def _allowed(self, line: Line) -> bool:
        return not backfill.over_limit(self._cluster, self._head(line))

    def _sift(self) -> None:
        """The lines of one kind fit alike, but for one that has claimed, and so is let in."""
        cluster, fits = self._cluster, dict[object, bool]()
        claiming = {owner.line for owner in cluster.claims}

        def fit(line: Line) -> bool:
            let_in, kind = backfill.let_in(cluster, self._head(line)), line.kind
            if (key := (kind.shape, kind.width, kind.apart, frozenset(let_in))) not in fits:
                fits[key] = bool(placement.plan(cluster, self._head(line), let_in))
            return fits[key]

        def ordinary(kind: Kind) -> Line | None:
            return next(
                (line for line in cluster.kinds.get(kind, ()) if line not in claiming), None
            )

        self._hopeful = {k: None for k in self._hopeful if (line := ordinary(k)) and fit(line)}
        self._owners = [
            x for x in self._owners if x in cluster.lines and fit(x) and self._allowed(x)
        ]

    def _reclaim(self) -> None:
        cluster = self._cluster
        if cluster.queues and cluster.preemptible:
            short = {
                q
                for q in cluster.queues
                if fair_share.within_guarantee(cluster, cluster.held, q, 1)
            }
            kinds = (k for k in cluster.kinds if k.queue in short and k not in self._hopeful)
            stuck = [line for k in kinds for line in cluster.kinds[k] if line not in self._owners]
            preemption.reclaim_guarantees(cluster, stuck)

    def _serve(self, first: Line) -> bool:
        """Starts one group: that line's, unless a claim comes before it. False if it cannot."""
        cluster, group, passed_over = self._cluster, self._head(first), self._passed_over
        self._owners = [line for line in self._owners if line in cluster.lines]
        for owner in cluster.claims:
            if owner.line in self._owners and not backfill.outranks(cluster, group, owner):
                group, passed_over = self._head(owner.line), {}
                break
        line = group.line
        if not (plan := _within_limits(cluster, group, plan_for(cluster, group))):
            self._owners = [each for each in self._owners if each != line]
            if line == first:
                self._passed_over[first] = None
            return line != first
        overtaken = self._overtaken(group, passed_over)
        for head in overtaken:
            if backfill.consider(cluster, head, head.line == next(iter(passed_over), None)):
                return True  # what was planned may have just been held back
        backfill.note_overtaking(overtaken, group, [node for node, _ in plan])
        if group in cluster.claims:
            cluster.drop_claim(group)
            self._owners = [each for each in self._owners if each != line]
        if any(node.held_back for node, _ in plan):  # whom that claim lets in may have changed
            cluster.worth_scheduling = True
        cluster.driver_turn += group.is_driver
        launching.launch(cluster, group, plan)
        return True

    def _overtaken(self, group: Group, passed_over: dict[Line, None]) -> list[Group]:
        cluster, lines = self._cluster, self._cluster.lines
        if self._oldest is None:
            stuck = (
                x for k, alike in cluster.kinds.items() if k not in self._hopeful for x in alike
            )
            self._oldest = heapq.nsmallest(WATCHED, stuck, key=lambda line: lines[line][0].app.id)
        heads = [lines[x][0] for x in itertools.islice(passed_over, WATCHED) if x in lines]
        for line in self._oldest:
            head = lines[line][0] if line in lines and line not in self._owners else group
            if (
                head.app.id < group.app.id
                and head not in heads
                and not backfill.outranks(cluster, group, head)
            ):
                heads.append(head)
        return heads


def _within_limits(cluster: Cluster, group: Group, plan: Plan) -> Plan:
    while plan and backfill.over_limit(cluster, group, sum(held.gpus for _, held in plan)):
        plan = [] if group.spec.gang else plan[:-1]
    return plan
