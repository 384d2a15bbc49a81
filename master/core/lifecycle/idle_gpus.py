"""Finds GPUs that are held but idle, and takes them back if the queue has a `maxIdle`.

Idle time is checked only when a heartbeat arrives, so no job is marked idle while its worker is
unreachable.
"""

import math

from gpuyard.model.devices import GPU, Health
from gpuyard.model.states import AppState
from gpuyard.model.units import format_duration

from ..records import Container, Verdict
from ..resources.worker import Worker
from ..state import Cluster
from . import completion

BUSY_PERCENT = 2


def review(cluster: Cluster, worker: Worker) -> None:
    before = worker.quiet_since
    worker.quiet_since = {
        address: before.get(address, cluster.now)
        for address, reading in worker.readings.items()
        if reading.health is Health.OK
        and reading.utilization is not None
        and reading.utilization < BUSY_PERCENT
    }
    warn_after_s = [queue.max_idle_s / 2 for queue in cluster.queues.values() if queue.max_idle_s]
    earliest = min([*worker.quiet_since.values(), *before.values()], default=math.inf)
    if cluster.now - earliest < min([cluster.config.idle_after_s, *warn_after_s]):
        return
    idle = set()
    for container in list(worker.containers.values()):
        if container.outcome is None:
            quiet = _quiet_s(cluster, container)
            idle |= {at for at, seconds in quiet.items() if seconds >= cluster.config.idle_after_s}
            _enforce(cluster, container)
    if idle != worker.idle:
        if new := sorted(idle - worker.idle):
            cluster.note(f"GPU {','.join(new)} of {worker.name}: held but idle", warning=True)
        worker.idle = idle
        cluster.effects.touched.add(worker.name)


def _quiet_s(cluster: Cluster, container: Container) -> dict[str, float]:
    worker = cluster.workers.get(container.worker or "")
    since = worker.quiet_since if worker else {}
    running_s = 0 if container.started_at is None else cluster.now - (container.started_steady or 0)
    return {
        hold.address: min(running_s, cluster.now - since.get(hold.address, cluster.now))
        for hold in container.allocation.holds
        if hold.resource == GPU
    }


def _enforce(cluster: Cluster, container: Container) -> None:
    """Warns after half of the queue's `maxIdle`, and ends the work if it idles as long again."""
    app = cluster.apps[container.app]
    limit_s = cluster.queue(app.record.queue).max_idle_s
    if not (limit_s and container.allocation.gpus) or container.stopping or app.record.service:
        return
    together = app.containers.values() if container.index is None else [container]
    quiet = (seconds for each in together for seconds in _quiet_s(cluster, each).values())
    rule = f"queue {app.record.queue} takes back GPUs that are idle for {format_duration(limit_s)}"
    if any(seconds < limit_s / 2 for seconds in quiet):
        if app.warned.pop(container.id, None) is not None:
            cluster.changed(app)
    elif container.id not in app.warned:
        app.warned[container.id] = cluster.now + limit_s / 2
        cluster.note(f"application {app.id} is idle, and {rule}", warning=True)
        cluster.changed(app)
    elif cluster.now >= app.warned[container.id]:
        cluster.audit("master", "reclaim", app.id, rule)
        completion.end_work(cluster, container, Verdict(AppState.KILLED, reason=rule))


def warning(cluster: Cluster, app_id: int) -> str | None:
    app = cluster.apps[app_id]
    if not app.warned:
        return None
    left = format_duration(min(app.warned.values()) - cluster.now)
    return f"its GPUs are idle, and queue {app.record.queue} takes them back in {left} unless used"
