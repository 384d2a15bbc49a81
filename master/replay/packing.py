"""Measures how much of a cluster's GPU capacity is allocated when pods arrive and never leave.

The method is that of Weng et al., "Beware of Fragmentation", USENIX ATC 2023. Pods are shuffled,
then repeated or removed at random to total 130% of capacity. A pod that fits nowhere is dropped.
"""

import random
import statistics
from typing import NamedTuple

from gpuyard.model.devices import GPU
from gpuyard.model.errors import BadInput
from gpuyard.model.spec import Ask
from gpuyard.model.units import WHOLE

from ..core.events import apps
from .simulated_cluster import SimulatedCluster
from .trace_csv import read_rows

FIRST_SEED = 42
LOADS = (100, 130)
MAX_PODS = 1_000_000


class Machine(NamedTuple):
    millicores: int
    memory_mib: int
    gpus: int
    model: str


def read_machines(path: str) -> list[Machine]:
    machines = []
    for row in read_rows(path, "cpu_milli", "memory_mib", "gpu", "model"):
        millicores, memory_mib = row.count("cpu_milli"), row.count("memory_mib")
        machines.append(Machine(millicores, memory_mib, row.count("gpu", 4096), row.text("model")))
    if not any(machine.gpus for machine in machines):
        raise BadInput(f"{path} lists no GPU")
    return machines


def read_pods(path: str) -> list[Ask]:
    pods = []
    for row in read_rows(path, "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"):
        cards, milli = row.count("num_gpu", 4096), row.count("gpu_milli", 1000)
        if cards > 1 and milli != 1000:
            raise BadInput(f"{row.where}: a pod takes whole cards, or a share of one")
        amount = cards * milli * WHOLE // 1000
        models = sorted({name.strip() for name in row.text("gpu_spec").split("|")} - {""})
        size = max(1, row.count("cpu_milli")), row.count("memory_mib")
        ask = Ask(*size, ((GPU, amount),), gpu_models=tuple(models)) if amount else Ask(*size)
        pods.append(ask)
    if not any(pod.gpus for pod in pods):
        raise BadInput(f"{path} has no pod that asks for a GPU")
    return pods


def arrivals(pods: list[Ask], capacity: int, rng: random.Random) -> list[Ask]:
    offered, limit = rng.sample(pods, len(pods)), capacity * LOADS[-1] // 100
    total = sum(pod.gpus for pod in offered)
    if total * MAX_PODS < limit * len(pods):
        raise BadInput(f"it would take over {MAX_PODS:,} of these pods to fill these nodes")
    if total > limit:
        while total > limit:
            total -= offered.pop(rng.randrange(len(offered))).gpus
        return offered
    while total + (pod := rng.choice(pods)).gpus <= limit:
        offered.append(pod)
        total += pod.gpus
    return offered


def replay(machines: list[Machine], pods: list[Ask], seed: int) -> list[float]:
    """For each of `LOADS`, the mean percentage allocated while the demand rounds to that load."""
    rng, simulated = random.Random(seed), SimulatedCluster()
    for number, machine in enumerate(rng.sample(machines, len(machines))):
        simulated.add_worker(f"node-{number}", *machine)
    capacity = simulated.cluster.capacity
    arrived = placed = 0
    readings: dict[int, list[float]] = {0: [0.0]}
    for pod in arrivals(pods, capacity, rng):
        app = simulated.submit("trace", pod)
        if simulated.settle():
            placed += pod.gpus
        else:
            apps.kill(simulated.cluster, app, "trace")
        arrived += pod.gpus
        readings.setdefault(round(100 * arrived / capacity), []).append(100 * placed / capacity)
    # On a small cluster one pod can skip past a load. The previous reading is used in that case.
    return [statistics.fmean(readings[max(at for at in readings if at <= load)]) for load in LOADS]
