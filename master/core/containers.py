"""A container's life: placed, started, asked to stop, ended. What an end means is in `policy`.

Resources are released in one place, `end`, and a container ends only when its worker has seen
every process die, or is itself given up. So a device never has two owners.
"""

from gpuyard.master.core import demand
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import Container
from gpuyard.master.core.state import Cluster, Group, Start, Stop
from gpuyard.master.core.timers import Alarm
from gpuyard.model.devices import any_simulated
from gpuyard.model.spec import Policy
from gpuyard.model.states import Allocation, AppState, Outcome, WorkerState


def create(cluster: Cluster, group: Group, node: Node | None, allocation: Allocation) -> Container:
    app = group.app
    app.record.launched += 1
    attachment = app.spec.attachment
    devices = node.devices if node else attachment.found if attachment else {}
    container = Container(
        app.id,
        app.record.launched,
        group.spec.name,
        node.name if node else None,
        allocation,
        attempt=group.progress.attempt,
        simulated=any_simulated(allocation.among(devices)),
        has_logs=group.spec.program is not None,
        lease_s=cluster.config.lease_s if group.spec.policy is Policy.SUPERVISE else None,
    )
    index(cluster, group, container)
    cluster.changed(app, container)
    if node:
        cluster.effects.orders.append(Start(node.name, container, group))
    return container


def index(cluster: Cluster, group: Group, container: Container) -> None:
    """Enters a live container, new or recovered, in everything that counts it."""
    app = group.app
    app.containers[container.id] = container
    if not container.stopping:
        group.activate(container)
    if group.is_cluster_driver:
        cluster.drivers.add(container.id)
    if container.worker is not None:
        cluster.nodes[container.worker].containers[container.id] = container
    elif app.spec.attachment:
        cluster.unmanaged.setdefault(app.spec.attachment.host_id, {})[container.id] = container
    for node in _charged(cluster, container):
        node.hold(container.id, container.allocation)


def started(cluster: Cluster, container: Container, pid: int | None) -> None:
    if container.started_at is not None:
        return
    app = cluster.apps[container.app]
    container.started_at, container.pid = cluster.wall, pid
    cluster.changed(app, container)
    if app.record.state is AppState.ACCEPTED:
        cluster.move(app, AppState.RUNNING)


def stop(cluster: Cluster, container: Container, grace_s: float) -> None:
    """Asks for a container's end. Asking again can only shorten the grace period."""
    if container.stop_grace_s is not None and container.stop_grace_s <= grace_s:
        return
    app = cluster.apps[container.app]
    container.stop_grace_s = grace_s
    app.groups[container.group].deactivate(container)
    cluster.changed(app, container)
    if container.worker is not None:
        cluster.effects.orders.append(Stop(container.worker, container.id, grace_s))


def beyond_reach(cluster: Cluster, container: Container) -> bool:
    """No worker will report this container's end."""
    return container.worker is None or cluster.nodes[container.worker].state is WorkerState.DEAD


def end(cluster: Cluster, container: Container, outcome: Outcome) -> None:
    app = cluster.apps[container.app]
    group = app.groups[container.group]
    container.outcome, container.ended_at = outcome, cluster.wall
    for node in _charged(cluster, container):
        node.release(container.id)
        node.containers.pop(container.id, None)
    if container.worker is None and app.spec.attachment:
        on_host = cluster.unmanaged[app.spec.attachment.host_id]
        del on_host[container.id]
        if not on_host:
            del cluster.unmanaged[app.spec.attachment.host_id]
    del app.containers[container.id]
    group.deactivate(container)
    cluster.drivers.discard(container.id)
    cluster.timers.cancel(Alarm.CONTAINER_LOST, container.id)
    cluster.worth_scheduling = True
    cluster.changed(app, container)
    demand.reconsider(cluster, group)


def _charged(cluster: Cluster, container: Container) -> list[Node]:
    """An unmanaged driver's addresses are kept from every worker on its host."""
    if container.worker is not None:
        return [cluster.nodes[container.worker]]
    attachment = cluster.apps[container.app].spec.attachment
    return cluster.nodes_on(attachment.host_id) if attachment else []
