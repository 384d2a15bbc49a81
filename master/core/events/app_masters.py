"""Applies the events that come from an application master.

An application master states the total number of containers that it has wanted of each group, so a
repeated request asks for nothing more. A grant is a container with no program yet. The master holds
the grant's resources, and tells the worker only when the grant is started.
"""

from gpuyard.model import features
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.spec import DRIVER, GroupSpec, Policy, Program
from gpuyard.model.states import AppState, Cause
from gpuyard.model.units import format_duration

from ..lifecycle import completion, containers, launching
from ..queues import admission, pending
from ..records import Container, Verdict
from ..state import App, Cluster
from . import apps


def check_attempt(app: App, attempt: int) -> None:
    """Refuses the application master of an earlier attempt, which may still be running."""
    driver = app.groups.get(DRIVER)
    if not (driver or app.spec.attachment):
        raise GpuyardError(f"application {app.id} has no driver, so it has no application master")
    if driver and (driver.progress.attempt != attempt or driver.progress.rerun):
        raise GpuyardError(f"attempt {attempt} of application {app.id} is over")


def announce(cluster: Cluster, app: App, progress: float | None, tracking_url: str | None) -> None:
    record = app.record
    record.progress = record.progress if progress is None else progress
    record.tracking_url = tracking_url or record.tracking_url
    cluster.changed(app)


def ask(cluster: Cluster, app: App, spec: GroupSpec) -> None:
    if spec.policy is not Policy.GRANT:
        raise BadInput(f"group {spec.name} is not one of grants")
    spec = admission.with_defaults(cluster, spec)
    if app.record.verdict:
        return
    group = app.groups.get(spec.name)
    if group is None or not group.spec.same_but_for_count(spec):
        group = apps.define_group(cluster, app, spec)
    group.progress.target = spec.count
    cluster.changed(app)
    pending.reconsider(cluster, app)


def start(cluster: Cluster, app: App, container_id: str, program: Program) -> None:
    """Starts a grant. One that expired or was lost is ignored, since its end is reported."""
    container = app.containers.get(container_id)
    if container and container.unused:
        offer = cluster.workers[container.worker or ""].offer
        if lacking := features.needed_by(program) - offer.features:
            why = features.missing_runtime(lacking, offer.features)
            why = f"has {why}" if why else f"is too old for {features.describe(lacking)}"
            raise GpuyardError(f"container {container.id} is on worker {offer.name}, which {why}")
        containers.give_program(cluster, container, program)
        launching.start(cluster, container)


def stop(cluster: Cluster, app: App, container_id: str, grace_s: float | None) -> None:
    container = app.containers.get(container_id)
    if container and cluster.group_of(container).spec.policy is Policy.GRANT:
        completion.stop(cluster, [container], grace_s, "its application master gave it up")


def expire(cluster: Cluster, container: Container) -> None:
    within = format_duration(cluster.config.grant_timeout_s)
    completion.stop(cluster, [container], 0, f"it was not started within {within}", Cause.EXPIRED)


def finish(cluster: Cluster, app: App, state: AppState, reason: str | None) -> None:
    """Ends the application, but gives the application master a while to exit by itself."""
    code = {AppState.FINISHED: 0, AppState.FAILED: 1}.get(state)
    reason = reason or (f"its application master said {state}" if code != 0 else None)
    verdict = Verdict(state, code, reason)
    completion.conclude(cluster, app, verdict, spare_driver=app.spec.attachment is None)
