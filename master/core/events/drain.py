"""Drains and resumes workers. A drain stops new work, and its deadline evicts what is left."""

from gpuyard.model.devices import GPU
from gpuyard.model.errors import GpuyardError, NotFound
from gpuyard.model.states import WorkerState

from ..lifecycle import completion
from ..records import Drain
from ..resources.worker import Worker
from ..state import Cluster, Pardon
from ..timers import TimerKind


def find(cluster: Cluster, name: str) -> Worker:
    if name not in cluster.workers:
        raise NotFound(f"there is no worker {name}; see `gpuyard workers`")
    return cluster.workers[name]


def drain(cluster: Cluster, worker: Worker, by: str, reason: str, within_s: float | None) -> None:
    order = Drain(by, reason, None)
    if within_s is not None:
        order = Drain(by, reason, cluster.wall + within_s, cluster.now + within_s)
    set_drain(cluster, worker, order)
    cluster.effects.workers[worker.name] = worker
    cluster.audit(by, "drain", None, f"{worker.name}: {reason}" if reason else worker.name)


def set_drain(cluster: Cluster, worker: Worker, order: Drain | None) -> None:
    worker.set_drain(order)
    cluster.worth_scheduling = True
    cluster.timers.cancel(TimerKind.DRAIN_DUE, worker.name)
    if order and order.deadline_steady is not None:
        cluster.timers.set(TimerKind.DRAIN_DUE, worker.name, order.deadline_steady)
    elif order and order.deadline is not None:  # Release 0.1.0 kept only the date.
        deadline = cluster.now + order.deadline - cluster.wall
        cluster.timers.set(TimerKind.DRAIN_DUE, worker.name, deadline)


def resume(cluster: Cluster, worker: Worker, by: str, gpus: tuple[str, ...]) -> None:
    """Ends a drain and clears all GPU faults. If `gpus` is given, it only clears their faults."""
    offered = tuple(device.address for device in worker.devices.get(GPU, ()))
    if unknown := set(gpus) - set(offered):
        raise GpuyardError(f"worker {worker.name} has no GPU {min(unknown)}; see `gpuyard gpus`")
    if gpus and worker.state is not WorkerState.ALIVE:
        raise GpuyardError(f"worker {worker.name} must be connected to clear its GPUs' faults")
    if not gpus:
        set_drain(cluster, worker, None)
        cluster.effects.workers[worker.name] = worker
    cluster.effects.orders.append(Pardon(worker.name, gpus or offered))
    detail = f"{worker.name}, GPU {','.join(gpus)}" if gpus else worker.name
    cluster.audit(by, "resume", None, detail)


def deadline_reached(cluster: Cluster, worker: Worker) -> None:
    assert worker.drain
    for container in list(worker.containers.values()):
        if container.outcome is None and not container.stopping:
            completion.evict(cluster, container, f"worker {worker.name} was {worker.drain}")
