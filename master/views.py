"""Turns the core's state and the store's records into the rows that clients see."""

from typing import Any

from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import AppRecord, Container
from gpuyard.master.core.scheduler import Explainer
from gpuyard.master.core.state import Cluster
from gpuyard.model.devices import GPU, Health, Reading, addresses, any_simulated, natural
from gpuyard.model.states import AppState, WorkerState
from gpuyard.model.units import CORE, WHOLE, ratio
from gpuyard.model.views import AppSummary, AppView, ContainerView, GpuView, WorkerView


def _summary(cluster: Cluster, record: AppRecord, explain: Explainer) -> dict[str, Any]:
    app = cluster.apps.get(record.id)
    live = app.containers.values() if app else ()
    times = {step.state: step.at for step in record.history}
    verdict = None if app else record.verdict
    shares = sum(h.share for c in live for h in c.allocation.holds if h.resource == GPU)
    return {
        "id": record.id,
        "name": record.name,
        "user": record.user,
        "queue": record.queue,
        "state": record.state,
        "exit_code": verdict.exit_code if verdict else None,
        "reason": explain(app) if app else verdict.reason if verdict else None,
        "gpus": ratio(shares, WHOLE),
        "simulated": any(container.simulated for container in live),
        "submitted_at": record.history[0].at,
        "started_at": times.get(AppState.RUNNING),
        "ended_at": None if app else record.history[-1].at,
    }


def summaries(cluster: Cluster, records: list[AppRecord]) -> list[AppSummary]:
    explain = Explainer(cluster)
    return [AppSummary(**_summary(cluster, record, explain)) for record in records]


def app_view(cluster: Cluster, record: AppRecord, ended: list[Container]) -> AppView:
    app = cluster.apps.get(record.id)
    every = sorted([*ended, *(app.containers.values() if app else ())], key=lambda c: c.serial)
    fields = _summary(cluster, record, Explainer(cluster))
    fields["simulated"] = any(container.simulated for container in every)
    return AppView(
        **fields,
        history=record.history,
        containers=[_container(container) for container in every],
        ending=record.verdict.state if app and record.verdict else None,
        warnings=list(record.warnings),
        version=record.version,
    )


def _container(container: Container) -> ContainerView:
    outcome, allocation = container.outcome, container.allocation
    return ContainerView(
        id=container.id,
        group=container.group,
        worker=container.worker,
        state=container.state,
        cores=ratio(allocation.millicores, CORE),
        memory_mib=allocation.memory_mib,
        resources=allocation.addresses(),
        exit_code=outcome.exit_code if outcome else None,
        reason=outcome.reason if outcome else None,
        attempt=container.attempt,
        pid=container.pid,
        started_at=container.started_at,
        ended_at=container.ended_at,
        simulated=container.simulated,
        unmanaged=container.worker is None,
        has_logs=container.has_logs,
    )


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
        problem=offer.problem,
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
