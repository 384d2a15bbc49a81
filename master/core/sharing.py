"""Whose turn it is, and what a queue allows. Fair share only orders work; it idles no GPU."""

import math
from collections.abc import Iterable, Iterator

from gpuyard.master.core import demand
from gpuyard.master.core.records import Account, Container
from gpuyard.master.core.state import App, Cluster, Group, Held, Line, Usage
from gpuyard.model.devices import GPU
from gpuyard.model.spec import describe_amount
from gpuyard.model.units import WHOLE

TURN_S = 600.0
"""A GPU that is held counts as this much use in advance, so users alternate as GPUs come free."""


def charge(cluster: Cluster, app: App, container: Container, sign: int) -> None:
    """Counts a container's GPUs in, or out."""
    if container.worker is None or not (shares := container.allocation.gpus):
        return
    user, queue = app.record.user, app.record.queue
    cluster.held.add(app.record, sign * shares, container.preemptible)
    if sign < 0 and container.started_at is not None:
        period = container.started_at, container.ended_at or cluster.wall
        cluster.effects.usage.append(Usage(user, queue, shares, *period))


def update_account(cluster: Cluster, user: str) -> None:
    """Call before what the user holds changes."""
    account = Account(decayed_use_s(cluster, user), cluster.wall)
    cluster.accounts[user] = cluster.effects.accounts[user] = account


def decayed_use_s(cluster: Cluster, user: str) -> float:
    if (account := cluster.accounts.get(user)) is None:
        return 0.0
    mean_life_s = cluster.config.half_life_s / math.log(2)
    gone = -math.expm1(-max(0, cluster.wall - account.at) / mean_life_s)
    return account.used_s * (1 - gone) + cluster.held.by_user[user] / WHOLE * mean_life_s * gone


def guarantee(cluster: Cluster, queue: str) -> int:
    return cluster.queue(queue).guarantee.of(cluster.capacity, up=False)


def within_guarantee(cluster: Cluster, held: Held, queue: str, more: int) -> bool:
    return more > 0 and held.by_queue[queue] + more <= guarantee(cluster, queue)


def in_turn(cluster: Cluster, lines: Iterable[Line]) -> Iterator[Line]:
    """Queues furthest below their guarantee first; then users by their recent use; then age.

    Priority decides which of a queue's lines comes forward, and counts for nothing between queues.
    """
    turns: dict[str, float] = {}

    def turn(line: Line) -> tuple[float, tuple[int, str]]:
        if line.user not in turns:
            held_s = cluster.held.by_user[line.user] / WHOLE * TURN_S
            turns[line.user] = decayed_use_s(cluster, line.user) + held_s
        return turns[line.user], demand.age(cluster.lines[line][0])

    def fullness(queue: str) -> float:
        promised = guarantee(cluster, queue)
        return min(1, cluster.held.by_queue[queue] / promised) if promised else 1

    queues: dict[str, list[Line]] = {}
    for line in sorted(lines, key=lambda line: (-line.priority, turn(line)), reverse=True):
        queues.setdefault(line.queue, []).append(line)
    while queues:
        queue = min(queues, key=lambda name: (fullness(name), turn(queues[name][-1])))
        yield queues[queue].pop()
        if not queues[queue]:
            del queues[queue]


def most_firmly(cluster: Cluster, held: Held, queue: str) -> int | None:
    """What a queue may hold that cannot be taken back: all but the other queues' guarantees."""
    if not any(guarantee(cluster, name) for name in cluster.queues if name != queue):
        return None
    spoken_for = sum(
        max(guarantee(cluster, name), held.firmly[name])
        for name in (cluster.queues.keys() | held.firmly.keys()) - {queue}
    )
    return max(guarantee(cluster, queue), cluster.capacity - spoken_for)


def over_limit(cluster: Cluster, held: Held, app: App, more: int, preemptible: bool) -> str | None:
    """Why the application's queue does not allow `more` GPU shares on top of `held`."""
    if not (more and cluster.queues):
        return None
    name, user = app.record.queue, app.record.user
    queue = cluster.queue(name)

    def over(used: int, limit: int | None, what: str) -> str | None:
        if limit is None or used + more <= limit:
            return None
        if more > limit:
            return f"{what} {describe_amount(GPU, limit)}, which is less than it needs"
        return f"{what} {describe_amount(GPU, limit)}, with {used / WHOLE:g} in use"

    ceiling = queue.ceiling and queue.ceiling.of(cluster.capacity)
    user_limit = queue.user_limit and queue.user_limit.of(cluster.capacity)
    firm_limit = None if preemptible else most_firmly(cluster, held, name)
    others = "only --preemptible work may borrow other queues' guarantees, which leave"
    return (
        over(held.by_queue[name], ceiling, f"queue {name} has a ceiling of")
        or over(held.by_queue_and_user[name, user], user_limit, f"queue {name} allows {user}")
        or over(held.firmly[name], firm_limit, f"{others} queue {name}")
    )


def least_gpus(cluster: Cluster, group: Group) -> int:
    """What one start takes at least. A request by memory takes the least of the largest cards."""
    ask = group.spec.ask
    if not ask.gpu_memory_mib:
        return group.width * ask.gpus
    sizes = (
        sum(sorted(share for _, share in want.options)[: want.needed])
        for kind in cluster.index.kinds
        if not isinstance(wants := kind.wants(ask), str)
        for want in wants
        if want.resource == GPU
    )
    return group.width * min(sizes, default=1)
