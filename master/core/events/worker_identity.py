"""Decides which known worker, if any, a registration comes from, and so what its name is.

A worker is identified by the instance id in its work folder. If the folder was wiped while the
machine stayed up, the folder's location identifies it instead, because its jobs may still run.
"""

import itertools

from gpuyard.model import features
from gpuyard.model.errors import GpuyardError
from gpuyard.model.states import Offer, WorkerState

from ..state import Cluster


def _folder_key(offer: Offer) -> tuple[str, str]:
    """Release 0.1.0 did not state its folder, which is named after the host and the worker."""
    return (offer.boot_id, offer.folder_key) if offer.folder_key else (offer.host_id, offer.name)


def add(cluster: Cluster, offer: Offer) -> None:
    cluster.names[offer.instance] = cluster.names_by_folder[_folder_key(offer)] = offer.name


def remove(cluster: Cluster, offer: Offer) -> None:
    del cluster.names[offer.instance]
    if cluster.names_by_folder.get(_folder_key(offer)) == offer.name:
        del cluster.names_by_folder[_folder_key(offer)]


def predecessor(cluster: Cluster, offer: Offer) -> str | None:
    """Returns the worker that ran from the same folder on the same boot of the same machine."""
    if features.RECOVER not in offer.features or not offer.folder_key:
        return None
    known = cluster.names_by_folder
    return known.get(_folder_key(offer)) or known.get((offer.host_id, offer.name))


def name_for(cluster: Cluster, offer: Offer) -> str:
    if offer.instance in cluster.names:
        return cluster.names[offer.instance]
    before = predecessor(cluster, offer)
    if before and cluster.workers[before].state is not WorkerState.ALIVE:
        return before
    for number in itertools.count(1):
        name = offer.name if number == 1 else f"{offer.name[:120]}-{number}"
        other = cluster.workers.get(name)
        if other is None or (other.state is not WorkerState.ALIVE and not other.containers):
            return name
        if not offer.name_is_default:
            break
    host = cluster.workers[name].offer.host
    raise GpuyardError(
        f"a worker named {offer.name} is registered already, at {host}. "
        "Give this one another --name, or first stop that one and kill its applications"
    )
