"""The commands `drain` and `resume`, which take workers out of service and put them back."""

from typing import Any

import click

from gpuyard.driver.host.notices import notify

from ...model.devices import Health
from ...model.units import plural
from .. import options
from ..options import DURATION, many, typed


@click.command()
@click.argument("workers", metavar="WORKER...", nargs=-1, required=True, type=options.WORKER)
@typed("--reason", str, "Show this explanation wherever the worker is listed.", default="")
@typed("--deadline", DURATION, "Stop the work that is still running after this long.")
@options.json_and_cluster
def drain(
    workers: tuple[str, ...], reason: str, deadline: str | None, as_json: bool, **cluster: Any
) -> None:
    """Stop giving workers new work, until `gpuyard resume`."""
    client, rows = options.client(**cluster), []
    for name in workers:
        rows.append(worker := client.drain(name, reason, deadline=deadline))
        until = f"for up to {deadline}" if deadline else "until done"
        left = f", with {plural(worker.containers, 'container')} running on {until}"
        notify(f"worker {name} is {worker.condition}{left * bool(worker.containers)}")
    if as_json:
        options.print_json(rows)


@click.command()
@click.argument("workers", metavar="WORKER...", nargs=-1, required=True, type=options.WORKER)
@many("--gpu/gpus", "N", "Only clear this GPU's fault.")
@options.json_and_cluster
def resume(workers: tuple[str, ...], gpus: tuple[str, ...], as_json: bool, **cluster: Any) -> None:
    """End a drain, and put faulty GPUs back into service."""
    client, rows = options.client(**cluster), []
    unhealthy = [gpu for gpu in client.gpus() if gpu.health is Health.UNHEALTHY]
    for name in workers:
        rows.append(worker := client.resume(name, gpus))
        notify(f"worker {name} is {worker.condition}")
        for gpu in unhealthy:
            if gpu.worker == name and gpu.address in (gpus or [gpu.address]):
                notify(f"GPU {gpu.address} returns unless the fault is still there ({gpu.reason})")
    if as_json:
        options.print_json(rows)
