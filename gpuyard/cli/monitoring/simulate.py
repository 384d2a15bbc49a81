"""`gpuyard simulate`."""

import statistics

import click

from gpuyard.master.replay import packing as packing_replay
from gpuyard.master.replay import queueing as queueing_replay

from .. import options


@click.group()
def simulate() -> None:
    """Replay a production trace through the scheduler."""


@simulate.command()
@click.option("--nodes", required=True, metavar="CSV", help="cpu_milli, memory_mib, gpu, model.")
@click.option(
    "--pods",
    required=True,
    metavar="CSV",
    help="cpu_milli, memory_mib, num_gpu, gpu_milli, gpu_spec.",
)
@click.option("--seeds", type=click.IntRange(1, 1000), default=1, metavar="N", help="To average.")
@options.as_json
def packing(nodes: str, pods: str, seeds: int, as_json: bool) -> None:
    """How much GPU is allocated as pods arrive and never leave."""
    machines, asks = packing_replay.read_machines(nodes), packing_replay.read_pods(pods)
    runs = [
        packing_replay.replay(machines, asks, packing_replay.FIRST_SEED + n) for n in range(seeds)
    ]
    means = [round(statistics.fmean(column), 2) for column in zip(*runs, strict=True)]
    results = dict(zip(packing_replay.LOADS, means, strict=True))
    if as_json:
        options.print_json({f"allocated_at_{load}": mean for load, mean in results.items()})
    for load, mean in () if as_json else results.items():
        print(f"allocated at {load}% load: {mean:.2f}%")


@simulate.command()
@click.argument("jobs", metavar="JOBS.csv")
@click.option(
    "--nodes", required=True, type=click.IntRange(1, 100_000), metavar="N", help="Of 8 GPUs."
)
@click.option("--vc", metavar="NAME", help="Only this virtual cluster's jobs.")
@options.as_json
def queueing(jobs: str, nodes: int, vc: str | None, as_json: bool) -> None:
    """How long jobs take to complete, from submit_s, gpus, duration_s and, if there, user."""
    result = queueing_replay.replay(queueing_replay.read_jobs(jobs, nodes, vc), nodes)
    if as_json:
        options.print_json(result)
    else:
        print(
            "{jobs:,} jobs: mean completion {mean_completion_s:,.0f} s, mean wait "
            "{mean_wait_s:,.0f} s, longest wait {max_wait_s:,.0f} s".format(**result)
        )
