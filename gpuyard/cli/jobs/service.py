"""The command `gpuyard service`, which starts, updates, resizes and stops services."""

import re
from contextlib import suppress
from typing import Any

import click

from gpuyard.driver.client.service import Service
from gpuyard.driver.host.notices import notify

from ...model.errors import GpuyardError
from ...model.spec import MAX_REPLICAS
from ...model.units import parse_duration
from ...model.views import ServiceView
from .. import job_flags, options
from ..job_flags import TIME
from ..options import DURATION, switch, text, typed

_name = click.argument("name", type=options.SERVICE)
_serving = options.together(
    switch("--ready-tcp", "Count a replica as ready once its port accepts a connection."),
    text("--ready-path", "/PATH", "Count a replica as ready once a GET of this path succeeds."),
    typed(
        "--ready-timeout",
        TIME,
        "Replace a replica that is not ready within this time. Default: 10m.",
    ),
    typed(
        "--unready-timeout",
        TIME,
        "Replace a replica that stops answering for this long. Default: 15s.",
    ),
    typed(
        "--min-ready",
        DURATION,
        "In an update, stop an old replica once a new one has been ready this long. Default: 3s.",
    ),
    typed(
        "--port",
        click.IntRange(1, 65535),
        "Give every replica this port. Default: each gets a free port.",
    ),
    switch("--one-per-worker", "Never put two replicas on the same worker."),
    switch("--avoid-failing", "Avoid a worker on which replicas keep failing."),
)
_waiting = options.together(
    typed("--timeout", TIME, "Wait this long for the service. Default: 10m.", default="10m"),
    switch("-d/--detach/--no-wait", "Return without waiting."),
    options.json_and_cluster,
)
_WAITING = ("timeout", "detach", "as_json", "master", "token_file")


@click.group()
def service() -> None:
    """Keep replicas of a server running, under a name."""


def _find(name: str, how: dict[str, Any]) -> Service:
    return options.client(how["master"], how["token_file"]).service(name)


def _last_lines(found: Service) -> list[str]:
    with suppress(GpuyardError):  # The service is another user's, or its worker is unreachable.
        return found.last_lines()
    return []


def _wait_and_report(found: Service, how: dict[str, Any], stopping: bool = False) -> None:
    last_line = None

    def progress(view: ServiceView) -> None:
        nonlocal last_line
        new = sum(replica.ready and replica.version == view.version for replica in view.replicas)
        words = f"{view.ready} of {view.target} ready" + f", {new} updated" * view.updating
        words = "stopped" if view.state.ended else "stopping" if stopping else words
        line = f"service {view.name}: {words}"
        reason = "" if stopping or not view.reason else f"; {view.reason}"
        if last_line != (last_line := line + re.sub(r"\d+", "", reason.partition(". ")[0])):
            notify(line + reason)

    try:
        if not how["detach"]:
            view = found.wait(parse_duration(how["timeout"]), progress)
            if view.state.ended and not stopping:
                raise GpuyardError(f"service {view.name} is {view.state}: {view.reason}")
    except (GpuyardError, TimeoutError, KeyboardInterrupt) as error:
        for line in _last_lines(found) if found.view.failures or found.view.halted else ():
            notify(f"| {line}")
        if not found.view.state.ended:
            notify(f"the master carries on; see `gpuyard service status {found.name}`")
        if isinstance(error, TimeoutError):
            raise GpuyardError(f"gave up waiting after {how['timeout']}: {error}") from None
        raise
    if how["as_json"]:
        options.print_json(found.view)
    else:
        print(*found.view.endpoints, sep="\n", end="\n" * bool(found.view.endpoints))


@service.command()
@_name
@typed("--replicas", click.IntRange(0, MAX_REPLICAS), "Run N replicas. Default: 1.", default=1)
@options.together(_serving, job_flags.size, job_flags.program, job_flags.application, _waiting)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def start(name: str, command: tuple[str, ...], **flags: Any) -> None:
    """Start a service, and print its endpoints once all replicas are ready.

    Put -- before COMMAND. Each replica finds its port in {{port}} and GPUYARD_PORT.
    """
    how = {flag: flags.pop(flag) for flag in _WAITING}
    client = options.client(how["master"], how["token_file"])
    _wait_and_report(client.start_service(name, command, **job_flags.given(flags)), how)


@service.command()
@_name
@options.together(_serving, job_flags.size, job_flags.program, _waiting)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def update(name: str, command: tuple[str, ...], **flags: Any) -> None:
    """Replace the replicas one at a time. Flags that you omit keep their values."""
    found = _find(name, how := {flag: flags.pop(flag) for flag in _WAITING})
    found.update(command or None, **job_flags.given(flags))
    _wait_and_report(found, how)


@service.command(context_settings={"ignore_unknown_options": True})  # N may be negative.
@_name
@click.argument("size", metavar="N|+N|-N")
@_waiting
def resize(name: str, size: str, **how: Any) -> None:
    """Change the number of replicas."""
    (found := _find(name, how)).resize(size)
    _wait_and_report(found, how)


@service.command()
@_name
@_waiting
def stop(name: str, **how: Any) -> None:
    """Stop a service, and wait until its GPUs are free."""
    (found := _find(name, how)).stop()
    _wait_and_report(found, how, stopping=True)


@service.command()
@_name
@options.json_and_cluster
def status(name: str, as_json: bool, **how: Any) -> None:
    """Show a service and its endpoints."""
    view = (found := _find(name, how)).view
    if as_json:
        options.print_json(view)
    else:
        options.tables().service(view, _last_lines(found) if view.crashing or view.halted else [])


@service.command("list")
@options.json_and_cluster
def list_services(as_json: bool, master: str | None, token_file: str | None) -> None:
    """List the services."""
    rows = options.client(master, token_file).services()
    (options.print_json if as_json else options.tables().services)(rows)
