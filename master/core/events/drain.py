"""Draining a worker: it gets nothing new, and at the deadline, if any, what is left is stopped."""

from gpuyard.model.devices import GPU
from gpuyard.model.errors import GpuyardError, NotFound
from gpuyard.model.states import WorkerState

from ..lifecycle import completion
from ..records import Drain
from ..resources.worker import Node
from ..state import Cluster, Pardon
from ..timers import Alarm


def find(cluster: Cluster, name: str) -> Node:
    if name not in cluster.nodes:
        raise NotFound(f"there is no worker {name}; see `gpuyard workers`")
    return cluster.nodes[name]


def drain(cluster: Cluster, node: Node, by: str, reason: str, within_s: float | None) -> None:
    order = Drain(by, reason, None)
    if within_s is not None:
        order = Drain(by, reason, cluster.wall + within_s, cluster.now + within_s)
    set_drain(cluster, node, order)
    cluster.effects.workers[node.name] = node
    cluster.audit(by, "drain", None, f"{node.name}: {reason}" if reason else node.name)


def set_drain(cluster: Cluster, node: Node, order: Drain | None) -> None:
    node.set_drain(order)
    cluster.worth_scheduling = True
    cluster.timers.cancel(Alarm.DRAIN_DUE, node.name)
    if order and order.deadline_steady is not None:
        cluster.timers.set(Alarm.DRAIN_DUE, node.name, order.deadline_steady)
    elif order and order.deadline is not None:  # Release 0.1.0 kept only the date.
        cluster.timers.set(Alarm.DRAIN_DUE, node.name, cluster.now + order.deadline - cluster.wall)


def resume(cluster: Cluster, node: Node, by: str, gpus: tuple[str, ...]) -> None:
    """Ends a drain and lifts the GPUs' faults; or, given some GPUs, only lifts theirs."""
    offered = tuple(device.address for device in node.devices.get(GPU, ()))
    if unknown := set(gpus) - set(offered):
        raise GpuyardError(f"worker {node.name} has no GPU {min(unknown)}; see `gpuyard gpus`")
    if gpus and node.state is not WorkerState.ALIVE:
        raise GpuyardError(f"worker {node.name} is not connected, and it keeps its GPUs' faults")
    if not gpus:
        set_drain(cluster, node, None)
        cluster.effects.workers[node.name] = node
    cluster.effects.orders.append(Pardon(node.name, gpus or offered))
    cluster.audit(by, "resume", None, f"{node.name}, GPU {','.join(gpus)}" if gpus else node.name)


def deadline_reached(cluster: Cluster, node: Node) -> None:
    assert node.drain
    for container in list(node.containers.values()):
        if container.outcome is None and not container.stopping:
            completion.evict(cluster, container, f"worker {node.name} was {node.drain}")
