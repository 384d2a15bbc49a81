"""Orders waiting work by fair share, and checks the queues' limits."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuyard.model.devices import GPU
from gpuyard.model.spec import describe_amount
from gpuyard.model.units import WHOLE

from ..records import Account, Container
from ..resources.fit import Obstacle
from ..state import App, Cluster, GpusInUse, Group, PendingList, Usage

ADVANCE_S = (
    600.0  # Each GPU in use counts as this much extra use, so users alternate as GPUs come free.
)
_Place = tuple[int, float, int, str]  # The negated priority, recent use, app id and group name.


def charge(cluster: Cluster, app: App, container: Container, sign: int) -> None:
    """Adds a container's GPUs to those in use if `sign` is 1, or removes them if it is -1."""
    if container.worker is None or not (shares := container.allocation.gpus):
        return
    user, queue = app.record.user, app.record.queue
    cluster.held.add(app.record, sign * shares, container.preemptible)
    if sign < 0 and container.started_at is not None:
        period = container.started_at, container.ended_at or cluster.wall
        cluster.effects.usage.append(Usage(user, queue, shares, *period))


def update_account(cluster: Cluster, user: str) -> None:
    """Brings the user's account up to date. Call this before the user's GPUs in use change."""
    account = Account(decayed_use_s(cluster, user), cluster.wall)
    cluster.accounts[user] = cluster.effects.accounts[user] = account


def decayed_use_s(cluster: Cluster, user: str) -> float:
    if (account := cluster.accounts.get(user)) is None:
        return 0.0
    mean_life_s = cluster.config.half_life_s / math.log(2)
    decayed = -math.expm1(-max(0, cluster.wall - account.at) / mean_life_s)
    return (
        account.used_s * (1 - decayed) + cluster.held.by_user[user] / WHOLE * mean_life_s * decayed
    )


def guarantee(cluster: Cluster, queue: str) -> int:
    return cluster.queue(queue).guarantee.of(cluster.capacity, up=False)


def within_guarantee(cluster: Cluster, held: GpusInUse, queue: str, more: int) -> bool:
    return more > 0 and held.by_queue[queue] + more <= guarantee(cluster, queue)


class FairShareOrder:
    """Orders pending lists: queues furthest below their guarantee, then least recent use, then age.

    Priority comes first within a queue, and has no effect between queues. Starting work can only
    move a list backwards, so a list's place is corrected only when the list reaches the front.
    """

    def __init__(self, cluster: Cluster, lists: Iterable[PendingList]) -> None:
        self._cluster = cluster
        self._used_s: dict[str, float] = {}
        self._queues: dict[str, list[tuple[_Place, PendingList]]] = {}
        for each in lists:
            heap = self._queues.setdefault(each.scheduling_class.queue, [])
            heap.append((self._place(each), each))
        for heap in self._queues.values():
            heapq.heapify(heap)

    def _place(self, pending_list: PendingList) -> _Place:
        cluster, user = self._cluster, pending_list.user
        if user not in self._used_s:
            self._used_s[user] = decayed_use_s(cluster, user)
        head = cluster.pending[pending_list][0]
        used_s = self._used_s[user] + cluster.held.by_user[user] * (ADVANCE_S / WHOLE)
        return -pending_list.scheduling_class.priority, used_s, head.app.id, head.spec.name

    def _front(self, queue: str) -> tuple[float, tuple[float, int, str], PendingList] | None:
        heap, cluster = self._queues[queue], self._cluster
        while heap:
            place, pending_list = heap[0]
            if pending_list not in cluster.pending:
                heapq.heappop(heap)
            elif (now := self._place(pending_list)) != place:
                heapq.heapreplace(heap, (now, pending_list))
            else:
                promised = guarantee(cluster, queue) if len(self._queues) > 1 else 0
                fulfilled = min(1, cluster.held.by_queue[queue] / promised) if promised else 1
                return fulfilled, place[1:], pending_list
        return None

    def first(self) -> PendingList | None:
        front = min(filter(None, map(self._front, self._queues)), default=None)
        return front[2] if front else None

    def drop(self, first: PendingList) -> None:
        heapq.heappop(self._queues[first.scheduling_class.queue])

    def __iter__(self) -> Iterator[PendingList]:
        while pending_list := self.first():
            self.drop(pending_list)
            yield pending_list


def non_preemptible_limit(cluster: Cluster, held: GpusInUse, queue: str) -> int | None:
    """Limits a queue's non-preemptible work to what the other queues' guarantees leave."""
    if not any(guarantee(cluster, name) for name in cluster.queues if name != queue):
        return None
    committed = sum(
        max(guarantee(cluster, name), held.non_preemptible[name])
        for name in (cluster.queues.keys() | held.non_preemptible.keys()) - {queue}
    )
    return max(guarantee(cluster, queue), cluster.capacity - committed)


class OverLimit(NamedTuple):
    rule: str
    limit: int
    used: int
    never_fits: bool  # The application alone needs more than the limit.

    def __str__(self) -> str:
        in_use = f"with {self.used / WHOLE:g} in use"
        how = "which is less than it needs" if self.never_fits else in_use
        return f"{self.rule} {describe_amount(GPU, self.limit)}, {how}"


def over_limit(
    cluster: Cluster, held: GpusInUse, app: App, more: int, preemptible: bool
) -> OverLimit | None:
    """Returns why the application's queue does not allow `more` GPU shares on top of `held`."""
    if not (more and cluster.queues):
        return None
    name, user = app.record.queue, app.record.user
    queue = cluster.queue(name)

    def over(used: int, limit: int | None, rule: str) -> OverLimit | None:
        if limit is None or used + more <= limit:
            return None
        return OverLimit(rule, limit, used, never_fits=more > limit)

    ceiling = queue.ceiling and queue.ceiling.of(cluster.capacity)
    user_limit = queue.user_limit and queue.user_limit.of(cluster.capacity)
    firm_limit = None if preemptible else non_preemptible_limit(cluster, held, name)
    others = "only --preemptible work may borrow other queues' guarantees, which leave"
    return (
        over(held.by_queue[name], ceiling, f"queue {name} has a ceiling of")
        or over(held.by_queue_and_user[name, user], user_limit, f"queue {name} allows {user}")
        or over(held.non_preemptible[name], firm_limit, f"{others} queue {name}")
    )


def least_gpus(cluster: Cluster, group: Group) -> int:
    """Returns the fewest GPU shares that one start takes. That varies by card for --gpu-memory."""
    ask = group.spec.ask
    if not ask.gpu_memory_mib:
        return group.width * ask.gpus
    sizes = (
        sum(sorted(share for _, share in need.options)[: need.needed])
        for hardware in cluster.index.hardware_counts
        if not isinstance(needs := hardware.needs(ask), Obstacle)
        for need in needs
        if need.resource == GPU
    )
    return group.width * min(sizes, default=1)
