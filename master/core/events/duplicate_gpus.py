"""A GPU that two workers offer, as its UUID shows, is handed out through only one of them.

Workers on one host keep off each other's cards by themselves, but two workers in separate network
namespaces, or two with the same discovery script, cannot see each other's locks.
"""

from gpuyard.model.devices import GPU
from gpuyard.model.states import WorkerState

from ..resources.worker import Node
from ..state import Cluster


def _addresses(node: Node) -> dict[str, str]:
    return {device.uuid: device.address for device in node.devices.get(GPU, ()) if device.uuid}


def add(cluster: Cluster, node: Node) -> None:
    for uuid in _addresses(node):
        offering = cluster.offered_by.setdefault(uuid, [])
        if node not in offering:
            offering.append(node)
        if len(offering) > 1:
            cluster.offered_twice.add(uuid)


def remove(cluster: Cluster, node: Node, keeping: frozenset[str | None] = frozenset()) -> None:
    """A worker keeps its turn for the cards in `keeping`, which it offers again."""
    for uuid in _addresses(node).keys() - keeping:
        cluster.offered_by[uuid].remove(node)
        if not cluster.offered_by[uuid]:
            del cluster.offered_by[uuid]


def review(cluster: Cluster) -> None:
    """Gives each such card to the worker whose jobs use it, or else to the first that lives."""
    barred: dict[Node, dict[str, str]] = {}
    for uuid in sorted(cluster.offered_twice):
        offering = cluster.offered_by.get(uuid, [])
        using = [node for node in offering if _uses(node, uuid)]
        offering.sort(key=lambda node: (node not in using, node.state is WorkerState.DEAD))
        for node in offering:
            own = barred.setdefault(node, {})
            rivals = (*offering[: offering.index(node)], *using)
            if rival := next((each for each in rivals if not _keeps_off(node, each)), None):
                own[_addresses(node)[uuid]] = f"worker {rival.name} offers the same GPU, {uuid}"
        if len(offering) < 2:
            cluster.offered_twice.remove(uuid)
    for node, reasons in barred.items():
        if reasons != node.duplicates:
            for address in sorted(reasons.keys() - node.duplicates.keys()):
                cluster.note(f"GPU {address} of {node.name} is not used: {reasons[address]}", True)
            node.duplicates = reasons
            cluster.worth_scheduling |= node.set_readings(node.reported)
            cluster.effects.touched.add(node.name)


def _keeps_off(node: Node, other: Node) -> bool:
    """Whether this worker sees the other's locks, and so leaves its cards alone by itself."""
    scope = node.offer.lock_scope
    return node is other or (scope is not None and scope == other.offer.lock_scope)


def _uses(node: Node, uuid: str) -> bool:
    address = _addresses(node)[uuid]
    in_use = (*node.holdings.values(), *node.given_up.values())  # The latter may well be running.
    return any(address in held.addresses().get(GPU, ()) for held in in_use)
