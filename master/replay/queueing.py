"""Measures how long a trace's jobs take, from submission to end, on workers with eight GPUs each.

The scheduler is told each job's user and size, and never its run time.
"""

import heapq
import math
import statistics
from typing import NamedTuple

from gpuyard.model.devices import GPU
from gpuyard.model.errors import BadInput
from gpuyard.model.spec import Ask
from gpuyard.model.units import CORE, WHOLE

from .simulated_cluster import SimulatedCluster
from .trace_csv import read_rows

WORKER_GPUS = 8


class Job(NamedTuple):
    submit_s: float
    user: str
    gpus: int
    duration_s: float


def read_jobs(path: str, nodes: int, vc: str | None) -> list[Job]:
    jobs, clusters = [], set()
    for row in read_rows(path, "submit_s", "gpus", "duration_s", *(["vc"] if vc else [])):
        clusters.add(row.text("vc"))
        if vc is None or row.text("vc").lower() == vc.strip().lower():
            if (gpus := row.count("gpus")) > nodes * WORKER_GPUS:
                needed = math.ceil(gpus / WORKER_GPUS)
                raise BadInput(f"{row.where}: {gpus} GPUs take --nodes {needed}")
            job = Job(row.number("submit_s"), row.text("user"), gpus, row.number("duration_s"))
            jobs.append(job)
    if not jobs:
        listed = f" in {vc}; it has {', '.join(sorted(clusters)[:20])}" if vc and clusters else ""
        raise BadInput(f"{path} has no job{listed}")
    return sorted(jobs, key=lambda job: job.submit_s)


def replay(jobs: list[Job], nodes: int) -> dict[str, float]:
    simulated = SimulatedCluster()
    for number in range(nodes):
        simulated.add_worker(f"node-{number}", 8 * WORKER_GPUS * CORE, 1 << 20, WORKER_GPUS, "")
    coming = list(reversed(jobs))
    submitted: dict[int, Job] = {}
    ends: list[tuple[float, int]] = []
    waits = []
    while coming or ends:
        now = min(coming[-1].submit_s if coming else math.inf, ends[0][0] if ends else math.inf)
        simulated.set_time(now)
        while ends and ends[0][0] <= now:
            simulated.finish(simulated.cluster.apps[heapq.heappop(ends)[1]])
        while coming and coming[-1].submit_s <= now:
            job = coming.pop()
            width = max(1, math.ceil(job.gpus / WORKER_GPUS))
            each = math.ceil(job.gpus / width)  # Every rank of a multi-node job asks for the same.
            ask = Ask(max(1, each) * CORE, 0, ((GPU, each * WHOLE),) if each else ())
            submitted[simulated.submit(job.user, ask, width).id] = job
        for app in simulated.settle():
            job = submitted.pop(app.id)
            waits.append(now - job.submit_s)
            heapq.heappush(ends, (now + job.duration_s, app.id))
    assert not submitted, f"{len(submitted)} jobs never started on an idle cluster"
    mean_wait_s = statistics.fmean(waits)
    return {
        "mean_completion_s": round(mean_wait_s + statistics.fmean(j.duration_s for j in jobs), 1),
        "mean_wait_s": round(mean_wait_s, 1),
        "max_wait_s": max(waits),
        "jobs": len(jobs),
    }
