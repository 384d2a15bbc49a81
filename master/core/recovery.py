"""A restart: the stored records become a live cluster again, with no worker connected yet."""

from collections.abc import Iterable

from gpuyard.master.core import apps, containers, demand, workers
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import AppRecord, Container, Shape, WorkerRecord
from gpuyard.master.core.state import App, Cluster, Group
from gpuyard.model.spec import AppSpec
from gpuyard.model.states import WorkerState

MIN_REATTACH_S = 10.0


def recover(
    cluster: Cluster,
    stored_workers: Iterable[WorkerRecord],
    stored_apps: Iterable[tuple[AppRecord, AppSpec]],
    stored_containers: Iterable[Container],
) -> None:
    """Every deadline counts from now: nobody is blamed for the time that the master was away."""
    dead = []
    for worker in stored_workers:
        node = cluster.nodes[worker.offer.name] = Node(worker.offer)
        cluster.names[worker.offer.instance] = node.name
        workers.heartbeat(cluster, node)
        if worker.state is WorkerState.DEAD:
            dead.append(node)
    for record, spec in stored_apps:
        app = cluster.apps[record.id] = App(record, spec)
        for each in spec.groups:
            progress = record.groups[each.name]
            host_id = spec.attachment.host_id if spec.attachment and not each.program else None
            shape = Shape(each.ask, progress.unfit, host_id, progress.among)
            app.groups[each.name] = Group(app, each, progress, shape)
        if spec.attachment:
            apps.detached(cluster, app, max(MIN_REATTACH_S, cluster.config.worker_timeout_s))
    for container in stored_containers:
        containers.index(cluster, cluster.apps[container.app].groups[container.group], container)
    for app in cluster.apps.values():
        for group in app.groups.values():
            demand.reconsider(cluster, group)
    for node in dead:
        workers.declare_dead(cluster, node)
