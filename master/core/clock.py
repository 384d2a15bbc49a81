"""The passing of time."""

from typing import assert_never

from gpuyard.master.core import apps, demand, workers
from gpuyard.master.core.state import Cluster
from gpuyard.master.core.timers import Alarm


def advance(cluster: Cluster) -> None:
    """Acts on every deadline that `cluster.now` has reached."""
    while due := cluster.timers.pop(cluster.now):
        alarm, subject = due
        match alarm:
            case Alarm.WORKER_SILENT:
                workers.declare_dead(cluster, cluster.nodes[subject])
            case Alarm.WORKER_FORGOTTEN:
                workers.forget(cluster, cluster.nodes[subject])
            case Alarm.CONTAINER_LOST:
                container = cluster.container(subject)
                assert container, subject
                workers.give_up(cluster, container)
            case Alarm.DRIVER_GONE:
                apps.driver_gone(cluster, cluster.apps[int(subject)])
            case Alarm.BACKOFF_OVER:
                app_id, _, name = subject.partition("/")
                demand.reconsider(cluster, cluster.apps[int(app_id)].groups[name])
            case _:
                assert_never(alarm)
