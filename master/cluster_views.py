"""Workers, GPUs, queues and usage, as clients see them."""

from collections import Counter

from gpuyard.master.core import sharing
from gpuyard.master.core.config import DEFAULT_QUEUE
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.state import Cluster
from gpuyard.master.store import Store
from gpuyard.model.devices import GPU, Health, Reading, addresses, any_simulated, natural
from gpuyard.model.keys import Quota
from gpuyard.model.states import WorkerState
from gpuyard.model.units import CORE, WHOLE, ratio
from gpuyard.model.views import GpuView, QueueView, UsageView, WorkerView


def queues(cluster: Cluster) -> list[QueueView]:
    running = Counter(app.record.queue for app in cluster.apps.values() if app.containers)
    waiting = Counter(app.record.queue for app in cluster.apps.values()) - running
    held = cluster.held

    def gpus_of(quota: Quota | None) -> int | float | None:
        return quota and ratio(quota.of(cluster.capacity), WHOLE)

    return [
        QueueView(
            name=name,
            guarantee=ratio(sharing.guarantee(cluster, name), WHOLE),
            ceiling=gpus_of(queue.ceiling),
            user_limit=gpus_of(queue.user_limit),
            max_time_s=queue.max_time_s,
            max_priority=queue.max_priority,
            users=None if queue.users is None else sorted(queue.users),
            gpus=ratio(held.by_queue[name], WHOLE),
            gpus_preemptible=ratio(held.by_queue[name] - held.firmly[name], WHOLE),
            running=running[name],
            waiting=waiting[name],
        )
        for name in sorted({DEFAULT_QUEUE, *cluster.queues, *running, *waiting})
        for queue in [cluster.queue(name)]
    ]


def usage(cluster: Cluster, store: Store, since: float, until: float | None) -> list[UsageView]:
    until = cluster.wall if until is None else min(until, cluster.wall)
    totals = {(user, queue): used for user, queue, used in store.usage(since, until)}
    for node in cluster.nodes.values():
        for container in node.containers.values():
            if container.started_at is not None:
                record = cluster.apps[container.app].record
                used = container.allocation.gpus * max(0, until - max(since, container.started_at))
                totals[record.user, record.queue] = (
                    totals.get((record.user, record.queue), 0) + used
                )
    rows = [UsageView(*who, used / WHOLE / 3600) for who, used in totals.items() if used > 0]
    return sorted(rows, key=lambda row: -row.gpu_hours)


def _by_name(cluster: Cluster) -> list[Node]:
    return sorted(cluster.nodes.values(), key=lambda node: natural(node.name))


def workers(cluster: Cluster) -> list[WorkerView]:
    return [_worker(node) for node in _by_name(cluster)]


def _worker(node: Node) -> WorkerView:
    offer, offered = node.offer, addresses(node.devices)
    return WorkerView(
        name=node.name,
        state=node.state,
        host=offer.host,
        cores=ratio(offer.millicores, CORE),
        cores_free=ratio(node.free_millicores, CORE),
        memory_mib=offer.memory_mib,
        memory_free_mib=node.free_memory_mib,
        resources=offered,
        resources_free={
            name: [address for address in listed if node.free_share(name, address) == WHOLE]
            for name, listed in offered.items()
        },
        simulated=any_simulated(node.devices),
        labels=offer.labels,
        containers=len(node.containers),
        problem="; ".join(filter(None, [offer.refusing, offer.problem])) or None,
    )


def gpus(cluster: Cluster) -> list[GpuView]:
    return [row for node in _by_name(cluster) for row in _gpus(node)]


def _gpus(node: Node) -> list[GpuView]:
    holders: dict[str, list[str]] = {}
    for holder, allocation in node.holdings.items():
        for address in allocation.addresses().get(GPU, ()):
            holders.setdefault(address, []).append(holder)
    rows = []
    for device in node.devices.get(GPU, ()):
        reading = node.readings.get(device.address, Reading())
        if node.state is not WorkerState.ALIVE:
            reading = Reading(Health.STALE, "its worker is not connected")
        held_by = holders.get(device.address, [])
        outside = [holder for holder in held_by if holder not in node.containers]
        held_back = f"held until the processes of {outside[0]} are gone" if outside else None
        rows.append(
            GpuView(
                worker=node.name,
                address=device.address,
                uuid=device.uuid,
                model=device.model,
                memory_mib=device.memory_mib,
                free=ratio(node.free_share(GPU, device.address), WHOLE),
                health=reading.health,
                reason=reading.reason or held_back,
                apps=sorted({int(holder.partition("-")[0]) for holder in held_by}),
                simulated=device.simulated,
                shared_memory=device.shared_memory,
                utilization=reading.utilization,
                memory_used_mib=reading.memory_used_mib,
                temperature_c=reading.temperature_c,
                power_w=reading.power_w,
                numa_node=device.numa_node,
                nvlinks=device.nvlinks,
            )
        )
    return rows
