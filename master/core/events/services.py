"""Applies a service's events: a resize, an update, a stop, or a change in readiness."""

import math

from msgspec.structs import replace

from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.spec import MAX_REPLICAS, REPLICA, GroupSpec
from gpuyard.model.states import AppState, Cause, WorkerState

from ..lifecycle import completion, replicas
from ..queues import admission, pending
from ..records import Container, Verdict
from ..state import App, Cluster, Group
from ..timers import TimerKind
from . import apps

RECHECK_S = 2.0


def _replicas_of(app: App) -> Group:
    if not app.record.service:
        raise GpuyardError(f"application {app.id} is not a service")
    return app.groups[REPLICA]


def resize(cluster: Cluster, app: App, count: int, key: str | None) -> None:
    group = _replicas_of(app)
    rollout, target = group.rollout, count + (group.progress.target or 0) * (key is not None)
    if key in rollout.resizes:
        return
    if not 0 <= target <= MAX_REPLICAS:
        raise BadInput(f"that would make {target:,} replicas; a service has 0 to {MAX_REPLICAS:,}")
    rollout.resizes = (*rollout.resizes[-31:], key) if key else rollout.resizes
    apps.resize(cluster, app, REPLICA, target, ())
    rollout.halted = None


def stop(cluster: Cluster, app: App, by: str) -> None:
    _replicas_of(app)
    if app.record.verdict is None:
        cluster.audit(by, "stop", app.id, app.record.name)
    completion.conclude(cluster, app, Verdict(AppState.FINISHED, 0, f"stopped by {by}"))


def update(cluster: Cluster, app: App, by: str, spec: GroupSpec) -> None:
    spec, before = admission.with_defaults(cluster, spec), app.groups[REPLICA]
    if spec.name != REPLICA or not spec.serving:
        raise BadInput(f"application {app.id} is a service, so its one group is its replicas")
    if app.record.verdict or spec == before.spec:
        return
    group = apps.define_group(cluster, app, spec)
    progress, rollout = group.progress, group.rollout
    if not rollout.updating:
        app.spec, rollout.previous = replace(app.spec, fallback=before.spec), rollout.version
    rollout.latest += 1
    rollout.version, rollout.updating, rollout.halted = rollout.latest, True, None
    progress.failures, rollout.failures_on, rollout.skipped = 0, {}, {}
    rollout.last_failed, group.surge_since = None, math.inf
    cluster.audit(by, "update", app.id, f"{app.record.name}, to version {rollout.version}")
    completion.stop(cluster, [c for c in group.active.values() if not c.ready], reason="updated")
    pending.reconsider(cluster, app)


def readiness_reported(cluster: Cluster, container: Container, ready: bool) -> None:
    group = cluster.group_of(container)
    if ready == container.ready or not group.spec.serving:
        return
    container.ready = ready
    if ready:
        if container.ready_at is None:
            container.ready_at, container.ready_steady = cluster.wall, cluster.now
        cluster.timers.cancel(TimerKind.NOT_READY, container.id)
        group.rollout.skipped.pop(container.worker or "", None)
    else:
        due = cluster.now + group.spec.serving.unready_timeout_s
        cluster.timers.set(TimerKind.NOT_READY, container.id, due)
    cluster.changed(group.app, container)
    pending.reconsider(cluster, group.app)


def not_ready(cluster: Cluster, container: Container) -> None:
    group = cluster.group_of(container)
    if cluster.workers[container.worker or ""].state is not WorkerState.ALIVE:
        # The replica's readiness is unknown while its worker is unreachable.
        cluster.timers.set(TimerKind.NOT_READY, container.id, cluster.now + RECHECK_S)
    elif not container.stopping:
        how = "stopped answering" if container.ready_at else "was not ready in time"
        replicas.failed(cluster, group, container, f"{how} on {container.worker}")
        completion.stop(cluster, [container], reason=f"it {how}", cause=Cause.UNREADY)
        pending.reconsider(cluster, group.app)
