"""Ensures that a GPU whose UUID two workers offer is handed out through only one of them.

Workers on one host keep off each other's cards by themselves, but two workers in separate network
namespaces, or two with the same discovery script, cannot see each other's locks.
"""

from gpuyard.model.devices import GPU
from gpuyard.model.states import WorkerState

from ..resources.worker import Worker
from ..state import Cluster


def _addresses(worker: Worker) -> dict[str, str]:
    return {device.uuid: device.address for device in worker.devices.get(GPU, ()) if device.uuid}


def add(cluster: Cluster, worker: Worker) -> None:
    for uuid in _addresses(worker):
        offering = cluster.offered_by.setdefault(uuid, [])
        if worker not in offering:
            offering.append(worker)
        if len(offering) > 1:
            cluster.offered_twice.add(uuid)


def remove(cluster: Cluster, worker: Worker, keeping: frozenset[str | None] = frozenset()) -> None:
    """Withdraws a worker's GPUs, except the UUIDs in `keeping`, for which it keeps its place."""
    for uuid in _addresses(worker).keys() - keeping:
        cluster.offered_by[uuid].remove(worker)
        if not cluster.offered_by[uuid]:
            del cluster.offered_by[uuid]


def review(cluster: Cluster) -> None:
    """Gives each duplicate GPU to the worker whose jobs use it, or else to the first live one."""
    excluded: dict[Worker, dict[str, str]] = {}
    for uuid in sorted(cluster.offered_twice):
        offering = cluster.offered_by.get(uuid, [])
        using = [worker for worker in offering if _uses(worker, uuid)]
        offering.sort(key=lambda worker: (worker not in using, worker.state is WorkerState.DEAD))
        for worker in offering:
            own = excluded.setdefault(worker, {})
            rivals = (*offering[: offering.index(worker)], *using)
            if rival := next((each for each in rivals if not _sees_locks_of(worker, each)), None):
                own[_addresses(worker)[uuid]] = f"worker {rival.name} offers the same GPU, {uuid}"
        if len(offering) < 2:
            cluster.offered_twice.remove(uuid)
    for worker, reasons in excluded.items():
        if reasons != worker.duplicates:
            for address in sorted(reasons.keys() - worker.duplicates.keys()):
                text = f"GPU {address} of {worker.name} is not used: {reasons[address]}"
                cluster.note(text, warning=True)
            worker.duplicates = reasons
            cluster.worth_scheduling |= worker.set_readings(worker.reported)
            cluster.effects.touched.add(worker.name)


def _sees_locks_of(worker: Worker, other: Worker) -> bool:
    """Whether this worker sees the other's locks, and so leaves its cards alone by itself."""
    scope = worker.offer.lock_scope
    return worker is other or (scope is not None and scope == other.offer.lock_scope)


def _uses(worker: Worker, uuid: str) -> bool:
    address = _addresses(worker)[uuid]
    # A container that the master has given up may still be running.
    in_use = *worker.holdings.values(), *worker.given_up.values()
    return any(address in held.addresses().get(GPU, ()) for held in in_use)
