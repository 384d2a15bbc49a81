"""Whose turn it is, and what a queue allows. Fair share only orders work; it idles no GPU."""

import math
from collections.abc import Iterable, Iterator

from gpuyard.master.core import demand
from gpuyard.master.core.records import Account, Container
from gpuyard.master.core.state import App, Cluster, Group, Line, Usage
from gpuyard.model.units import WHOLE

TURN_S = 600.0
"""A GPU that is held counts as this much use in advance, so users alternate as GPUs come free."""


def charge(cluster: Cluster, app: App, container: Container, sign: int) -> None:
    """Counts a container's GPUs in, or out."""
    if container.worker is None or not (shares := container.allocation.gpus):
        return
    user, queue, held = app.record.user, app.record.queue, cluster.held
    held.by_user[user] += sign * shares
    held.by_queue[queue] += sign * shares
    held.by_queue_and_user[queue, user] += sign * shares
    held.firmly[queue] += 0 if container.preemptible else sign * shares
    if sign < 0 and container.started_at is not None:
        cluster.effects.usage.append(Usage(user, queue, shares, container.started_at, cluster.wall))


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
    return cluster.queue(queue).guarantee.of(cluster.capacity)


def within_guarantee(cluster: Cluster, queue: str, more: int) -> bool:
    return more > 0 and cluster.held.by_queue[queue] + more <= guarantee(cluster, queue)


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


def most_firmly(cluster: Cluster, queue: str, idle: bool = False) -> int | None:
    """What a queue may hold that cannot be taken back: all but the other queues' guarantees."""
    if not any(guarantee(cluster, name) for name in cluster.queues if name != queue):
        return None
    spoken_for = sum(
        max(guarantee(cluster, name), 0 if idle else cluster.held.firmly[name])
        for name in (cluster.queues.keys() | cluster.held.firmly.keys()) - {queue}
    )
    return max(guarantee(cluster, queue), cluster.capacity - spoken_for)


def over_limit(
    cluster: Cluster, app: App, more: int, preemptible: bool, alone: bool = False
) -> str | None:
    """Why the application's queue does not allow `more` GPU shares: now, or even `alone`."""
    if not (more and cluster.queues):
        return None
    name, user, held = app.record.queue, app.record.user, cluster.held
    queue = cluster.queue(name)

    def over(used: int, limit: int | None, what: str) -> str | None:
        used = 0 if alone else used
        if limit is None or used + more <= limit:
            return None
        return f"{what} {limit / WHOLE:g} GPUs, with {used / WHOLE:g} in use"

    ceiling = queue.ceiling and queue.ceiling.of(cluster.capacity)
    user_limit = queue.user_limit and queue.user_limit.of(cluster.capacity)
    firm_limit = None if preemptible else most_firmly(cluster, name, idle=alone)
    others = "only --preemptible work may borrow other queues' guarantees, which leave"
    return (
        over(held.by_queue[name], ceiling, f"queue {name} has a ceiling of")
        or over(held.by_queue_and_user[name, user], user_limit, f"queue {name} allows {user}")
        or over(held.firmly[name], firm_limit, f"{others} queue {name}")
    )


def least_gpus(group: Group) -> int:
    """What one start takes at least. A request by memory has no size until it has a card."""
    ask = group.spec.ask
    return group.width * (1 if ask.gpu_memory_mib else ask.gpus)
