"""The commands that take workers out of service, and put them back."""

import click

from gpuyard.driver.host.notices import notify

from ...model.devices import Health
from ...model.units import parse_duration, plural
from .. import options
from ..options import Checked


@click.command()
@click.argument("workers", metavar="WORKER...", nargs=-1, required=True, type=options.WORKER)
@click.option("--reason", default="", help="Shown wherever the worker is.")
@click.option(
    "--deadline", type=Checked("TIME", parse_duration), help="Stop what still runs after this long."
)
@options.as_json
@options.cluster
def drain(
    workers: tuple[str, ...],
    reason: str,
    deadline: str | None,
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> None:
    """Give workers no new work, until `resume`."""
    client, rows = options.client(master, token_file), []
    for name in workers:
        rows.append(worker := client.drain(name, reason, deadline=deadline))
        until = f"for up to {deadline}" if deadline else "until done"
        left = f", with {plural(worker.containers, 'container')} running on {until}"
        notify(f"worker {name} is {worker.condition}{left * bool(worker.containers)}")
    if as_json:
        options.print_json(rows)


@click.command()
@click.argument("workers", metavar="WORKER...", nargs=-1, required=True, type=options.WORKER)
@click.option("--gpu", "gpus", multiple=True, metavar="N", help="Only lift this GPU's fault.")
@options.as_json
@options.cluster
def resume(
    workers: tuple[str, ...],
    gpus: tuple[str, ...],
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> None:
    """End a drain, and return GPUs that a fault took out."""
    client, rows = options.client(master, token_file), []
    sick = [gpu for gpu in client.gpus() if gpu.health is Health.UNHEALTHY]
    for name in workers:
        rows.append(worker := client.resume(name, gpus))
        notify(f"worker {name} is {worker.condition}")
        for gpu in sick:
            if gpu.worker == name and gpu.address in (gpus or [gpu.address]):
                notify(f"GPU {gpu.address} returns unless the fault is still there ({gpu.reason})")
    if as_json:
        options.print_json(rows)
