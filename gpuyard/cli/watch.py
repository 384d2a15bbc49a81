"""The commands that show, wait for and kill what is on the cluster."""

from collections.abc import Sequence

import click

from gpuyard.cli import options
from gpuyard.cli.options import Checked, print_json
from gpuyard.cli.stream import Printer, conclusion
from gpuyard.driver.notices import notify
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.states import parse_app_id
from gpuyard.model.units import parse_duration
from gpuyard.wire.requests import LogData, ReadLog

_ID = Checked("id", parse_app_id)
KILL_PATIENCE_S = 60


@click.command()
@click.option("-a", "--all", "ended_too", is_flag=True, help="Those that have ended too.")
@options.as_json
@options.cluster
def apps(ended_too: bool, as_json: bool, master: str | None, token_file: str | None) -> None:
    """List the applications that wait or run."""
    rows = options.client(master, token_file).apps(ended_too)
    if as_json:
        print_json(rows)
    else:
        options.tables().apps(rows, ended_too)


@click.command()
@click.argument("app_id", metavar="ID", type=_ID)
@options.as_json
@options.cluster
def status(app_id: str, as_json: bool, master: str | None, token_file: str | None) -> int:
    """Show an application: its state, why, and its containers."""
    view = options.client(master, token_file).status(app_id)
    (print_json if as_json else options.tables().status)(view)
    return 0


@click.command()
@click.argument("app_id", metavar="ID", type=_ID)
@click.option("-f", "--follow", is_flag=True, help="Go on until it ends. Ctrl-C leaves it running.")
@click.option("--container", metavar="ID", help="Only this container, or this group (driver).")
@options.as_json
@options.cluster
def logs(
    app_id: str,
    follow: bool,
    container: str | None,
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> int:
    """Print an application's stdout and stderr."""
    app = options.client(master, token_file).app(app_id)
    if not any(c.has_logs for c in app.view.containers):
        app.client.call(ReadLog(f"{app.id}-0"), LogData)  # a stranger is refused now, not later
    known = [name for c in app.view.containers for name in (c.group, c.id)]
    if container and container not in known and not follow:
        raise BadInput(
            f"application {app.id} has no container {container}; see `gpuyard status {app.id}`"
        )
    printer = Printer(label_executors=container in (None, "executor"), as_json=as_json)
    printer.show([app.view])
    printer.show(app.events(follow, container))
    return GpuyardError.exit_code if printer.missed else 0


@click.command()
@click.argument("app_ids", metavar="ID...", type=_ID, nargs=-1, required=True)
@options.as_json
@options.cluster
def wait(app_ids: Sequence[str], as_json: bool, master: str | None, token_file: str | None) -> int:
    """Wait for applications, and exit with the first failure's code."""
    client = options.client(master, token_file)
    views = [app.wait() for app in [client.app(app_id) for app_id in app_ids]]
    if as_json:
        print_json(views)
    return next(filter(None, [conclusion(view) for view in views]), 0)


@click.command()
@click.argument("app_ids", metavar="ID...", type=_ID, nargs=-1, required=True)
@click.option(
    "--grace", type=Checked("TIME", parse_duration), help="SIGTERM to SIGKILL, if not its own."
)
@click.option(
    "--no-wait", is_flag=True, help="Return without waiting for the processes to be gone."
)
@options.as_json
@options.cluster
def kill(
    app_ids: Sequence[str],
    grace: str | None,
    no_wait: bool,
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> int:
    """Kill applications, and wait until their GPUs are free."""
    client = options.client(master, token_file)
    client.info()  # so that a master that is down is reported once
    killed, code = [], 0
    for app_id in app_ids:
        try:
            app = client.app(app_id)
            already = app.view.state.ended
            app.kill(grace)
            killed.append((app, already))
        except GpuyardError as error:
            notify(str(error))
            code = error.exit_code
    for app, already in killed:
        try:
            app.wait(0 if no_wait else KILL_PATIENCE_S)
            notify(f"application {app.id} {'was already' if already else 'is'} {app.view.state}")
        except TimeoutError:
            notify(f"application {app.id}: {app.view.reason}")
    if as_json:
        print_json([app.view for app, _ in killed])
    return code


@click.command()
@options.as_json
@options.cluster
def workers(as_json: bool, master: str | None, token_file: str | None) -> None:
    """List the workers, and what each has free."""
    rows = options.client(master, token_file).workers()
    (print_json if as_json else options.tables().workers)(rows)


@click.command()
@options.as_json
@options.cluster
def gpus(as_json: bool, master: str | None, token_file: str | None) -> None:
    """List every GPU: who holds it, and how it is doing."""
    rows = options.client(master, token_file).gpus()
    (print_json if as_json else options.tables().gpus)(rows)
