"""Events that come from users and their drivers."""

from collections.abc import Collection

from msgspec.structs import replace

from gpuyard.master.core import admission, containers, demand, policy
from gpuyard.master.core.records import AppRecord, Progress, Shape, Verdict
from gpuyard.master.core.state import App, Cluster, Group
from gpuyard.master.core.timers import Alarm
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.spec import DRIVER, AppSpec, GroupSpec, Policy
from gpuyard.model.states import AppState, Transition

REATTACH_S = 3.0
"""How long a client-mode driver whose connection closed has to open another."""

MAX_GROUPS = 64


def submit(cluster: Cluster, user: str, key: str, spec: AppSpec) -> App:
    spec = replace(spec, groups=tuple(admission.with_defaults(cluster, g) for g in spec.groups))
    deciders = [group for group in spec.groups if group.policy is not Policy.REPLACE]
    expected = [group for group in deciders if bool(group.program) != bool(spec.attachment)]
    if deciders != expected or len(deciders) > 1 or not (deciders or spec.attachment):
        raise BadInput("an application needs either one main program or a client-mode driver")

    shapes = {group.name: Shape(group.ask) for group in spec.groups}
    own, warnings = None, list[str]()
    if spec.attachment and deciders:
        name, ask = deciders[0].name, deciders[0].ask
        shapes[name], own, warnings = admission.locate_driver(cluster, ask, spec.attachment)
    if not spec.wait_for_workers:
        placed = {name: shape for name, shape in shapes.items() if not (own and shape.host_id)}
        admission.refuse_impossible(cluster, placed)

    cluster.last_app_id += 1
    history = [Transition(AppState.NEW, cluster.wall)]
    record = AppRecord(cluster.last_app_id, user, key, spec.name, spec.queue, history)
    record.warnings = tuple(warnings)
    app = cluster.apps[record.id] = App(record, spec)
    # One transaction saves all of these, and nobody hears of the application before it commits.
    for state in (AppState.NEW_SAVING, AppState.SUBMITTED, AppState.ACCEPTED):
        cluster.move(app, state)
    cluster.effects.specs.add(app.id)
    cluster.audit(user, "submit", app.id, spec.name)
    for group in spec.groups:
        _install(app, group, shapes[group.name])
    if own:
        driver = containers.create(cluster, app.groups[deciders[0].name], None, own)
        containers.started(cluster, driver, None)
    elif spec.attachment and not deciders:
        cluster.move(app, AppState.RUNNING)
    for installed in app.groups.values():
        demand.reconsider(cluster, installed)
    return app


def _install(app: App, spec: GroupSpec, shape: Shape) -> Group:
    progress = app.record.groups[spec.name] = Progress(spec.count, among=shape.among)
    group = app.groups[spec.name] = Group(app, spec, progress, shape)
    return group


def kill(cluster: Cluster, app: App, by: str, grace_s: float | None = None) -> None:
    if app.record.verdict is None:
        cluster.audit(by, "kill", app.id, app.record.name)
    policy.conclude(cluster, app, Verdict(AppState.KILLED, reason=f"killed by {by}"), grace_s)


def finish(cluster: Cluster, app: App, exit_code: int, reason: str | None = None) -> None:
    """A client-mode driver says that it is done."""
    if app.spec.attachment is None:
        raise GpuyardError(f"application {app.id} runs on the cluster, and ends when it exits")
    if exit_code == 0:
        verdict = Verdict(AppState.FINISHED, 0)
    else:
        reason = reason or f"the driver exited with code {exit_code}"
        verdict = Verdict(AppState.FAILED, exit_code, reason)
    policy.conclude(cluster, app, verdict)


def attached(cluster: Cluster, app: App) -> None:
    cluster.timers.cancel(Alarm.DRIVER_GONE, app.id)


def detached(cluster: Cluster, app: App, patience_s: float = REATTACH_S) -> None:
    if app.record.verdict is None:
        cluster.timers.set(Alarm.DRIVER_GONE, app.id, cluster.now + patience_s)


def driver_gone(cluster: Cluster, app: App) -> None:
    assert app.spec.attachment
    reason = f"its client-mode driver on {app.spec.attachment.host} died or lost its connection"
    policy.conclude(cluster, app, Verdict(AppState.FAILED, reason=reason))
    # Nobody is left to tell the driver's own processes, so a grace period would be idle time.
    policy.stop(cluster, app, [c for c in app.containers.values() if c.group == DRIVER], grace_s=0)


def set_group(cluster: Cluster, app: App, spec: GroupSpec) -> None:
    spec = admission.with_defaults(cluster, spec)
    old = app.groups.get(spec.name)
    if app.record.verdict or (old and old.spec == spec):
        return
    if spec.policy is not Policy.REPLACE or (old and old.spec.policy is not Policy.REPLACE):
        raise GpuyardError(f"group {spec.name} would decide how the application ends; it is fixed")
    if not old and len(app.groups) >= MAX_GROUPS:
        raise GpuyardError(f"an application has at most {MAX_GROUPS} groups")
    shape = Shape(spec.ask)
    if not app.spec.wait_for_workers:
        beside = {
            name: group.shape
            for name, group in app.groups.items()
            if group.spec.policy is not Policy.REPLACE
            and any(container.worker for container in group.active.values())
        }
        admission.refuse_impossible(cluster, beside | {spec.name: shape})
    if old:
        resize(cluster, app, spec.name, 0, set(old.active))
        cluster.timers.cancel(Alarm.BACKOFF_OVER, old.key)
    group = _install(app, spec, shape)
    app.spec = replace(app.spec, groups=tuple(each.spec for each in app.groups.values()))
    cluster.effects.specs.add(app.id)
    cluster.changed(app)
    demand.reconsider(cluster, group)


def resize(cluster: Cluster, app: App, name: str, count: int, release: Collection[str]) -> None:
    group = app.groups.get(name)
    if group is None or group.spec.policy is not Policy.REPLACE:
        raise GpuyardError(f"application {app.id} has no group {name} that can be resized")
    group.progress.target = count
    policy.stop(cluster, app, [c for c in group.active.values() if c.id in release])
    cluster.worth_scheduling = True
    cluster.changed(app)
    demand.reconsider(cluster, group)
