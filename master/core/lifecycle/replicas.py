"""What a replica's end means for its service, which never gives up."""

import math

from msgspec.structs import replace

from gpuyard.model.states import Cause, ContainerState, Outcome

from ..queues import admission, pending
from ..records import Container, Skip
from ..state import Cluster, Group

STEADY_S = 60  # a replica that lasted this long starts the count of failures afresh
FAILURES_TO_AVOID = 3
AVOID_S = 600
STRAY_RETRY_S = 15


def ended(cluster: Cluster, group: Group, container: Container, outcome: Outcome, how: str) -> None:
    if outcome.cause is Cause.PORT_TAKEN:
        _skip(cluster, group, container, outcome.reason or "its port is taken", STRAY_RETRY_S)
    elif not container.stopping and outcome.state not in (
        ContainerState.WITHDRAWN,
        ContainerState.LOST,
    ):
        failed(cluster, group, container, how)


def failed(cluster: Cluster, group: Group, container: Container, how: str) -> None:
    app, progress, rollout = group.app, group.progress, group.rollout
    cluster.changed(app)
    progress.last_failure, rollout.last_failed = f"replica {container.id} {how}", container.id
    if rollout.updating and container.version == rollout.version:
        end_update(cluster, group, progress.last_failure)
        return
    lasted = container.ready_at and cluster.wall - container.ready_at > STEADY_S
    if lasted or cluster.wall - progress.failed_at > AVOID_S + _ready_timeout_s(group):
        progress.failures, rollout.failures_on = 0, {}
    progress.failures, progress.failed_at = progress.failures + 1, cluster.wall
    if progress.failures > 1:
        pending.back_off(cluster, group, progress.failures - 2)
    if progress.failures == FAILURES_TO_AVOID:
        cluster.note(f"service {app.record.name} keeps failing: {progress.last_failure}", True)

    worker_name, serving = container.worker or "", group.spec.serving
    count = rollout.failures_on[worker_name] = rollout.failures_on.get(worker_name, 0) + 1
    if serving and serving.avoid_failing and count >= FAILURES_TO_AVOID:
        elsewhere = replace(
            group.shape, unfit=frozenset({*pending.barred(cluster, group), worker_name})
        )
        if admission.could_hold(cluster, elsewhere, alive=True):
            _skip(cluster, group, container, f"{count} replicas in a row failed there", AVOID_S)


def end_update(cluster: Cluster, group: Group, halted: str | None = None) -> None:
    app, rollout = group.app, group.rollout
    assert app.spec.fallback
    rollout.updating, rollout.halted, group.surge = False, halted, False
    if halted:
        rollout.version, group.spec = rollout.previous, app.spec.fallback
        group.shape = replace(group.shape, ask=group.spec.ask)
        cluster.drop_reservation(group)
        cluster.note(f"the update of service {app.record.name} halted: {halted}", warning=True)
    app.spec = replace(app.spec, groups=(group.spec,), fallback=None)
    cluster.effects.specs.add(app.id)
    cluster.changed(app)


def _ready_timeout_s(group: Group) -> float:
    return group.spec.serving.ready_timeout_s if group.spec.serving else 0


def _skip(cluster: Cluster, group: Group, container: Container, why: str, for_s: float) -> None:
    group.rollout.skipped[container.worker or ""] = Skip(why, cluster.wall + for_s)


def next_retry(cluster: Cluster, group: Group) -> float:
    """When a skipped worker may next be tried. It stays in view for a while after that."""
    skipped = group.rollout.skipped
    for worker_name in [
        name for name, skip in skipped.items() if skip.until + AVOID_S <= cluster.wall
    ]:
        del skipped[worker_name]
        cluster.changed(group.app)
    for worker_name, skip in skipped.items():
        if skip.until > cluster.wall + AVOID_S:  # The wall clock has been set back.
            skipped[worker_name] = Skip(skip.why, cluster.wall + AVOID_S)
            cluster.changed(group.app)
    waits = (skip.until - cluster.wall for skip in skipped.values())
    return cluster.now + min((s if s > 0 else s + AVOID_S for s in waits), default=math.inf) + 0.001
