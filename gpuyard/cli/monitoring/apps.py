"""The commands that show, wait for and kill what is on the cluster."""

import itertools
from collections.abc import Sequence
from contextlib import suppress

import click

from gpuyard.driver.host.notices import notify

from ...model.errors import BadInput, GpuyardError
from ...model.states import AppState
from ...model.units import parse_duration
from .. import options
from ..options import Checked, print_json
from ..stream import Printer, conclusion

KILL_PATIENCE_S = 60


@click.command()
@click.argument("array", required=False, type=options.APP_ID)
@click.option("-a", "--all", "ended_too", is_flag=True, help="Those that have ended too.")
@click.option("--state", type=click.Choice(["waiting", *map(str, AppState)], case_sensitive=False))
@click.option("--limit", type=click.IntRange(1), default=1000, help="Of elements. Default: 1000.")
@options.as_json
@options.cluster
def apps(
    array: str | None,
    ended_too: bool,
    state: str | None,
    limit: int,
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> None:
    """List the applications that wait or run.

    Given an ARRAY's id, list its elements; given 42.500, from that one on.
    """
    client = options.client(master, token_file)
    wanted = AppState(state) if state else None
    ended_too |= bool(wanted and wanted.ended)
    found = client.elements(array, wanted) if array else client.apps(ended_too)
    chosen = (row for row in found if wanted in (None, row.state))
    rows = list(itertools.islice(chosen, limit if array else None))
    if as_json:
        print_json(rows)
    else:
        nothing = "nothing is waiting or running; --all shows the ended"
        options.tables().apps(rows, "there are none" if ended_too or state or array else nothing)
    if following := next(chosen, None):
        notify(f"there are more: `gpuyard apps {following.id}` goes on from here")


@click.command()
@click.argument("app_id", metavar="ID", type=options.APP_ID)
@options.as_json
@options.cluster
def status(app_id: str, as_json: bool, master: str | None, token_file: str | None) -> int:
    """Show an application: its state, why, and its containers."""
    view = options.client(master, token_file).status(app_id)
    (print_json if as_json else options.tables().status)(view)
    return 0


@click.command()
@click.argument("app_id", metavar="ID", type=options.APP_ID)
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
    known = [name for c in app.view.containers for name in (c.group, c.id)]
    if container and container not in known and not follow:
        raise BadInput(
            f"application {app.id} has no container {container}; see `gpuyard status {app.id}`"
        )
    printer = Printer(app.view, label=container in (None, "executor", "job"), as_json=as_json)
    printer.show([app.view])
    printer.show(app.events(follow, container))
    return GpuyardError.exit_code if printer.missed else 0


@click.command()
@click.argument("app_ids", metavar="ID...", type=options.APP_ID, nargs=-1, required=True)
@options.as_json
@options.cluster
def wait(app_ids: Sequence[str], as_json: bool, master: str | None, token_file: str | None) -> int:
    """Wait for applications, and exit with the first failure's code."""
    client = options.client(master, token_file)
    views = [app.wait() for app in [client.app(app_id) for app_id in app_ids]]
    if as_json:
        print_json(views)
    return next(filter(None, [conclusion(view, unseen=True) for view in views]), 0)


@click.command()
@click.argument("app_ids", metavar="ID...", type=options.APP_ID, nargs=-1, required=True)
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
        for patience_s in (0,) if no_wait else (2, KILL_PATIENCE_S):
            with suppress(TimeoutError):
                state = app.wait(patience_s).state
                notify(f"application {app.id} {'was already' if already else 'is'} {state}")
                break
            notify(f"application {app.id}: {app.status().reason}")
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
