"""One pass: start whatever may start, in turn. `explain` says in words what is decided here.

Room only shrinks during a pass, so what could not start is not asked again. A pass in which
nothing fits looks at each kind of line once, and at no user.
"""

import heapq
import itertools

from ..lifecycle import completion, launching
from ..queues import fair_share
from ..state import Cluster, Group, PendingList, Plan, SchedulingClass
from . import backfill, placement, preemption, rolling_update

WATCHED = 12
"""Of the groups that cannot start, so many of the next in turn, and of the oldest, may claim."""


def schedule(cluster: Cluster) -> None:
    """Passes that order nothing are counted, so that no mistake can keep the master in here."""
    completion.tell_dependants(cluster)
    idle_passes = 0
    while cluster.worth_scheduling and idle_passes < 5:
        rolling_update.reconcile_services(cluster)
        cluster.worth_scheduling, before = False, (len(cluster.effects.orders), cluster.placements)
        backfill.review(cluster)
        if cluster.pending:
            _Pass(cluster).run()
        completion.tell_dependants(cluster)
        idle_passes += (len(cluster.effects.orders), cluster.placements) == before


def plan_for(cluster: Cluster, group: Group) -> Plan:
    return placement.plan(cluster, group, backfill.let_in(cluster, group))


class _Pass:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._hopeful = dict.fromkeys(cluster.classes)
        self._owners = [owner.pending_list for owner in cluster.reservations if owner.pending_list]
        self._passed_over: dict[PendingList, None] = {}
        self._oldest: list[PendingList] | None = None

    def run(self) -> None:
        cluster = self._cluster
        self._sift()
        self._reclaim()
        if self._hopeful or self._owners:
            turns = fair_share.FairShareOrder(cluster, cluster.pending)
            while (self._hopeful or self._owners) and (pending_list := turns.first()):
                if pending_list in self._owners or (
                    pending_list.scheduling_class in self._hopeful and self._allowed(pending_list)
                ):
                    if not self._serve(pending_list):
                        self._owners = [each for each in self._owners if each != pending_list]
                        turns.drop(pending_list)
                        self._sift()
                else:
                    turns.drop(pending_list)
                    self._passed_over[pending_list] = None
            self._reclaim()

    def _head(self, pending_list: PendingList) -> Group:
        return self._cluster.pending[pending_list][0]

    def _allowed(self, pending_list: PendingList) -> bool:
        return not backfill.over_limit(self._cluster, self._head(pending_list))

    def _sift(self) -> None:
        """The lines of one kind fit alike, but for one that has claimed, and so is let in."""
        cluster, fits = self._cluster, dict[object, bool]()
        claiming = {owner.pending_list for owner in cluster.reservations}

        def fit(pending_list: PendingList) -> bool:
            let_in, kind = (
                backfill.let_in(cluster, self._head(pending_list)),
                pending_list.scheduling_class,
            )
            if (key := (kind.shape, kind.width, kind.apart, frozenset(let_in))) not in fits:
                fits[key] = bool(placement.plan(cluster, self._head(pending_list), let_in))
            return fits[key]

        def ordinary(kind: SchedulingClass) -> PendingList | None:
            return next(
                (
                    pending_list
                    for pending_list in cluster.classes.get(kind, ())
                    if pending_list not in claiming
                ),
                None,
            )

        self._hopeful = {
            k: None for k in self._hopeful if (pending_list := ordinary(k)) and fit(pending_list)
        }
        self._owners = [
            x for x in self._owners if x in cluster.pending and fit(x) and self._allowed(x)
        ]

    def _reclaim(self) -> None:
        cluster = self._cluster
        if cluster.queues and cluster.preemptible:
            short = {
                q
                for q in cluster.queues
                if fair_share.within_guarantee(cluster, cluster.held, q, 1)
            }
            kinds = (k for k in cluster.classes if k.queue in short and k not in self._hopeful)
            stuck = [
                pending_list
                for k in kinds
                for pending_list in cluster.classes[k]
                if pending_list not in self._owners
            ]
            preemption.reclaim_guarantees(cluster, stuck)

    def _serve(self, first: PendingList) -> bool:
        """Starts one group: that line's, unless a claim comes before it. False if it cannot."""
        cluster, group, passed_over = self._cluster, self._head(first), self._passed_over
        self._owners = [
            pending_list for pending_list in self._owners if pending_list in cluster.pending
        ]
        for owner in cluster.reservations:
            if owner.pending_list in self._owners and not backfill.outranks(cluster, group, owner):
                group, passed_over = self._head(owner.pending_list), {}
                break
        pending_list = group.pending_list
        if not (plan := _within_limits(cluster, group, plan_for(cluster, group))):
            self._owners = [each for each in self._owners if each != pending_list]
            if pending_list == first:
                self._passed_over[first] = None
            return pending_list != first
        overtaken = self._overtaken(group, passed_over)
        for head in overtaken:
            if backfill.consider(cluster, head, head.pending_list == next(iter(passed_over), None)):
                return True  # what was planned may have just been held back
        backfill.note_overtaking(overtaken, group, [worker for worker, _ in plan])
        if group in cluster.reservations:
            cluster.drop_reservation(group)
            self._owners = [each for each in self._owners if each != pending_list]
        if any(worker.held_back for worker, _ in plan):  # whom that claim lets in may have changed
            cluster.worth_scheduling = True
        cluster.driver_turn += group.is_driver
        launching.launch(cluster, group, plan)
        return True

    def _overtaken(self, group: Group, passed_over: dict[PendingList, None]) -> list[Group]:
        cluster, lines = self._cluster, self._cluster.pending
        if self._oldest is None:
            stuck = (
                x for k, alike in cluster.classes.items() if k not in self._hopeful for x in alike
            )
            self._oldest = heapq.nsmallest(
                WATCHED, stuck, key=lambda pending_list: lines[pending_list][0].app.id
            )
        heads = [lines[x][0] for x in itertools.islice(passed_over, WATCHED) if x in lines]
        for pending_list in self._oldest:
            head = (
                lines[pending_list][0]
                if pending_list in lines and pending_list not in self._owners
                else group
            )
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
