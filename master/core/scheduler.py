"""Who is served next, and why the rest wait. Oldest first; one that does not fit blocks nobody."""

import heapq
from collections import Counter

from gpuyard.master.core import containers, demand, placement
from gpuyard.master.core.records import Shape
from gpuyard.master.core.state import App, Cluster, Group
from gpuyard.master.core.timers import Alarm
from gpuyard.model import keys
from gpuyard.model.states import WorkerState
from gpuyard.model.units import format_duration, plural


def schedule(cluster: Cluster) -> None:
    while cluster.worth_scheduling:
        cluster.worth_scheduling = False
        _one_pass(cluster)


def _one_pass(cluster: Cluster) -> None:
    def rank(group: Group) -> tuple[bool, int]:
        return bool(cluster.config.spark) and not group.is_cluster_driver, group.app.id

    full: set[Shape] = set()
    queues = [sorted(alike, key=rank) for alike in cluster.waiting.values()]
    for group in heapq.merge(*queues, key=rank):
        if group.shape in full or _at_driver_limit(cluster, group):
            continue
        fitting = [n for n in cluster.nodes.values() if n.obstacle(group.shape) is None]
        if not fitting:
            full.add(group.shape)
            continue
        for node, allocation in placement.plan(cluster, group, fitting):
            containers.create(cluster, group, node, allocation)
        for each in group.app.groups.values():
            demand.reconsider(cluster, each)


def _at_driver_limit(cluster: Cluster, group: Group) -> bool:
    limit = cluster.config.max_drivers
    return group.is_cluster_driver and limit is not None and len(cluster.drivers) >= limit


class Explainer:
    """Says why applications wait. Keep one for a single query: it remembers each shape's answer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._obstacles: dict[Shape, str] = {}

    def __call__(self, app: App) -> str | None:
        cluster = self._cluster
        if verdict := app.record.verdict:
            stopping = f"stopping {plural(len(app.containers), 'container')}"
            return f"{verdict.reason}; {stopping}" if verdict.reason else stopping
        for container in app.containers.values():
            node = cluster.nodes.get(container.worker or "")
            if node and node.state is not WorkerState.ALIVE:
                until = cluster.timers.get(Alarm.CONTAINER_LOST, container.id)
                left = f" for up to {format_duration(until - cluster.now)}" if until else ""
                return f"worker {node.name} is out of reach; waiting for it{left}"
        for group in app.groups.values():
            satisfied = group.progress.target is None and group.active
            if demand.missing(group) and not satisfied:
                return self._group(group)
        return None

    def _group(self, group: Group) -> str:
        cluster, name = self._cluster, group.spec.name
        if why := demand.held_back(cluster, group):
            return f"the {name} {why}"
        if _at_driver_limit(cluster, group):
            return f"{keys.MAX_DRIVERS.name} ({cluster.config.max_drivers}) drivers are running"
        if not cluster.nodes:
            return "waiting for workers: none has registered yet"
        if group.shape not in self._obstacles:
            counts = Counter(node.obstacle(group.shape) for node in cluster.nodes.values())
            total = plural(len(cluster.nodes), "worker")
            parts = (f"{count} of {total}: {why}" for why, count in counts.most_common())
            self._obstacles[group.shape] = "; ".join(parts)
        which = f"another {name}" if group.active else f"its {name}"
        return f"no room for {which} ({group.spec.ask}). {self._obstacles[group.shape]}"
