"""A service: replicas that are replaced when they end, or do not answer.

An update starts one new replica beside the old, and stops an old one once the new is ready. Where
there is no room for the extra one, an old one makes way, but never the last that answers. If a
new one never gets ready the update halts, and replacements are again of the version before.
"""

import math

from msgspec.structs import replace

from gpuyard.master.core import admission, apps, demand, policy, replicas
from gpuyard.master.core.records import Container, Verdict
from gpuyard.master.core.state import App, Cluster, Group
from gpuyard.master.core.timers import Alarm
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.spec import REPLICA, GroupSpec
from gpuyard.model.states import AppState, Cause, WorkerState

AWAIT_ROOM_S = 2.0


def stop(cluster: Cluster, app: App, by: str) -> None:
    if not app.record.service:
        raise GpuyardError(f"application {app.id} is not a service; `gpuyard kill` ends it")
    if app.record.verdict is None:
        cluster.audit(by, "stop", app.id, app.record.name)
    policy.conclude(cluster, app, Verdict(AppState.FINISHED, 0, f"stopped by {by}"))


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
    cluster.audit(by, "update", app.id, f"{app.record.name}, to version {rollout.version}")
    policy.stop(cluster, [c for c in group.active.values() if not c.ready], reason="updated")
    demand.reconsider(cluster, app)


def heard(cluster: Cluster, container: Container, ready: bool) -> None:
    group = cluster.group_of(container)
    if ready == container.ready or not group.spec.serving:
        return
    container.ready = ready
    if ready:
        container.was_ready = True
        cluster.timers.cancel(Alarm.NOT_READY, container.id)
        group.rollout.skipped.pop(container.worker or "", None)
    else:
        due = cluster.now + group.spec.serving.unready_timeout_s
        cluster.timers.set(Alarm.NOT_READY, container.id, due)
    cluster.changed(group.app, container)
    demand.reconsider(cluster, group.app)


def not_ready(cluster: Cluster, container: Container) -> None:
    group = cluster.group_of(container)
    if cluster.nodes[container.worker or ""].state is not WorkerState.ALIVE:  # so nobody knows
        cluster.timers.set(Alarm.NOT_READY, container.id, cluster.now + AWAIT_ROOM_S)
    elif not container.stopping:
        how = "stopped answering" if container.was_ready else "was not ready in time"
        replicas.failed(cluster, group, container, f"{how} on {container.worker}")
        policy.stop(cluster, [container], reason=f"it {how}", cause=Cause.UNREADY)
        demand.reconsider(cluster, group.app)


def steer_all(cluster: Cluster) -> None:
    while cluster.unsteered:
        app, _ = cluster.unsteered.popitem()
        if not app.record.verdict:
            _steer(cluster, app.groups[REPLICA])
            demand.reconsider(cluster, app)
            cluster.unsteered.pop(app, None)


def _steer(cluster: Cluster, group: Group) -> None:
    rollout, target = group.rollout, group.progress.target or 0
    version = rollout.version

    def old() -> list[Container]:
        return [c for c in group.active.values() if rollout.updating and c.version != version]

    def starting() -> bool:
        return any(not c.ready and c.version == version for c in group.active.values())

    if rollout.halted:
        halted = [c for c in group.active.values() if c.version > version and not c.was_ready]
        policy.stop(cluster, halted, reason="its update was halted")
    while (excess := len(group.active) - target - bool(old() and starting())) > 0:
        policy.stop(cluster, _least_needed(group)[:excess], reason="it is not needed any more")

    group.surge = bool(old()) and not starting() and len(group.active) >= target
    wake_at = replicas.next_retry(cluster, group)
    if not group.surge or len(group.live) > len(group.active):
        group.make_room_at = math.inf
    elif cluster.now < group.make_room_at:
        group.make_room_at = min(group.make_room_at, cluster.now + AWAIT_ROOM_S)
        wake_at = min(wake_at, group.make_room_at)
    elif any(c.ready for c in _least_needed(group)[1:]):
        policy.stop(cluster, _least_needed(group)[:1], reason="it makes room for an update")
        group.surge, group.make_room_at = False, math.inf
    cluster.timers.set(Alarm.SERVICE_DUE, group.app.id, wake_at)

    if rollout.updating and not (old() or starting()) and len(group.active) >= target:
        rollout.updating, group.app.spec = False, replace(group.app.spec, fallback=None)
        cluster.effects.specs.add(group.app.id)
        cluster.changed(group.app)


def _least_needed(group: Group) -> list[Container]:
    """The unready first, then those of another version, then the youngest."""
    version = group.rollout.version
    return sorted(group.active.values(), key=lambda c: (c.ready, c.version == version, -c.serial))
