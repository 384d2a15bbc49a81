"""What a container's end means for its application, and how an application ends."""

from gpuyard.master.core import admission, containers, demand
from gpuyard.master.core.records import Container, Verdict
from gpuyard.master.core.state import App, Cluster, Group
from gpuyard.master.core.timers import Alarm
from gpuyard.model import keys
from gpuyard.model.spec import Policy
from gpuyard.model.states import AppState, ContainerState, Outcome
from gpuyard.model.units import plural

STEADY_DRIVER_S = 5  # as in Spark: a supervised run this long resets the back-off
STEADY_POOL_S = 600  # executors' failures this far apart are not in a row
MAX_BACKOFF_S = 60


def conclude(cluster: Cluster, app: App, verdict: Verdict, grace_s: float | None = None) -> None:
    """Ends an application as soon as its processes are gone. The first verdict stands."""
    if app.record.verdict is None:
        app.record.verdict = verdict
        cluster.changed(app)
        cluster.timers.cancel(Alarm.DRIVER_GONE, app.id)
        for group in app.groups.values():
            cluster.timers.cancel(Alarm.BACKOFF_OVER, group.key)
            demand.reconsider(cluster, group)
    stop(cluster, app, list(app.containers.values()), grace_s)
    _settle(cluster, app)


def stop(cluster: Cluster, app: App, doomed: list[Container], grace_s: float | None = None) -> None:
    for container in doomed:
        containers.stop(cluster, container, app.spec.grace_s if grace_s is None else grace_s)
        if containers.beyond_reach(cluster, container):
            containers.end(cluster, container, _as_told(app, container, _UNREACHABLE))


_UNREACHABLE = Outcome(ContainerState.LOST, reason="its worker is dead")


def _as_told(app: App, container: Container, outcome: Outcome) -> Outcome:
    """No keeper sees a client-mode driver exit, so its application's verdict speaks for it."""
    verdict = app.record.verdict
    if app.groups[container.group].spec.program or verdict is None:
        return outcome
    if verdict.exit_code is None:
        killed = verdict.state is AppState.KILLED
        return Outcome(ContainerState.KILLED if killed else ContainerState.LOST)
    return Outcome(ContainerState.EXITED, verdict.exit_code)


def ended(cluster: Cluster, container: Container, outcome: Outcome, counts: bool = True) -> None:
    """`counts` is False for all but the last of the executors that were lost together."""
    app = cluster.apps[container.app]
    group = app.groups[container.group]
    containers.end(cluster, container, _as_told(app, container, outcome))
    verdict = app.record.verdict
    if container.stopping:
        if verdict and verdict.exit_code is None and group.spec.policy is not Policy.REPLACE:
            reason = "; ".join(filter(None, [verdict.reason, outcome.reason]))
            app.record.verdict = Verdict(verdict.state, outcome.exit_code, reason)
    elif outcome.state is not ContainerState.WITHDRAWN:
        match group.spec.policy:
            case Policy.REPLACE if counts:
                _replace(cluster, group, container, outcome)
            case Policy.SUPERVISE if _worth_another_run(outcome):
                _supervise(cluster, group, container, outcome)
            case Policy.DECIDE | Policy.SUPERVISE:
                conclude(cluster, app, _verdict(container, outcome))
    for other in app.groups.values():
        demand.reconsider(cluster, other)
    _settle(cluster, app)


def _settle(cluster: Cluster, app: App) -> None:
    verdict = app.record.verdict
    if verdict is None or app.containers or app.id not in cluster.apps:
        return
    if verdict.state is AppState.FINISHED and app.record.state is AppState.ACCEPTED:
        cluster.move(app, AppState.RUNNING)
    cluster.move(app, verdict.state)
    app.spec = app.spec.without_secrets()
    cluster.effects.specs.add(app.id)
    del cluster.apps[app.id]


def _succeeded(outcome: Outcome) -> bool:
    return outcome.state is ContainerState.EXITED and outcome.exit_code == 0


def _worth_another_run(outcome: Outcome) -> bool:
    return not _succeeded(outcome) and outcome.state is not ContainerState.FAILED


def _describe(container: Container, outcome: Outcome) -> str:
    if outcome.reason:
        return outcome.reason
    if outcome.state is ContainerState.KILLED:
        return f"was stopped when worker {container.worker} shut down"
    return f"exited with code {outcome.exit_code} on {container.worker}"


def _verdict(container: Container, outcome: Outcome) -> Verdict:
    if _succeeded(outcome):
        return Verdict(AppState.FINISHED, 0, outcome.reason)
    return Verdict(AppState.FAILED, outcome.exit_code or None, _describe(container, outcome))


def _note_failure(cluster: Cluster, group: Group, what: str, in_a_row: bool) -> int:
    progress = group.progress
    progress.failures = progress.failures + 1 if in_a_row else 1
    progress.failed_at, progress.last_failure = cluster.wall, what
    return progress.failures


def _back_off(cluster: Cluster, group: Group, doublings: int) -> None:
    delay_s = min(MAX_BACKOFF_S, 2 ** min(doublings, 10))
    cluster.timers.set(Alarm.BACKOFF_OVER, group.key, cluster.now + delay_s)


def _supervise(cluster: Cluster, group: Group, container: Container, outcome: Outcome) -> None:
    """The next attempt is a new driver, to which the old one's executors are of no use."""
    app = group.app
    brief = cluster.wall - (container.started_at or cluster.wall) <= STEADY_DRIVER_S
    what = f"attempt {container.attempt} {_describe(container, outcome)}"
    _back_off(cluster, group, _note_failure(cluster, group, what, in_a_row=brief) - 1)
    group.progress.attempt += 1
    for other in app.groups.values():
        if other is not group:
            other.progress.target = 0
    stop(cluster, app, list(app.containers.values()))


def _replace(cluster: Cluster, group: Group, container: Container, outcome: Outcome) -> None:
    progress, name = group.progress, group.spec.name
    what = f"{name} {container.id}: {_describe(container, outcome)}"
    recent = cluster.wall - progress.failed_at < STEADY_POOL_S
    failures = _note_failure(cluster, group, what, in_a_row=recent)
    limit = cluster.config.max_executor_retries
    give_up = None
    if outcome.state is ContainerState.FAILED and container.worker:
        progress.unfit |= {container.worker}
        demand.reconsider(cluster, group)
        if not admission.holders(cluster, group.shape, alive=True):
            give_up = f"no worker can start its {name}s; {what}"
    if 0 <= limit <= failures:
        key = keys.MAX_EXECUTOR_RETRIES.name
        give_up = give_up or f"{plural(failures, f'{name} failure')} ({key}={limit}); {what}"
    if give_up and not group.active:
        conclude(cluster, group.app, Verdict(AppState.FAILED, reason=give_up))
    elif failures >= abs(limit):  # nothing else bounds the retries now, so slow a crash loop down
        _back_off(cluster, group, failures - abs(limit))
